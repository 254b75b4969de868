"""Inputs for the tests, and the contract's accuracy as an assertion."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mamba_scan import compute_mamba_scan
from mamba_scan.ops.mamba1.samples import random_arrays
from tests.support import oracle

EVERYTHING = ("d", "z", "delta_bias", "initial_state", "segment_ids", "mask")
PER_STEP = ("x", "b", "c", "delta", "z", "segment_ids", "mask")

draw = random_arrays


def cotangents(arrays):
    rng, x = np.random.default_rng(1), arrays["x"]
    dfinal = rng.standard_normal((*x.shape[:-2], *arrays["a"].shape))
    return rng.standard_normal(x.shape).astype(x.dtype), dfinal.astype("float32")


@functools.partial(jax.jit, static_argnums=3)
def _with_gradients(arrays, dy, dfinal, options):
    moving = {name: arrays[name] for name in oracle.DIFFERENTIABLE if name in arrays}
    (y, final_state), pull_back = jax.vjp(
        lambda v: compute_mamba_scan(**arrays | v, **dict(options), return_final_state=True), moving
    )
    (gradients,) = pull_back((dy, dfinal.astype(final_state.dtype)))
    return {"y": y, "final_state": final_state} | {"d" + k: g for k, g in gradients.items()}


def run(arrays, upstream=None, **options):
    """Outputs and gradients as NumPy arrays, named as the oracle names them."""
    upstream = cotangents(arrays) if upstream is None else upstream
    return jax.device_get(_with_gradients(arrays, *upstream, tuple(options.items())))


def expected(arrays, **options):
    switches = {name: options[name] for name in ("delta_softplus", "reverse") if name in options}
    return oracle.solve(arrays, *cotangents(arrays), **switches)


def error(got, want):
    scale = np.abs(want).max(initial=0)
    return np.abs(np.asarray(got, np.float64) - want).max(initial=0) / (scale or 1)


def assert_accurate(got, want):
    for name, value in got.items():
        limit = 1e-5 if name in ("y", "final_state") else 5e-5
        if value.dtype.itemsize == 2:
            limit += float(jnp.finfo(value.dtype).eps) / 2
        assert value.shape == want[name].shape, name
        assert error(value, want[name]) <= limit, f"{name}: {error(value, want[name]):.2e}"


def assert_conforms(arrays, **options):
    got = run(arrays, **options)
    assert_accurate(got, expected(arrays, **options))
    assert got["y"].dtype == arrays["x"].dtype
    assert got["final_state"].dtype == np.float32
    for name in arrays.keys() & set(oracle.DIFFERENTIABLE):
        assert got["d" + name].dtype == arrays[name].dtype, name


def at(arrays, time):
    """The same inputs at one step, or at some steps."""
    return {name: value[:, time] if name in PER_STEP else value for name, value in arrays.items()}
