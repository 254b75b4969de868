"""Operations on a state, [..., S, channels], that need a form of their own to be fast on a CPU."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from mamba_scan.targets.numerics import (
    EXP2,
    EXPONENT_BIAS,
    LOG2_E,
    MANTISSA_BITS,
    ROUNDER,
    polynomial,
)

# A CPU's products are float32 at any precision, and fastest at this one. Other chips would round.
_cpu_einsum = partial(jnp.einsum, precision="default")


def over_states(h: Array, by_state: Array) -> Array:
    return lax.platform_dependent(
        h,
        by_state,
        cpu=partial(_cpu_einsum, "...sd,...s->...d"),
        default=lambda h, by_state: (h * by_state[..., :, None]).sum(-2),
    )


def over_channels(h: Array, by_channel: Array) -> Array:
    return lax.platform_dependent(
        h,
        by_channel,
        cpu=partial(_cpu_einsum, "...sd,...d->...s"),
        default=lambda h, by_channel: (h * by_channel[..., None, :]).sum(-1),
    )


@jax.custom_jvp
def exp(z: Array) -> Array:
    if z.dtype != jnp.float32:
        return jnp.exp(z)
    return lax.platform_dependent(z, cpu=_exp_by_polynomial, default=jnp.exp)


exp.defjvps(lambda dz, value, _: dz * value)


def _exp_by_polynomial(z: Array) -> Array:
    """The CPU kernels' exponential. XLA's own takes twice as long, and most of a forward."""
    z = z * LOG2_E
    z = jnp.where(z < 1 - EXPONENT_BIAS, 1 - EXPONENT_BIAS, z)
    z = jnp.where(z > EXPONENT_BIAS + 1, EXPONENT_BIAS + 1, z)
    # XLA would cancel a subtraction of the rounder, so the fraction does its own rounding.
    whole, fraction = lax.bitcast_convert_type(z + ROUNDER, jnp.int32), z - jnp.rint(z)
    # Half the power, since 2**128 does not fit a float32 though 0.9 times that does.
    half = lax.bitcast_convert_type((whole + (EXPONENT_BIAS - 1)) << MANTISSA_BITS, jnp.float32)
    return polynomial([2 * coefficient for coefficient in EXP2], fraction) * half
