"""Calls of Mamba-2's scan, and its stated accuracy as an assertion."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mamba_scan import compute_mamba2_scan
from mamba_scan.core import samples
from mamba_scan.ops.mamba2.operator import MAMBA2
from tests.ops.mamba2 import oracle

EVERYTHING = (*MAMBA2.options, "initial_state", "segment_ids", "mask")
PER_STEP = ("x", "b", "c", "delta", "z", "segment_ids", "mask", "slots")

draw = functools.partial(samples.draw, MAMBA2)


def cotangents(given):
    rng, x = np.random.default_rng(1), given["x"]
    rows = len(given.get("initial_state", x))
    dfinal = rng.standard_normal((rows, given["b"].shape[-1], *x.shape[2:]), "float32")
    return rng.standard_normal(x.shape).astype(x.dtype), dfinal


@functools.partial(jax.jit, static_argnums=3)
def with_gradients(arrays, dy, dfinal, options):
    def scan(moving):
        return compute_mamba2_scan(**arrays | moving, **dict(options), return_final_state=True)

    moving = {name: arrays[name] for name in oracle.DIFFERENTIABLE if name in arrays}
    (y, final_state), pull_back = jax.vjp(scan, moving)
    (gradients,) = pull_back((dy, dfinal.astype(final_state.dtype)))
    return {"y": y, "final_state": final_state} | {"d" + k: g for k, g in gradients.items()}


def run(given, upstream=None, **options):
    """Outputs and gradients as NumPy arrays, named as the oracle names them."""
    arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    options |= {name: value for name, value in given.items() if name not in arrays}
    upstream = upstream or cotangents(given)
    return jax.device_get(with_gradients(arrays, *upstream, tuple(options.items())))


def expected(given):
    return oracle.solve(given, *cotangents(given))


def error(got, want):
    scale = np.abs(want).max(initial=0)
    return np.abs(np.asarray(got, np.float64) - want).max(initial=0) / (scale or 1)


def assert_accurate(got, want):
    narrow = got["y"].dtype if got["y"].dtype.itemsize == 2 else None
    for name, value in got.items():
        limit, epsilons = (1e-5, 2) if name in ("y", "final_state") else (5e-5, 4)
        limit += epsilons * float(jnp.finfo(narrow).eps) if narrow else 0
        limit += float(jnp.finfo(value.dtype).eps) / 2 if value.dtype.itemsize == 2 else 0
        assert value.shape == want[name].shape, name
        found = error(value, want[name])
        assert found <= limit, f"{name}: {found:.2e}"


def assert_conforms(given, **options):
    got = run(given, **options)
    assert_accurate(got, expected(given))
    assert (got["y"].dtype, got["final_state"].dtype) == (given["x"].dtype, np.float32)
    for name in given.keys() & set(oracle.DIFFERENTIABLE):
        assert got["d" + name].dtype == given[name].dtype, name
