"""Walks through time a chunk at a time, reading and writing the arrays where they lie."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from mamba_scan.ops.mamba1.operands import CHUNK, Operands, checkpoint_count, state_or_zero

Arrays = dict[str, Array]
Carry = TypeVar("Carry")

recomputed = partial(jax.checkpoint, prevent_cse=False)
"""For the body of a loop, whose gradient then keeps what it carries and nothing else."""


def walk(
    visit: Callable[[Carry, Array, Arrays], tuple[Carry, Arrays]],
    carry: Carry,
    inputs: Arrays,
    output_types: dict[str, Any],
    last_first: bool,
) -> tuple[Carry, Arrays]:
    """Like `lax.scan`, over chunks. `visit` is also told each chunk's place in time."""
    x = inputs["x"]
    time, length = x.ndim - 2, x.shape[-2]
    outputs = {name: jnp.zeros_like(x, t.dtype, t.shape) for name, t in output_types.items()}
    if jax.export.is_symbolic_dim(length):
        # Whether a short last chunk exists is unknown, so masked steps fill it out.
        whole, rest = checkpoint_count(x.shape[-2]) + 1, 0
        inputs = {"mask": jnp.ones_like(x, bool, x.shape[:-1])} | inputs
        inputs, outputs = jax.tree.map(lambda v: _resize(v, whole * CHUNK, time), (inputs, outputs))
    else:
        whole, rest = divmod(length, CHUNK)

    def take(state: tuple[Carry, Arrays], place: Array, size: int = CHUNK) -> tuple[Any, None]:
        (carry, outputs), start = state, place * CHUNK

        @recomputed
        def read_and_visit(carry: Carry) -> tuple[Carry, Arrays]:
            steps = {name: _read(value, start, size, time) for name, value in inputs.items()}
            return visit(carry, place, steps)

        carry, made = read_and_visit(carry)
        outputs = {name: _write(value, made[name], start, time) for name, value in outputs.items()}
        return (carry, outputs), None

    state = carry, outputs
    if rest and last_first:
        state, _ = take(state, jnp.int32(whole), rest)
    if whole != 0:
        state, _ = lax.scan(take, state, jnp.arange(whole, dtype=jnp.int32), reverse=last_first)
    if rest and not last_first:
        state, _ = take(state, jnp.int32(whole), rest)
    return state[0], jax.tree.map(lambda v: _resize(v, length, time), state[1])


class Checkpoints:
    """The states between chunks, by the place of the chunk that each one enters."""

    def __init__(self, v: Operands, reverse: bool) -> None:
        self.initial, self.axis = state_or_zero(v, v.initial_state), v.x.ndim - 2
        self.count, self.reverse = checkpoint_count(v.x.shape[-2]), reverse
        # The first chunk's index is out of range and clamps, which takes a slot to clamp to.
        self.slots = jax.core.max_dim(self.count, 1)

    def empty(self) -> Array:
        *batch, states, channels = self.initial.shape
        return jnp.zeros_like(self.initial, shape=(*batch, self.slots, states, channels))

    def save(self, saved: Array, place: Array, state: Array) -> Array:
        """What the first chunk saves, the second overwrites."""
        return _write(saved, jnp.expand_dims(state, self.axis), self._index(place), self.axis)

    def trim(self, saved: Array) -> Array:
        return _resize(saved, self.count, self.axis)

    def reader(self, saved: Array) -> Callable[[Array], Array]:
        saved = _resize(saved, self.slots, self.axis)
        return lambda place: jnp.where(
            place == (self.count if self.reverse else 0),
            self.initial,
            _read(saved, self._index(place), 1, self.axis).squeeze(self.axis),
        )

    def _index(self, place: Array) -> Array:
        return place if self.reverse else place - 1


def _read(array: Array, start: Array, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def _write(array: Array, part: Array, start: Array, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, axis, allow_negative_indices=False)


def _resize(array: Array, size: int, axis: int) -> Array:
    """Cuts one axis short, or fills it out with zeros."""
    edges = [(0, size - old if i == axis else 0, 0) for i, old in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros_like(array, shape=()), edges)
