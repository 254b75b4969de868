"""An operator: one frozen record, from which JAX's rules, sharding, tiles and the tools all work.

Back ends see a call in one form, the operator's `Operands`. Every array starts with the same number
of batch axes, followed by the axes that `Operator.axes` spells. A weight's batch axes may have size
one. An absent array is `None`, never zeros. Beside its own arrays, every `Operands` ends with:

    initial_state   the state before the first step
    mask            bool [B, L], false at steps to leave out
    restarts        bool [B, L], true at unmasked steps that do not go on from the step before
    pool            with slots, the states [N, ...] in place of `initial_state`
    loads           int32 [B, L], the entry that a sequence starts from, at its first step; else -1
    stores          int32 [B, L], the entry that a sequence ends in, at its last step; else -1

With a pool there is exactly one batch axis, and all four arrays of flags are present. A sequence's
first step, even the first of its row, has both a restart and a load. No entry is named twice.
"""

import importlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from mamba_scan.core.arrays import FLAGS, GRADIENT, Arrays, present
from mamba_scan.core.chunks import checkpoint_count
from mamba_scan.tiles import Problem, Tiles

Operands = Any
"""An operator's own named tuple of arrays. Their gradients come in the same type."""
Shape = tuple[int, ...]


class Results(NamedTuple):
    """What a forward returns."""

    y: Array
    final_state: Array | None = None
    pool: Array | None = None
    checkpoints: Array | None = None
    """The state that crosses each edge between two chunks, in the order of time."""


class Upstream(NamedTuple):
    """What a backward gets beside the operands. With a pool, `grad_pool` is always present."""

    grad_y: Array
    grad_final_state: Array | None = None
    grad_pool: Array | None = None
    checkpoints: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Mode:
    """The static switches that change what a kernel computes.

    An operator's subclass adds its own, named as its public keywords.
    """

    reverse: bool = False
    final_state: bool = False
    checkpoints: bool = False
    step: bool = False
    """One step, whose final state may take the memory of its initial state."""


class Kernels(NamedTuple):
    """An operator on one target.

    The module is imported on first use. Its arrays have one batch axis, no size of the problem is
    zero, and a weight has one row or one for each batch row. It has:

        forward(v, mode, tiles, device)             -> Results
        backward(v, upstream, mode, tiles, device)  -> Operands
    """

    tiles: type[Tiles]
    module: str
    takes_slots: bool = True

    def load(self) -> ModuleType:
        return importlib.import_module(self.module)


