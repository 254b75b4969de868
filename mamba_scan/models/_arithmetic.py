"""Matrix products and norms, in any mix of float types."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mamba_scan._rounding import ceil_div

# Up to here a product on a CPU waits for its weights, not for arithmetic.
_FEW_ROWS = 64
_CACHED_WEIGHTS = 1 << 16  # in float32, so many stay in a core's own cache


def promoted(*dtypes: DTypeLike) -> jnp.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def widened(values: Array) -> Array:
    return values.astype(promoted(values.dtype, jnp.float32))


def rms_norm(values: Array, weight: Array | None, epsilon: float) -> Array:
    """Over the last axis. The result has the type of `weight`, or else of `values`."""
    wide = widened(values)
    unit = wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + epsilon)
    if weight is None:
        return unit.astype(values.dtype)
    return unit.astype(weight.dtype) * jax.lax.broadcast_to_rank(weight, unit.ndim)


def project(layer: eqx.nn.Linear, inputs: Array) -> Array:
    outputs = product(inputs, layer.weight)
    if layer.bias is not None:
        outputs += jax.lax.broadcast_to_rank(layer.bias.astype(outputs.dtype), outputs.ndim)
    return outputs.astype(promoted(inputs.dtype, layer.weight.dtype))


def product(inputs: Array, weight: Array) -> Array:
    """`inputs @ weight.T`, in float32 or wider."""
    dtype = promoted(inputs.dtype, weight.dtype)
    inputs, weight = inputs.astype(dtype), weight.astype(dtype)
    if not 0 < math.prod(inputs.shape[:-1]) <= _FEW_ROWS:
        return _inner(inputs, weight)
    return jax.lax.platform_dependent(inputs, weight, cpu=_without_copying, default=_inner)


def _inner(left: Array, right: Array) -> Array:
    return jnp.inner(left, right, preferred_element_type=promoted(left.dtype, jnp.float32))


def _without_copying(inputs: Array, weight: Array) -> Array:
    """XLA's CPU products repack their right operand, and widen a 16-bit matrix for a vector."""
    if weight.dtype.itemsize > 2:
        # The barrier stops XLA from swapping the operands back.
        return jnp.moveaxis(jax.lax.optimization_barrier(_inner(weight, inputs)), 0, -1)
    if weight.dtype == jnp.float16 and not any(jax.typeof(weight).sharding.spec):
        return _in_blocks(widened(inputs), weight)
    if inputs.size == inputs.shape[-1]:
        sums = (widened(weight) * widened(inputs).reshape(1, -1)).sum(1)
        return sums.reshape(*inputs.shape[:-1], -1)
    return _inner(inputs, weight)


def _in_blocks(inputs: Array, weight: Array) -> Array:
    """XLA has no float16 product on a CPU, and would write out all of `weight` in float32.

    A loop cannot run along an axis that is sharded, so `weight` must be whole.
    """
    most = ceil_div(_CACHED_WEIGHTS, weight.shape[1])
    rows = max(n for n in range(1, most + 1) if len(weight) % n == 0)  # a remainder costs a copy
    sums = jax.lax.map(lambda row: _inner(widened(row), inputs), weight, batch_size=rows)
    return jnp.moveaxis(sums, 0, -1)
