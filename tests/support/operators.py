"""Calls of any operator, from its record."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mamba_scan
from mamba_scan.core import samples
from mamba_scan.ops import OPERATORS

each = pytest.mark.parametrize("op", OPERATORS.values(), ids=list(OPERATORS))
everything, has_steps, at = samples.every_option, samples.has_steps, samples.at


def draw(op, shape=None, options=(), dtype="float32"):
    """The arrays of a call, and its function with the switches bound."""
    given = samples.draw(op, shape or op.ragged_shape, options, dtype)
    arrays, switches = samples.arrays_and_switches(given)
    return arrays, functools.partial(getattr(mamba_scan, op.functions[0]), **switches)


def step_of(op, function):
    return functools.partial(getattr(mamba_scan, op.functions[1]), **function.keywords)


def spec(op, name, value, rows=None, time=None, channels=None):
    """How an argument is laid out if `x` is split along these mesh axes."""
    if name == "initial_state":
        return rows, *(channels if axis == "d" else None for axis in op.axes[name])
    if name in ("b", "c") or not jnp.issubdtype(value.dtype, jnp.floating):
        return rows, time
    if has_steps(op, name, value):
        return rows, time, channels
    return tuple(channels if axis == "d" else None for axis in op.axes.get(name, "d"))[: value.ndim]


def with_gradients(function):
    """From the arrays to the results and all gradients, for fixed cotangents."""

    def run(arrays):
        floats = {k: v for k, v in arrays.items() if jnp.issubdtype(v.dtype, jnp.floating)}
        results, pull_back = jax.vjp(
            lambda v: function(**arrays | v, return_final_state=True), floats
        )
        (gradients,) = pull_back(jax.tree.map(_cotangent, results))
        named = dict(zip(("y", "final_state"), results, strict=True))
        return named | {"d" + name: value for name, value in gradients.items()}

    return run


def _cotangent(like):
    """Exact in every type."""
    values = np.random.default_rng(1).integers(-64, 65, like.shape) / 32
    return jnp.zeros_like(like) + values.astype(like.dtype)


def in_float64(function, arrays):
    with jax.enable_x64():
        wide = {
            name: v.astype("float64") if jnp.issubdtype(v.dtype, jnp.floating) else v
            for name, v in arrays.items()
        }
        reference = functools.partial(function, implementation="reference")
        return jax.device_get(jax.jit(with_gradients(reference))(wide))
