"""Other ways to compute the convolution, as sides for `mamba_scan bench --op conv`.

python -m mamba_scan bench --op conv --option bias --option activation \
    --before benchmarks.conv_peers:shifted_multiplies
"""

import jax
import jax.numpy as jnp
from jax import Array


def shifted_multiplies(
    x: Array, weight: Array, bias: Array | None = None, *, activation: str | None = None
) -> Array:
    padded = jnp.pad(x, ((0, 0), (len(weight) - 1, 0), (0, 0)))
    total = sum(tap * padded[:, k : k + x.shape[1]] for k, tap in enumerate(weight))
    return _finished(total, bias, activation).astype(x.dtype)


def grouped_convolution(
    x: Array, weight: Array, bias: Array | None = None, *, activation: str | None = None
) -> Array:
    """What Flax's `nn.Conv` does."""
    total = jax.lax.conv_general_dilated(
        x,
        weight[:, None].astype(x.dtype),
        window_strides=(1,),
        padding=[(len(weight) - 1, 0)],
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=x.shape[2],
    )
    return _finished(total, bias, activation).astype(x.dtype)


def jax_linear_attention(
    x: Array, weight: Array, bias: Array | None = None, *, activation: str | None = None
) -> Array:
    """Its kernel for the H100, which takes 16-bit `x` and a multiple of 128 channels."""
    from jla.ops.mosaic_gpu.short_conv import short_conv

    return short_conv(x, weight.T, bias, activation=activation == "silu")


def plain_step(
    state: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
) -> tuple[Array, Array]:
    window = jnp.concatenate([state, x[:, None]], 1)
    return _finished((window * weight).sum(1), bias, activation).astype(x.dtype), window[:, 1:]


def _finished(total: Array, bias: Array | None, activation: str | None) -> Array:
    total = total if bias is None else total + bias
    return jax.nn.silu(total) if activation else total
