"""Inside a kernel: one chunk of the block at hand, and its inputs in float32."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.ops.mamba1.tpu.grid import Grid, Refs
from mamba_scan.targets.numerics import LOG1P_OVER_X, polynomial

T = TypeVar("T")


def for_each_chunk(grid: Grid, refs: Refs, body: Callable[["Chunk"], None]) -> None:
    """In the kernel's direction, leaving out those past the end of the sequence."""
    first = grid.time_block(pl.program_id(2)) * grid.block_chunks
    count = jnp.minimum(grid.block_chunks, grid.chunks - first)
    first_channel = pl.program_id(1) * grid.channels

    def visit(i: Array, _: None) -> None:
        index = count - 1 - i if grid.downwards else i
        body(Chunk(grid, refs, index, first + index, first_channel))

    jax.lax.fori_loop(0, count, visit, None)


def row(ref: Any, t: Array) -> Array:
    return ref[pl.ds(t, 1), :]


def set_row(ref: Any, t: Array, over_states: Array) -> None:
    ref[pl.ds(t, 1), :] = over_states.sum(0, keepdims=True)


def column(columns: Array, t: Array) -> Array:
    """Lanes cannot be indexed at run time, so the others are summed away."""
    return jnp.where(_iota(columns, 1) == t, columns, 0).sum(1, keepdims=True)


class Chunk:
    """Whatever a block holds past the edge of an array is undefined, and is selected away."""

    def __init__(
        self, grid: Grid, refs: Refs, index: Array, place: Array, first_channel: Array
    ) -> None:
        self.grid, self.refs, self.index, self.place = grid, refs, index, place
        self.rows = pl.ds(pl.multiple_of(index * CHUNK, CHUNK), CHUNK)
        self.channels_left = grid.problem.channels - first_channel
        like = jax.ShapeDtypeStruct((CHUNK, grid.channels), jnp.int32)
        self.live = _iota(like, 0) < grid.problem.length - place * CHUNK
        if "mask" in refs:
            self.live &= self._flags("mask") != 0
        if "restarts" in refs:
            refs["restarting"][...] = jnp.where(self.live, self._flags("restarts"), 0).astype(
                "float32"
            )
        self.b, self.c = refs["b"][index], refs["c"][index]

    def masked(self, value: Array) -> Array:
        return jnp.where(self.live, value, 0)

    def read(self, name: str) -> Array:
        return self.masked(self.refs[name][self.rows, :].astype(jnp.float32))

    def write(self, name: str, value: Array) -> None:
        self.refs[name][self.rows, :] = self.masked(value).astype(self.refs[name].dtype)

    def read_dt(self) -> tuple[Array, Array | float]:
        """The step size, and its slope with respect to `delta`."""
        dt = self.read("delta")
        if "delta_bias" in self.refs:
            dt += self.refs["delta_bias"][...]
        if not self.grid.mode.delta_softplus:
            return self.masked(dt), 1.0
        small = jnp.exp(-jnp.abs(dt))
        softplus = jnp.maximum(dt, 0) + polynomial(LOG1P_OVER_X, small) * small
        return self.masked(softplus), jax.nn.sigmoid(dt)

    def with_skip(self, y: Array, x: Array) -> Array:
        return y + self.refs["d"][...] * x if "d" in self.refs else y

    def restarted(self, state: Array, t: Array) -> Array:
        if "restarts" not in self.refs:
            return state
        restarting = jnp.broadcast_to(row(self.refs["restarting"], t), state.shape)
        return jnp.where(restarting != 0, 0, state)

    def with_column(self, columns: Array, t: Array, over_channels: Array) -> Array:
        if self.grid.problem.channels % self.grid.channels:
            over_channels = jnp.where(
                _iota(over_channels, 1) < self.channels_left, over_channels, 0
            )
        return jnp.where(_iota(columns, 1) == t, over_channels.sum(1, keepdims=True), columns)

    def walk(self, step: Callable[[Array, T], T], carry: T, back: bool = False) -> T:
        """Through the chunk in the order of the scan, or `back` against it."""
        downwards = back != self.grid.mode.reverse
        return jax.lax.fori_loop(
            0,
            CHUNK,
            lambda i, carry: step(CHUNK - 1 - i if downwards else i, carry),
            carry,
            unroll=self.grid.unroll,
        )

    def _flags(self, name: str) -> Array:
        return jnp.broadcast_to(self.refs[name][self.rows, :], (CHUNK, self.grid.channels))


def _iota(like: Any, axis: int) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, axis)
