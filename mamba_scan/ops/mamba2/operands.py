"""The one form in which back ends see a call of Mamba-2's scan.

The step size and the decay are one value for each head and step, and so small beside `x`. Plain JAX
makes them beforehand and differentiates them, and no back end knows of biases, softplus or limits.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from mamba_scan.core import operator

CHUNK = 128
"""Steps between two saved states, on every back end. Counted from time zero, even in reverse."""

AXES = {
    # l length, d head, p channel of a head, s state, g and h groups
    "x": "ldp",
    "b": "lgs",
    "c": "lhs",
    "dt": "ld",
    "log_decay": "ld",
    "d": "dp",
    "z": "ldp",
    "initial_state": "sdp",
}


class Operands(NamedTuple):
    """The inputs of a scan, or their gradients. `core.operator` explains the last six."""

    x: Array
    b: Array
    c: Array
    dt: Array
    """In the arithmetic's type, and zero at masked steps, where nothing reads its gradient."""
    log_decay: Array
    """dt * a. Likewise."""
    d: Array | None = None
    z: Array | None = None
    initial_state: Array | None = None
    mask: Array | None = None
    restarts: Array | None = None
    pool: Array | None = None
    loads: Array | None = None
    stores: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Mode(operator.Mode):
    delta_softplus: bool = False
    delta_limit: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if (limit := self.delta_limit) is None:
            return
        expected = f"delta_limit is {limit!r}; expected None or (low, high)"
        if not isinstance(limit, tuple) or not all(isinstance(end, Real) for end in limit):
            raise TypeError(f"{expected}, as Python floats.")
        if len(limit) != 2 or not limit[0] <= limit[1]:
            raise ValueError(f"{expected}, with low at most high.")


def state_type(v: Operands) -> ShapeDtypeStruct:
    *batch, _, heads, head_size = v.x.shape
    return ShapeDtypeStruct((*batch, v.b.shape[-1], heads, head_size), v.dt.dtype)


def checkpoint_dtype(v: Operands) -> Any:
    """With a bfloat16 `x` they only meet it in products that may have its precision."""
    return v.x.dtype if v.x.dtype == jnp.bfloat16 else v.dt.dtype


def state_or_zero(v: Operands, state: Array | None) -> Array:
    kind = state_type(v)
    return jnp.zeros_like(v.x, kind.dtype, kind.shape) if state is None else state
