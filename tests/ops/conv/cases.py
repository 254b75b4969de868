"""Inputs for the convolution's tests, and its accuracy as an assertion."""

import jax
import numpy as np

from mamba_scan import causal_conv1d
from mamba_scan.core import samples
from mamba_scan.ops.conv.operator import CONV
from tests.ops.conv import oracle
from tests.support.cases import assert_accurate

USUAL = ("bias", "activation")


def draw(shape, options=USUAL, dtype="float32"):
    """Documents and sequences are short, so that many are shorter than the state."""
    given, rng = samples.draw(CONV, shape, options, dtype), np.random.default_rng(3)
    starts = rng.random(shape[:2]) < 0.25
    starts[:, :1] = True
    runs = starts.cumsum().reshape(shape[:2])
    if "segment_ids" in given:
        given["segment_ids"] = np.int32(runs % 3)
    if "slots" in given:
        size = starts.sum() + 2
        given["slots"] = np.int32(rng.permutation(size)[runs])
        given["initial_state"] = samples.normal(rng, size, shape[3] - 1, shape[2], dtype=dtype)
    return given


def cotangents(given):
    rng, x = np.random.default_rng(1), given["x"]
    zeros = np.zeros((len(x), len(given["weight"]) - 1, x.shape[2]), x.dtype)
    likes = x, given.get("initial_state", zeros)
    return tuple(rng.standard_normal(like.shape).astype(like.dtype) for like in likes)


def run(given, upstream=None, **choices):
    """Outputs and gradients as NumPy arrays, named as the oracle names them."""
    arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}

    @jax.jit
    def both(arrays, upstream):
        moving = {name: arrays[name] for name in oracle.DIFFERENTIABLE if name in arrays}
        (y, state), pull_back = jax.vjp(
            lambda v: causal_conv1d(**given | arrays | v, **choices, return_final_state=True),
            moving,
        )
        (gradients,) = pull_back(upstream)
        return {"y": y, "final_state": state} | {"d" + k: g for k, g in gradients.items()}

    return jax.device_get(both(arrays, upstream or cotangents(given)))


def assert_conforms(given, **choices):
    got = run(given, **choices)
    assert_accurate(got, oracle.solve(given, *cotangents(given)))
    assert got["y"].dtype == given["x"].dtype
    assert got["final_state"].dtype == given.get("initial_state", given["x"]).dtype
