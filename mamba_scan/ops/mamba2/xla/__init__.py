"""The `"xla"` back end: a loop of matrix products over chunks, in plain JAX.

An outer loop walks from one checkpoint to the next, and an inner one over the chunks between them.
JAX can differentiate both directions again.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mamba_scan._rounding import ceil_div
from mamba_scan.core.arrays import Arrays
from mamba_scan.core.chunks import Checkpoints, recomputed, resize, walk
from mamba_scan.core.operator import Results, Upstream, gradient_types, per_step
from mamba_scan.ops.mamba2 import reference
from mamba_scan.ops.mamba2.operands import (
    AXES,
    CHUNK,
    Mode,
    Operands,
    checkpoint_dtype,
    state_or_zero,
)
from mamba_scan.ops.mamba2.xla import pieces
from mamba_scan.ops.mamba2.xla.chunk import Chunk


def forward(v: Operands, mode: Mode) -> Results:
    if mode.step:
        return reference.forward(v, mode)
    chunks, checkpoints = _Chunks(v, mode), _checkpoints(v, mode)

    def advance(carry: tuple, steps: Arrays) -> tuple[tuple, Array]:
        state, pool = carry
        if pool is not None:
            state, pool, y = pieces.forward(steps, v.d, state, pool)
            return (state, pool), y
        chunk = Chunk(steps, v.d)
        return (chunk.advance(state), None), chunk.read_out(state)

    def visit(carry: tuple, place: Array, steps: Arrays) -> tuple[tuple, Arrays]:
        state, pool, saved = carry
        saved = None if saved is None else checkpoints.save(saved, place, state)
        (state, pool), y = chunks.scan(advance, (state, pool), chunks.split(steps))
        return (state, pool, saved), {"y": chunks.join(y, like=steps)}

    first = checkpoints.initial, v.pool, checkpoints.empty() if mode.checkpoints else None
    (state, pool, saved), outputs = walk(
        visit, first, per_step(AXES, v), {"y": v.x}, chunks.time, CHUNK, mode.reverse
    )
    final = state if mode.final_state and pool is None else None
    return Results(outputs["y"], final, pool, None if saved is None else checkpoints.trim(saved))


def backward(v: Operands, upstream: Upstream, mode: Mode) -> Operands:
    assert upstream.checkpoints is not None
    chunks, entering = _Chunks(v, mode), _checkpoints(v, mode).reader(upstream.checkpoints)
    inputs = per_step(AXES, v)
    types = {name: kind for name, kind in gradient_types(AXES, v).items() if name in inputs}

    def replay(state: Array, steps: Arrays) -> tuple[Array, Array]:
        if v.pool is not None:
            return pieces.advance(steps, state, v.pool), state
        return Chunk(steps, None).advance(state), state

    def retreat(carry: tuple, chunk: tuple[Arrays, Array]) -> tuple[tuple, Arrays]:
        (dstate, dpool, dd), (steps, state) = carry, chunk
        if v.pool is not None:
            dstate, dpool, found = pieces.gradients(steps, v.d, state, v.pool, dstate, dpool)
        else:
            dstate, found = Chunk(steps, v.d).gradients(state, dstate)
        by_step = {name: found[name].astype(kind.dtype) for name, kind in types.items()}
        return (dstate, dpool, None if dd is None else dd + found["d"]), by_step

    def visit(carry: tuple, place: Array, steps: Arrays) -> tuple[tuple, Arrays]:
        split = chunks.split(steps)
        _, states = chunks.scan(replay, entering(place), split)
        carry, found = chunks.scan(retreat, carry, (split, states), reverse=True)
        return carry, {name: chunks.join(value, like=steps) for name, value in found.items()}

    dstate = state_or_zero(v, upstream.grad_final_state)
    zeros = jnp.zeros_like(dstate, shape=dstate.shape[:-3] + dstate.shape[-2:])
    last = dstate, upstream.grad_pool, None if v.d is None else zeros
    inputs |= {"grad_y": upstream.grad_y}
    (dstate, dpool, dd), found = walk(
        visit, last, inputs, types, chunks.time, CHUNK, not mode.reverse
    )
    dinitial = None if v.initial_state is None else dstate
    return Operands(**found, d=dd, initial_state=dinitial, pool=dpool)


def _checkpoints(v: Operands, mode: Mode) -> Checkpoints:
    initial, time = state_or_zero(v, v.initial_state), v.x.ndim - 3
    return Checkpoints(initial, time, v.x.shape[time], CHUNK, mode.reverse, checkpoint_dtype(v))


class _Chunks:
    """Stacks the steps between two checkpoints by chunk, in the order of the scan, and back."""

    def __init__(self, v: Operands, mode: Mode) -> None:
        self.time, self.reverse = v.x.ndim - 3, mode.reverse
        self.size = _chunk_size(v.b.shape[-1] * v.x.shape[-1])
        # Two chunks in line spare the copies that stack them, and a replay of the second.
        self.unroll = v.pool is None and 2 * self.size == CHUNK

    def scan(self, body: Callable, carry: Any, stacked: Any, reverse: bool = False) -> Any:
        return lax.scan(recomputed(body), carry, stacked, reverse=reverse, unroll=self.unroll)

    def split(self, steps: Arrays) -> Arrays:
        x, time = steps["x"], self.time
        count = ceil_div(x.shape[time], self.size)
        size = ceil_div(x.shape[time], count)
        if count * size != x.shape[time]:
            steps = {"mask": jnp.ones_like(x, bool, x.shape[:-2])} | steps

        def stacked(value: Array) -> Array:
            value = resize(self._in_order(value), count * size, time)
            value = value.reshape(*value.shape[:time], count, size, *value.shape[time + 1 :])
            return jnp.moveaxis(value, time, 0)

        return jax.tree.map(stacked, steps)

    def join(self, stacked: Array, like: Arrays) -> Array:
        value = lax.collapse(jnp.moveaxis(stacked, 0, self.time), self.time, self.time + 2)
        return self._in_order(resize(value, like["x"].shape[self.time], self.time))

    def _in_order(self, value: Array) -> Array:
        return jnp.flip(value, self.time) if self.reverse else value


def _chunk_size(head_state: int) -> int:
    """The pairs of a chunk's steps should take no more memory than a head's state does."""
    if jax.export.is_symbolic_dim(head_state):
        return 64
    return 64 if head_state >= 64 * 64 else 32 if head_state > 32 * 32 else 16
