"""What one task owns, and how it reads and writes that: one batch row and a few heads of a band."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.mamba2.cpu.matrices import Matrix, row_spans, strips
from mamba_scan.ops.mamba2.cpu.tiles import Mamba2CpuTiles
from mamba_scan.targets.cpu.emit import Int, IntLike, loop
from mamba_scan.targets.cpu.functions import sigmoid
from mamba_scan.targets.cpu.memory import Arena, Buffer, Lanes, Span
from mamba_scan.targets.cpu.plan import N, Sizes
from mamba_scan.targets.cpu.simd import Floats, fma


class Fixed(NamedTuple):
    """What is known while tracing."""

    tiles: Mamba2CpuTiles
    states: int
    head_size: int
    b_groups: int
    c_groups: int
    shared_skip: bool
    """Whether `d` has one row for the whole batch."""
    reverse: bool
    lanes: int

    @property
    def bands(self) -> int:
        return math.lcm(self.b_groups, self.c_groups)

    @property
    def task_heads(self) -> int:
        return max(self.tiles.task_channels // self.head_size, 1)

    def tasks_per_row(self, sizes: Sizes[N]) -> N:
        per_band = ceil_div(sizes.channels // self.bands, self.task_heads)
        return per_band * self.bands


class Task:
    def __init__(
        self, fixed: Fixed, sizes: Sizes[Int], buffers: dict[str, Buffer], index: Int, arena: Arena
    ) -> None:
        self.fixed, self.sizes, self.buffers, self.arena = fixed, sizes, buffers, arena
        self.tiles, self.states, self.head_size = fixed.tiles, fixed.states, fixed.head_size
        per_row = fixed.tasks_per_row(sizes)
        self.row, self.share = index // per_row, index % per_row
        self.band = self.share // (per_row // fixed.bands)
        # Shares differ by at most one head, and those of a band add up to just that band.
        self.first_head = self.share * sizes.channels // per_row
        self.head_count = (self.share + 1) * sizes.channels // per_row - self.first_head

    def has(self, name: str) -> bool:
        return name in self.buffers

    def matrix(self, *shape: int) -> Matrix:
        return Matrix.allocate(self.arena, *shape, width=max(self.tiles.channels, 16))

    def head_states(self) -> Matrix:
        """Scratch by head, state and channel."""
        return self.matrix(self.fixed.task_heads, self.states, self.head_size)

    def heads(self) -> Iterator["Head"]:
        return (Head(self, index) for index in loop(self.head_count))

    def strips(self, size: IntLike) -> Iterator[Lanes]:
        return strips(size, self.tiles.channels)

    def spans(self, count: IntLike) -> Iterator[Span]:
        return row_spans(count, self.tiles.rows)

    def group(self, name: str) -> Int:
        """This task's group of `b` or `c`."""
        groups = self.fixed.b_groups if name == "b" else self.fixed.c_groups
        return self.band // (self.fixed.bands // groups)

    def flag(self, name: str, time: IntLike) -> Int:
        return self.buffers[name].is_set(self.row, time)

    def entry(self, name: str, time: IntLike) -> tuple[Int, Int]:
        """What `loads` or `stores` holds, and whether that is an entry of the pool."""
        entry = self.buffers[name].integer(self.row, time)
        return entry, (entry >= 0) & (entry < self.sizes.entries)


class Head:
    def __init__(self, task: Task, index: Int) -> None:
        self.task, self.index, self.number = task, index, task.first_head + index

    def strips(self) -> Iterator[Lanes]:
        return self.task.strips(self.task.head_size)

    def read(self, name: str, *index: IntLike, lanes: Lanes) -> Floats:
        row = 0 if name == "d" and self.task.fixed.shared_skip else self.task.row
        return self.task.buffers[name].read(row, *index, self.number, lanes=lanes)

    def write(self, name: str, value: Floats, *index: IntLike, lanes: Lanes) -> None:
        self.task.buffers[name].write(value, self.task.row, *index, self.number, lanes=lanes)

    def read_scalar(self, name: str, time: IntLike) -> Floats:
        return self.task.buffers[name].read(self.task.row, time, lanes=Lanes(self.number, 1))

    def write_scalar(self, name: str, value: Floats, time: IntLike) -> None:
        self.task.buffers[name].write(value, self.task.row, time, lanes=Lanes(self.number, 1))

    def load_state(self, state: Matrix, name: str | None, *index: IntLike) -> None:
        """`index` includes the row or entry. A state that is absent or has no name is zero."""
        source = self.task.buffers.get(name or "")
        for s in loop(self.task.states):
            for lanes in self.strips():
                zeros = Floats.zeros(lanes.width)
                state[s, lanes] = (
                    source.read(*index, s, self.number, lanes=lanes) if source else zeros
                )

    def store_state(self, state: Matrix, name: str, *index: IntLike) -> None:
        for s in loop(self.task.states):
            for lanes in self.strips():
                self.task.buffers[name].write(state[s, lanes], *index, s, self.number, lanes=lanes)

    def with_skip(self, y: Floats, x: Floats, lanes: Lanes) -> Floats:
        return fma(self.read("d", lanes=lanes), x, y) if self.task.has("d") else y

    def write_y(self, ungated: Floats, time: IntLike, lanes: Lanes) -> None:
        y = ungated
        if self.task.has("z"):
            z = self.read("z", time, lanes=lanes)
            y = y * (z * sigmoid(z))
        self.write("y", y, time, lanes=lanes)

    def blank(self, time: IntLike) -> None:
        """Zeroes this head's outputs at a masked step."""
        backward = self.task.has("grad_x")
        for name in filter(self.task.has, ("grad_x", "grad_z") if backward else ("y",)):
            for lanes in self.strips():
                self.write(name, Floats.zeros(lanes.width), time, lanes=lanes)
        for name in ("grad_dt", "grad_log_decay") * backward:
            self.write_scalar(name, Floats.zeros(1), time)
