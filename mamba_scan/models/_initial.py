"""The weights that a block starts from."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mamba_scan.models._arithmetic import promoted
from mamba_scan.models._config import Config


def weight_types(dtype: DTypeLike | None) -> tuple[jnp.dtype, jnp.dtype]:
    """That of most weights, and that of the few which the scan reads in float32 at least."""
    dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if dtype.name not in ("float32", "bfloat16", "float16", "float64"):
        raise TypeError(f"dtype is {dtype}; expected float32, bfloat16, float16 or float64.")
    return dtype, promoted(dtype, jnp.float32)


def linear(inputs: int, outputs: int, bias: bool, key: Array, dtype: DTypeLike) -> eqx.nn.Linear:
    return _cast(eqx.nn.Linear(inputs, outputs, bias, key=key), dtype)


def out_proj(config: Config, key: Array, dtype: DTypeLike) -> eqx.nn.Linear:
    """Scaled so that the sum over all layers starts at the same size, whatever the depth."""
    layer = eqx.nn.Linear(config.channels, config.hidden_size, config.use_bias, key=key)
    scaled = layer.weight / math.sqrt(config.num_hidden_layers)
    return _cast(eqx.tree_at(lambda layer: layer.weight, layer, scaled), dtype)


def dt_bias(size: int, key: Array, dtype: DTypeLike) -> Array:
    """As in the paper: the step sizes start log-uniform from 0.001 to 0.1."""
    dt = 1e-3 * jnp.exp(jax.random.uniform(key, (size,)) * math.log(100))
    return jnp.log(jnp.expm1(dt)).astype(dtype)


def _cast(layer: eqx.nn.Linear, dtype: DTypeLike) -> eqx.nn.Linear:
    """Cast after it is drawn, so that one key gives the same model in every type."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype), layer)
