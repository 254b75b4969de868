"""The constants of the exponential and the logarithm, for every target that spells them out."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

LOG2_E, LN_2 = math.log2(math.e), math.log(2)
LARGEST = float(jnp.finfo(jnp.float32).max)

MANTISSA_BITS, EXPONENT_BIAS = 23, 127
ROUNDER = 1.5 * 2**MANTISSA_BITS
"""Adding this rounds a float32 to an integer, and leaves that integer in the low bits."""

EXP2 = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
"""2**f on [-1/2, 1/2], lowest power first; minimax, with a relative error of 9e-8."""

LOG1P_OVER_X = (
    0.99999994,
    -0.49999493,
    0.33319098,
    -0.2484298,
    0.19106002,
    -0.13663235,
    0.07822583,
    -0.029505165,
    0.0052326764,
)
"""log(1 + x) / x on [0, 1], lowest power first; minimax, with a relative error of 3e-8.

Softplus needs that for small x, where rounding 1 + x would lose x.
"""


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def finite(a: Array) -> Array:
    """An infinite `a` as the largest finite one, so that a step of size zero decays nothing."""
    largest = jnp.finfo(a.dtype).max
    return jnp.where(a < -largest, -largest, jnp.where(a > largest, largest, a))


def decayed(state: Array, exponent: Array) -> Array:
    """The growth of many steps can overflow where no step's does; zero must stay zero."""
    void = (state == 0) & jnp.isinf(jnp.exp(exponent))
    return jnp.exp(jnp.where(void, 0, exponent)) * jnp.where(void, 0, state)
