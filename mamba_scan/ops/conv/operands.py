"""The one form in which back ends see a call, as `core/operator.py` describes it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core import operator

Activation = Literal["silu"] | None

AXES = {"x": "ld", "weight": "sd", "bias": "d", "initial_state": "wd"}
WEIGHTS = ("weight", "bias")


class Operands(NamedTuple):
    """A state is the last W - 1 inputs, oldest first, in a type of its own."""

    x: Array
    weight: Array
    bias: Array | None = None
    initial_state: Array | None = None
    mask: Array | None = None
    restarts: Array | None = None
    pool: Array | None = None
    loads: Array | None = None
    stores: Array | None = None

    @property
    def taps(self) -> int:
        return self.weight.shape[-2]

    @property
    def arithmetic(self) -> Any:
        return jnp.promote_types(self.x.dtype, jnp.float32)


@dataclass(frozen=True, kw_only=True)
class Mode(operator.Mode):
    activation: Activation = None

    def __post_init__(self) -> None:
        if self.activation not in (None, "silu"):
            raise ValueError(f"activation is {self.activation!r}; expected None or 'silu'.")


def state_type(v: Operands) -> jax.ShapeDtypeStruct:
    like = next(value for value in (v.pool, v.initial_state, v.x) if value is not None)
    return jax.ShapeDtypeStruct((*v.x.shape[:-2], v.taps - 1, v.x.shape[-1]), like.dtype)


def state_or_zero(v: Operands) -> Array:
    """The initial state, in the arithmetic's type."""
    if v.initial_state is None:
        return jnp.zeros_like(v.x, v.arithmetic, state_type(v).shape)
    return v.initial_state.astype(v.arithmetic)
