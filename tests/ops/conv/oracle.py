"""The convolution and its gradients in float64 NumPy, sharing no code with the product."""

import numpy as np

DIFFERENTIABLE = ("x", "weight", "bias", "initial_state")


def sequences(given):
    """Yields each one's row, its steps in order, and the states that it starts from and ends in."""
    shape, pooled = given["x"].shape[:2], "slots" in given
    ids = given.get("slots", given.get("segment_ids", np.zeros(shape)))
    live = given.get("mask", np.ones(shape, bool)) & (ids >= 0 if pooled else True)
    for row in range(shape[0]):
        steps = np.flatnonzero(live[row])[:: -1 if given.get("reverse") else 1]
        runs = np.split(steps, np.flatnonzero(np.diff(ids[row, steps])) + 1)
        for i, run in enumerate(runs):
            if not pooled:
                yield row, run, row if i == 0 else None, row if i == len(runs) - 1 else None
            elif len(run):
                yield row, run, ids[row, run[0]], ids[row, run[0]]


def solve(given, dy, dfinal):
    """Returns y, final_state and "d" + name for each differentiable array, in one dict."""
    x, weight, dy, dfinal = (np.float64(v) for v in (given["x"], given["weight"], dy, dfinal))
    state = np.float64(given.get("initial_state", np.zeros_like(dfinal)))
    bias, kept = np.float64(given.get("bias", np.zeros(x.shape[-1]))), len(weight) - 1
    out = {"final_state": state.copy(), "dinitial_state": dfinal.copy()}
    out |= {"y": np.zeros(x.shape), "dx": np.zeros(x.shape)}
    out |= {"dweight": np.zeros(weight.shape), "dbias": np.zeros(bias.shape)}
    for row, run, source, target in sequences(given):
        before = np.zeros(state.shape[1:]) if source is None else state[source]
        inputs, count = np.concatenate([before, x[row, run]]), len(run)
        total = bias + sum(tap * inputs[k : k + count] for k, tap in enumerate(weight))
        gate = np.exp(-np.logaddexp(0, -total)) if given.get("activation") else 1
        out["y"][row, run] = total * gate

        dtotal = dy[row, run] * gate * (1 + total * (1 - gate))
        dinputs = np.zeros(inputs.shape)
        for k, tap in enumerate(weight):
            dinputs[k : k + count] += tap * dtotal
            out["dweight"][k] += (inputs[k : k + count] * dtotal).sum(0)
        out["dbias"] += dtotal.sum(0)
        if target is not None:
            out["final_state"][target] = inputs[count:]
            dinputs[count:] += dfinal[target]
        if source is not None:
            out["dinitial_state"][source] = dinputs[:kept]
        out["dx"][row, run] = dinputs[kept:]
    return out