class Splitting(NamedTuple):
    """How the parts of a sequence that several devices share are joined."""

    summarise: Callable[[Operands, Any], Any]
    """(v, mode) -> small arrays that say what a part does to the state that enters it."""
    remains: Callable[[Operands, Array, Any], Array]
    """(v, state, summary) -> what is left of that state after the part, if no document starts."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operator:
    name: str
    functions: tuple[str, str]
    """The public names of the function over a sequence, and of the step."""
    shape: str
    """The letters of a shape on the command line: B, L, the other axes of `x`, and one more."""
    axes: Mapping[str, str]
    """Of its own arrays and of `initial_state`, a letter an axis.

    `l` is the length and `s` the states. `d` is the channels or heads, which devices may share out,
    and `g` and `h` are groups of those. Arrays without `l` are weights.
    """
    operands: Any
    """The type of its `Operands`. Fields without a default are required arguments."""
    also_optional: tuple[str, ...] = ()
    """Optional arrays that `canonical` folds into others."""
    mode: type[Mode]
    canonical: Callable[[Arrays, Array | None, Any], Operands]
    """(the caller's own arrays, the canonical mask, mode) -> operands, or an error for a shape.

    Types and the rank of `x` have been checked. For a step, this adds the axis L.
    """
    state_type: Callable[[Operands], ShapeDtypeStruct]
    """Of the initial and final states."""
    state_axes: str
    """As errors spell them, such as "S, D"."""
    chunk: int | None
    """Steps between two checkpoints on every back end, counted from time zero even in reverse."""
    checkpoint_dtype: Callable[[Operands], Any] | None = None
    """If checkpoints are not kept in the state's own type."""
    reference: Callable[[Operands, Any], Results]
    xla_forward: Callable[[Operands, Any], Results]
    xla_backward: Callable[[Operands, Upstream, Any], Operands]
    """JAX must be able to differentiate both directions again."""
    kernels: tuple[Kernels, ...]
    splitting: Splitting
    options: tuple[str, ...]
    """Its own, beside `samples.OPTIONS`. "groups" stands for two groups."""
    draw: Callable[[Shape, Collection[str], str, int], dict[str, Any]]
    """(shape, options, type, seed) -> keywords of a call, as NumPy arrays and switches."""
    usual_shape: Shape
    """Of a real model's layer."""
    ragged_shape: Shape
    """Small, with no size a multiple of a tile's, and longer than a chunk."""
    extra_epsilons: tuple[int, int] = (0, 0)
    """What its products may add to the error of outputs and of gradients, where `x` has 16 bits."""

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def switches(self) -> tuple[str, ...]:
        return tuple(field.name for field in fields(self.mode)[len(fields(Mode)) :])

    @cached_property
    def weights(self) -> tuple[str, ...]:
        static = (name for name, axes in self.axes.items() if "l" not in axes)
        return tuple(name for name in static if name != "initial_state")

    def kernels_for(self, implementation: str | None) -> Kernels | None:
        return next((k for k in self.kernels if k.tiles.implementation == implementation), None)

    def axes_of(self, name: str) -> str:
        """Of any operand, result or gradient."""
        state = self.axes["initial_state"]
        common = {"y": self.axes["x"], "final_state": state, **dict.fromkeys(FLAGS, "l")}
        stacked = {"pool": "n" + state, "checkpoints": "k" + state}
        return {**self.axes, **common, **stacked}[name.removeprefix(GRADIENT)]

    def batch_shape(self, x: Any) -> Shape:
        return x.shape[: x.ndim - len(self.axes["x"])]

    def problem(self, v: Operands) -> Problem:
        sizes: dict[str, int] = {}
        for name, value in present(v).items():
            sizes |= zip(self.axes_of(name)[::-1], value.shape[::-1], strict=False)
        batch = self.batch_shape(v.x)
        length, heads, *head = v.x.shape[len(batch) :]
        return Problem(
            batch=math.prod(batch),
            length=length,
            channels=heads * math.prod(head),
            states=sizes["s"],
            dtype=v.x.dtype.name,
            bands=math.lcm(sizes.get("g", 1), sizes.get("h", 1)),
            head_size=math.prod(head),
            has_slots=v.pool is not None,
            has_float64_state=self.state_type(v).dtype == "float64",
        )

    def problem_of(
        self, shape: Sequence[int], dtype: str, options: Collection[str] = ()
    ) -> Problem:
        """For a shape as the command line spells it."""
        batch, length, heads, *head, states = shape
        bands, size = 2 if "groups" in options else 1, math.prod(head)
        return Problem(batch, length, heads * size, states, dtype, bands, size, "slots" in options)

    def result_types(self, v: Operands, mode: Mode) -> dict[str, ShapeDtypeStruct]:
        """What a forward returns."""
        batch, state = self.batch_shape(v.x), self.state_type(v)
        types = {"y": ShapeDtypeStruct(v.x.shape, v.x.dtype)}
        if v.pool is not None:
            types["pool"] = ShapeDtypeStruct(v.pool.shape, v.pool.dtype)
        elif mode.final_state:
            types["final_state"] = state
        if mode.checkpoints and self.chunk:
            count = checkpoint_count(v.x.shape[len(batch)], self.chunk)
            shape = (*batch, count, *state.shape[len(batch) :])
            dtype = self.checkpoint_dtype(v) if self.checkpoint_dtype else state.dtype
            types["checkpoints"] = ShapeDtypeStruct(shape, dtype)
        return types

    def gradient_types(self, v: Operands) -> dict[str, ShapeDtypeStruct]:
        """What a backward returns, by operand."""
        return gradient_types(self.axes, v)


def per_step(axes: Mapping[str, str], v: Operands) -> Arrays:
    """The operands that have the axis L."""
    return {k: value for k, value in present(v).items() if k in FLAGS or "l" in axes.get(k, "")}


def time_major(axes: Mapping[str, str], v: Operands) -> Arrays:
    """The same with L first, for `lax.scan`."""
    time = v.x.ndim - len(axes["x"])
    return {name: jnp.moveaxis(value, time, 0) for name, value in per_step(axes, v).items()}


def gradient_types(axes: Mapping[str, str], v: Operands) -> dict[str, ShapeDtypeStruct]:
    """Each batch row has its own gradient of every weight.

    Sums have the arithmetic's type, while the pool and the arrays like `x` keep their own.
    """
    batch, arithmetic = v.x.shape[: -len(axes["x"])], jnp.promote_types(v.x.dtype, jnp.float32)

    def kind(name: str, value: Array) -> ShapeDtypeStruct:
        if name == "pool" or axes[name] == axes["x"]:
            return ShapeDtypeStruct(value.shape, value.dtype)
        return ShapeDtypeStruct((*batch, *value.shape[len(batch) :]), arithmetic)

    return {name: kind(name, value) for name, value in present(v).items() if name not in FLAGS}
