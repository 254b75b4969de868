"""Mamba-2's scan and its gradients in float64 NumPy, sharing no code with the product."""

import itertools

import numpy as np

DIFFERENTIABLE = ("x", "a", "b", "c", "delta", "d", "z", "delta_bias", "initial_state")


def sigmoid(v):
    return np.exp(-np.logaddexp(0, -v))


def sequences(given):
    """For each: its row, its steps in the order of the scan, the entry of `initial_state` that it
    starts from, and that of the final state which it leaves. Either may be `None`."""
    shape = given["x"].shape[:2]
    live = np.asarray(given.get("mask", np.ones(shape)), bool)
    ids = np.asarray(given.get("slots", given.get("segment_ids", np.zeros(shape))))
    if "slots" in given:
        live = live & (ids >= 0)
    for row in range(shape[0]):
        steps = np.flatnonzero(live[row])[:: -1 if given.get("reverse") else 1]
        runs = [list(run) for _, run in itertools.groupby(steps, ids[row].__getitem__)]
        for i, run in enumerate(runs):
            if "slots" in given:
                yield row, run, ids[row, run[0]], ids[row, run[0]]
            else:
                yield row, run, row if i == 0 else None, row if i == len(runs) - 1 else None


def solve(given, dy, dfinal):
    """Returns y, final_state and "d" + name for each differentiable array, in one dict."""
    v = {name: np.asarray(given[name], np.float64) for name in DIFFERENTIABLE if name in given}
    x, dy, dfinal = v["x"], np.asarray(dy, np.float64), np.asarray(dfinal, np.float64)
    heads = x.shape[2]
    a = np.broadcast_to(v["a"], x.shape[:3])
    b, c = (v[name] if v[name].ndim == 4 else v[name][:, :, None] for name in "bc")
    b_heads, c_heads = (np.repeat(w, heads // w.shape[2], 2) for w in (b, c))
    skip = v.get("d", np.zeros(heads)).reshape(heads, -1)
    raw = v["delta"] + v.get("delta_bias", 0)
    unclipped = np.logaddexp(0, raw) if given.get("delta_softplus") else raw
    dt = np.clip(unclipped, *given.get("delta_limit", (-np.inf, np.inf)))
    slope = (dt == unclipped) * (sigmoid(raw) if given.get("delta_softplus") else 1)
    gate = v["z"] * sigmoid(v["z"]) if "z" in v else np.ones_like(x)

    initial = v.get("initial_state", np.zeros(dfinal.shape))
    final, dinitial = initial.copy(), dfinal.copy()
    ungated, dx, dskip = (np.zeros_like(x) for _ in range(3))
    db, dc, ddt, da = (np.zeros_like(w) for w in (b_heads, c_heads, dt, dt))
    for row, steps, source, target in sequences(given):
        h, tape = np.zeros(initial.shape[1:]) if source is None else initial[source], []
        for t in steps:
            now = row, t
            decay = np.exp(dt[now] * a[now])[:, None]
            kept = decay * h
            h = kept + np.einsum("hs,h,hp->shp", b_heads[now], dt[now], x[now])
            ungated[now] = np.einsum("hs,shp->hp", c_heads[now], h) + skip * x[now]
            tape.append((now, decay, kept, h))
        if target is not None:
            final[target] = h

        g = np.zeros_like(h) if target is None else dfinal[target]
        for now, decay, kept, h in reversed(tape):
            gated = dy[now] * gate[now]
            g = g + np.einsum("hs,hp->shp", c_heads[now], gated)
            ddrive, dexponent = np.einsum("shp,hs->hp", g, b_heads[now]), (g * kept).sum((0, 2))
            dx[now], dskip[now] = ddrive * dt[now][:, None] + gated * skip, gated * x[now]
            ddt[now], da[now] = (ddrive * x[now]).sum(1) + dexponent * a[now], dexponent * dt[now]
            db[now] = np.einsum("shp,h,hp->hs", g, dt[now], x[now])
            dc[now] = np.einsum("shp,hp->hs", h, gated)
            g = g * decay
        if source is not None:
            dinitial[source] = g

    def by_group(by_head, grouped):
        return by_head.reshape(*grouped.shape[:3], -1, grouped.shape[3]).sum(3)

    opening = sigmoid(v.get("z", 0))
    gradients = {
        "x": dx,
        "a": da.sum((0, 1)) if v["a"].ndim == 1 else da,
        "b": by_group(db, b),
        "c": by_group(dc, c),
        "delta": ddt * slope,
        "d": dskip.sum((0, 1) if np.ndim(v.get("d")) == 2 else (0, 1, 3)),
        "z": dy * ungated * (opening + gate * (1 - opening)),
        "delta_bias": (ddt * slope).sum((0, 1)),
        "initial_state": dinitial,
    }
    found = {"d" + name: gradients[name].reshape(value.shape) for name, value in v.items()}
    return {"y": ungated * gate, "final_state": final} | found
