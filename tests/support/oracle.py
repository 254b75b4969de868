"""The scan and its gradients in float64 NumPy, sharing no code with the product."""

import numpy as np

DIFFERENTIABLE = ("x", "a", "b", "c", "delta", "d", "z", "delta_bias", "initial_state")


def sigmoid(v):
    return np.exp(-np.logaddexp(0, -v))


def solve(arrays, dy, dfinal=None, *, delta_softplus=False, reverse=False):
    """Returns y, final_state and "d" + name for each differentiable array, in one dict."""
    v = {name: np.asarray(arrays[name], np.float64) for name in DIFFERENTIABLE if name in arrays}
    x, a = v["x"], v["a"]
    (batch, length, channels), states = x.shape, len(a)
    mask = np.asarray(arrays.get("mask", np.ones((batch, length))), bool)
    ids = np.asarray(arrays.get("segment_ids", np.zeros((batch, length))))
    skip, bias = (v.get(name, np.zeros(channels)).reshape(-1) for name in ("d", "delta_bias"))
    b, c = (v[name] if v[name].ndim == 4 else v[name][:, :, None] for name in "bc")

    def per_channel(grouped):
        return np.repeat(grouped.T, channels // len(grouped), 1)

    def per_group(wide, groups):
        return wide.reshape(states, groups, channels // groups).sum(2).T

    out = {"d" + name: np.zeros_like(value) for name, value in v.items()}
    out |= {"y": np.zeros_like(x), "final_state": np.zeros((batch, states, channels))}
    out |= {"db": np.zeros_like(b), "dc": np.zeros_like(c)}
    for row in range(batch):
        h = v["initial_state"][row] if "initial_state" in v else np.zeros_like(a)
        tape, last_id = [], None
        for t in np.flatnonzero(mask[row])[:: -1 if reverse else 1]:
            restart, last_id = last_id is not None and ids[row, t] != last_id, ids[row, t]
            raw = v["delta"][row, t] + bias
            dt = np.logaddexp(0, raw) if delta_softplus else raw
            decay = np.exp(dt * a)
            kept = np.zeros_like(a) if restart else decay * h
            h = kept + per_channel(b[row, t]) * dt * x[row, t]
            y = (per_channel(c[row, t]) * h).sum(0) + skip * x[row, t]
            gate = v["z"][row, t] * sigmoid(v["z"][row, t]) if "z" in v else 1
            out["y"][row, t] = y * gate
            tape.append((t, restart, raw, dt, decay, kept, h, y, gate))
        out["final_state"][row] = h

        g = np.zeros_like(a) if dfinal is None else np.asarray(dfinal[row], np.float64)
        for t, restart, raw, dt, decay, kept, h, y, gate in reversed(tape):
            upstream = np.asarray(dy[row, t], np.float64)
            gated = upstream * gate
            g = g + per_channel(c[row, t]) * gated
            ddrive = (g * per_channel(b[row, t])).sum(0)
            ddt = ddrive * x[row, t] + (g * kept * a).sum(0)
            out["dx"][row, t] = ddrive * dt + gated * skip
            out["ddelta"][row, t] = ddt * (sigmoid(raw) if delta_softplus else 1)
            out["db"][row, t] = per_group(g * dt * x[row, t], b.shape[2])
            out["dc"][row, t] = per_group(h * gated, c.shape[2])
            out["da"] += g * kept * dt
            if "d" in v:
                out["dd"] += gated * x[row, t]
            if "delta_bias" in v:
                out["ddelta_bias"] += out["ddelta"][row, t]
            if "z" in v:
                opening = sigmoid(v["z"][row, t])
                out["dz"][row, t] = upstream * y * (opening + gate * (1 - opening))
            g = np.zeros_like(a) if restart else g * decay
        if "initial_state" in v:
            out["dinitial_state"][row] = g
    return out | {"d" + name: out["d" + name].reshape(v[name].shape) for name in "bc"}
