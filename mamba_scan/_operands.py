"""The one form in which back ends see a call.

Every array starts with the same number of batch axes, followed by the axes in `AXES`. A weight's
batch axes may have size one. An absent array is `None`, never zeros.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")

CHUNK = 32
"""Steps between two saved states, on every back end. Counted from time zero, even in reverse."""

AXES = {
    # l length, d channel, s state, g and h groups, k checkpoint
    "x": "ld",
    "a": "sd",
    "b": "lgs",
    "c": "lhs",
    "delta": "ld",
    "d": "d",
    "z": "ld",
    "delta_bias": "d",
    "initial_state": "sd",
    "mask": "l",
    "restarts": "l",
    "y": "ld",
    "final_state": "sd",
    "checkpoints": "ksd",
}
WEIGHTS = ("a", "d", "delta_bias")
FLAGS = ("mask", "restarts")
GRADIENT = "grad_"
"""Before the name of an operand, that of its gradient."""

Shape = tuple[int, int, int, int]
"""B, L, D, S."""


class Operands(NamedTuple):
    """The inputs of a scan, or their gradients.

    Weights and states have the arithmetic type. As gradients so do `b` and `c`, and each batch row
    has its own gradient of every weight.
    """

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
    """False at steps to leave out."""
    restarts: Array | None = None
    """True at unmasked steps that start from a zero state."""


class Results(NamedTuple):
    """The outputs of a scan. A backward gets the cotangents of the first two in their place."""

    y: Array
    final_state: Array | None = None
    checkpoints: Array | None = None
    """The state that crosses each edge between two chunks, in the order of time."""


@dataclass(frozen=True)
class Mode:
    """The static switches that change what a kernel computes."""

    softplus: bool = False
    reverse: bool = False
    final_state: bool = False
    checkpoints: bool = False
    step: bool = False
    """One step with no flags, whose final state may take the memory of its initial state."""


@dataclass(frozen=True)
class Problem:
    """What the choice of back end and tiles may depend on."""

    batch: int
    length: int
    channels: int
    states: int
    dtype: str = "float32"
    """The type of `x`."""
    bands: int = 1
    """Equal runs of channels, each within one group of `b` and one of `c`."""

    @classmethod
    def of(cls, v: Operands) -> "Problem":
        *batch, length, channels = v.x.shape
        bands = math.lcm(v.b.shape[-2], v.c.shape[-2])
        return cls(math.prod(batch), length, channels, v.a.shape[-2], v.x.dtype.name, bands)

    @property
    def band_width(self) -> int:
        return self.channels // self.bands


def present(arrays: Operands | Results) -> dict[str, Array]:
    return {name: value for name, value in arrays._asdict().items() if value is not None}


def axes_of(name: str) -> str:
    return AXES[name.removeprefix(GRADIENT)]


def as_gradients(values: dict[str, T]) -> dict[str, T]:
    return {GRADIENT + name: value for name, value in values.items()}


def from_gradients(values: dict[str, Array]) -> Operands:
    return Operands(**{name.removeprefix(GRADIENT): value for name, value in values.items()})


def checkpoint_count(length: int) -> int:
    return jax.core.max_dim(length - 1, 0) // CHUNK


def result_types(v: Operands, mode: Mode) -> dict[str, jax.ShapeDtypeStruct]:
    """What a forward returns."""
    *batch, length, _ = v.x.shape
    state = v.a.shape[-2:]
    types = {"y": jax.ShapeDtypeStruct(v.x.shape, v.x.dtype)}
    if mode.final_state:
        types["final_state"] = jax.ShapeDtypeStruct((*batch, *state), v.a.dtype)
    if mode.checkpoints:
        shape = (*batch, checkpoint_count(length), *state)
        types["checkpoints"] = jax.ShapeDtypeStruct(shape, v.a.dtype)
    return types


def gradient_types(v: Operands) -> dict[str, jax.ShapeDtypeStruct]:
    """What a backward returns."""
    batch = v.x.shape[:-2]
    return {
        name: jax.ShapeDtypeStruct(
            (*batch, *value.shape[len(batch) :]), value.dtype if AXES[name] == "ld" else v.a.dtype
        )
        for name, value in present(v).items()
        if name not in FLAGS
    }


def per_step(v: Operands) -> dict[str, Array]:
    """The operands that change with time."""
    return {name: value for name, value in present(v).items() if "l" in AXES[name]}


def state_or_zero(v: Operands, state: Array | None) -> Array:
    shape = (*v.x.shape[:-2], *v.a.shape[-2:])
    return jnp.zeros_like(v.x, v.a.dtype, shape) if state is None else state


def zero_where_masked(value: Array, mask: Array | None) -> Array:
    """Selected, not multiplied, so that a NaN at a masked step reaches nothing."""
    if mask is None:
        return value
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, value.ndim)), value, 0)


def step_size(v: Operands, mode: Mode) -> Array:
    """dt at every step: zero at those that are masked."""
    dt = zero_where_masked(v.delta, v.mask).astype(v.a.dtype)
    if v.delta_bias is not None:
        dt = dt + v.delta_bias[..., None, :]
    return zero_where_masked(jax.nn.softplus(dt) if mode.softplus else dt, v.mask)
