"""The one form in which back ends see a call, as `core/operator.py` describes it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core import operator
from mamba_scan.core.arrays import zero_where_masked

CHUNK = 32

AXES = {
    "x": "ld",
    "a": "sd",
    "b": "lgs",
    "c": "lhs",
    "delta": "ld",
    "d": "d",
    "z": "ld",
    "delta_bias": "d",
    "initial_state": "sd",
}
WEIGHTS = ("a", "d", "delta_bias")


class Operands(NamedTuple):
    """Weights and states have the arithmetic's type."""

    x: Array
    a: Array
    b: Array
    c: Array
    delta: Array
    d: Array | None = None
    z: Array | None = None
    delta_bias: Array | None = None
    initial_state: Array | None = None
    mask: Array | None = None
    restarts: Array | None = None
    pool: Array | None = None
    loads: Array | None = None
    stores: Array | None = None

    @property
    def bands(self) -> int:
        return math.lcm(self.b.shape[-2], self.c.shape[-2])


@dataclass(frozen=True, kw_only=True)
class Mode(operator.Mode):
    delta_softplus: bool = False


def state_type(v: Operands) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*v.x.shape[:-2], *v.a.shape[-2:]), v.a.dtype)


def state_or_zero(v: Operands, state: Array | None) -> Array:
    return jnp.zeros_like(v.x, v.a.dtype, state_type(v).shape) if state is None else state


def step_size(v: Operands, mode: Mode) -> Array:
    """dt at every step: zero at those that are masked."""
    dt = zero_where_masked(v.delta, v.mask).astype(v.a.dtype)
    if v.delta_bias is not None:
        dt = dt + v.delta_bias[..., None, :]
    return zero_where_masked(jax.nn.softplus(dt) if mode.delta_softplus else dt, v.mask)
