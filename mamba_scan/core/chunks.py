"""Walks through time a chunk at a time, reading and writing the arrays where they lie."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from mamba_scan.core.arrays import Arrays

Carry = TypeVar("Carry")

recomputed = partial(jax.checkpoint, prevent_cse=False)
"""For the body of a loop, whose gradient then keeps what it carries and nothing else."""


def walk(
    visit: Callable[[Carry, Array, Arrays], tuple[Carry, Arrays]],
    carry: Carry,
    inputs: Arrays,
    output_types: dict[str, Any],
    time: int,
    chunk: int,
    last_first: bool,
) -> tuple[Carry, Arrays]:
    """Like `lax.scan`, over chunks of the axis `time`. `visit` is also told each chunk's place."""
    x = inputs["x"]
    length = x.shape[time]
    outputs = {name: jnp.zeros_like(x, t.dtype, t.shape) for name, t in output_types.items()}
    if jax.export.is_symbolic_dim(length):
        # Whether a short last chunk exists is unknown, so masked steps fill it out.
        whole, rest = checkpoint_count(length, chunk) + 1, 0
        inputs = {"mask": jnp.ones_like(x, bool, x.shape[: time + 1])} | inputs
        inputs, outputs = jax.tree.map(lambda v: resize(v, whole * chunk, time), (inputs, outputs))
    else:
        whole, rest = divmod(length, chunk)

    def take(state: tuple[Carry, Arrays], place: Array, size: int = chunk) -> tuple[Any, None]:
        (carry, outputs), start = state, place * chunk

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
    return state[0], jax.tree.map(lambda v: resize(v, length, time), state[1])


class Checkpoints:
    """The states between chunks, by the place of the chunk that each one enters."""

    def __init__(
        self, initial: Array, time: int, length: int, chunk: int, reverse: bool, dtype: Any = None
    ) -> None:
        self.initial, self.axis, self.dtype = initial, time, dtype or initial.dtype
        self.count, self.reverse = checkpoint_count(length, chunk), reverse
        # The first chunk's index is out of range and clamps, so there must be one to clamp to.
        self.room = jax.core.max_dim(self.count, 1)

    def empty(self) -> Array:
        batch, state = self.initial.shape[: self.axis], self.initial.shape[self.axis :]
        return jnp.zeros_like(self.initial, self.dtype, (*batch, self.room, *state))

    def save(self, saved: Array, place: Array, state: Array) -> Array:
        """What the first chunk saves, the second overwrites."""
        state = jnp.expand_dims(state, self.axis).astype(self.dtype)
        return _write(saved, state, self._index(place), self.axis)

    def trim(self, saved: Array) -> Array:
        return resize(saved, self.count, self.axis)

    def reader(self, saved: Array) -> Callable[[Array], Array]:
        saved = resize(saved, self.room, self.axis)
        return lambda place: jnp.where(
            place == (self.count if self.reverse else 0),
            self.initial,
            _read(saved, self._index(place), 1, self.axis).squeeze(self.axis),
        )

    def _index(self, place: Array) -> Array:
        return place if self.reverse else place - 1


def repeat(body: Callable[..., Carry], count: Array, most: int, carry: Carry, *rest: Any) -> Carry:
    """`carry = body(i, carry, *rest)` for each `i` below a traced `count`, which is at most `most`.

    Unlike `lax.fori_loop`, this has gradients. `body` must get all its arrays as arguments.
    """
    return _repeat(body, most, count, carry, rest)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _repeat(body: Callable[..., Any], most: int, count: Array, carry: Any, rest: tuple) -> Any:
    return lax.fori_loop(jnp.zeros_like(count), count, lambda i, now: body(i, now, *rest), carry)


@_repeat.defjvp
def _repeat_jvp(body: Callable[..., Any], most: int, primals: tuple, tangents: tuple) -> Any:
    def bounded(carry: Any, rest: tuple) -> Any:
        @recomputed
        def trip(now: Any, i: Array) -> tuple[Any, None]:
            return lax.cond(i < primals[0], lambda: body(i, now, *rest), lambda: now), None

        return lax.scan(trip, carry, jnp.arange(most, dtype=primals[0].dtype))[0]

    return jax.jvp(bounded, primals[1:], tangents[1:])


def checkpoint_count(length: Any, chunk: int) -> int:
    """One for each edge between two chunks."""
    return jax.core.max_dim(length - 1, 0) // chunk


def _read(array: Array, start: Array, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def _write(array: Array, part: Array, start: Array, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, axis, allow_negative_indices=False)


def resize(array: Array, size: int, axis: int) -> Array:
    """Cuts one axis short, or fills it out with zeros."""
    edges = [(0, size - old if i == axis else 0, 0) for i, old in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros_like(array, shape=()), edges)
