"""What one task owns: a block of channels of one batch row, through the whole sequence.

No entry of a pool is named in two rows, so a task has its part of each entry to itself.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.conv.cpu.plan import Plan
from mamba_scan.targets.cpu.emit import Int, IntLike, Variable, either, loop, minimum
from mamba_scan.targets.cpu.functions import exp2
from mamba_scan.targets.cpu.memory import Arena, Buffer, Lanes, Scratch
from mamba_scan.targets.cpu.plan import Sizes
from mamba_scan.targets.cpu.simd import Floats, fma
from mamba_scan.targets.numerics import LOG2_E

_MOST_UNROLLED = 8  # taps
_AHEAD = 4  # steps between the request for a cache line and its use


class Strip(NamedTuple):
    """One vector of a task's channels."""

    number: Int
    lanes: Lanes


class Task:
    """The window is a ring of W inputs, which `advance` turns by one place."""

    def __init__(
        self, plan: Plan, sizes: Sizes[Int], buffers: dict[str, Buffer], index: Int, arena: Arena
    ) -> None:
        self.plan, self.length, self.buffers, self.arena = plan, sizes.length, buffers, arena
        self.row, self.kept = index // plan.blocks(sizes), plan.taps - 1
        blocks, size = plan.blocks(sizes), plan.tiles.channels
        vectors = ceil_div(sizes.channels, size)
        self.first, end = (vectors * (index % blocks + i) // blocks * size for i in (0, 1))
        self.width = minimum(end, sizes.channels) - self.first
        self.zeros, self.oldest = Floats.zeros(plan.tiles.channels), Variable(Int(0))
        self.weights, self.window = self.rows(plan.taps + 1), self.rows(plan.taps)
        for strip in self.strips():
            for k in loop(plan.taps):
                self.weights[strip.number, k] = self._weight("weight", strip, k)
            self.weights[strip.number, plan.taps] = self._weight("bias", strip)

    def has(self, name: str) -> bool:
        return name in self.buffers

    def rows(self, count: int) -> Scratch:
        """Indexed by strip, and then by row."""
        tiles = self.plan.tiles
        return self.arena.array(tiles.task_channels // tiles.channels, count, width=tiles.channels)

    def strips(self) -> Iterator[Strip]:
        size = self.plan.tiles.channels
        for number in loop(ceil_div(self.width, size)):
            valid = self.width - number * size if self.plan.ragged else None
            yield Strip(number, Lanes(self.first + number * size, size, valid))

    def older_taps(self) -> Iterable[IntLike]:
        return range(self.kept) if self.kept < _MOST_UNROLLED else loop(self.kept)

    def place(self, tap: IntLike) -> Int:
        """Where in the ring the input for this tap is."""
        place = self.oldest.value + tap
        return (place < self.plan.taps).select(place, place - self.plan.taps)

    def advance(self) -> None:
        self.oldest.value = self.place(1)

    def time(self, step: Int) -> Int:
        return self.length - 1 - step if self.plan.mode.reverse else step

    def is_live(self, time: Int) -> Iterable[bool]:
        return either(self.buffers["mask"].is_set(self.row, time)) if self.has("mask") else [True]

    def read(self, name: str, strip: Strip, *index: IntLike) -> Floats:
        """An absent array is zero."""
        return self.buffers[name].read(*index, lanes=strip.lanes) if self.has(name) else self.zeros

    def write(self, name: str, value: Floats, strip: Strip, *index: IntLike) -> None:
        self.buffers[name].write(value, *index, lanes=strip.lanes)

    def prefetch(self, strip: Strip, time: Int) -> None:
        """The processor does not foresee the jump from a task's part of one step to the next."""
        later = time - _AHEAD if self.plan.mode.reverse else time + _AHEAD
        for name in filter(self.has, ("x", "y", "grad_y", "grad_x")):
            self.buffers[name].prefetch(self.row, later, strip.lanes.first, width=strip.lanes.width)

    def load_window(self, name: str, entry: Int) -> None:
        for k in loop(self.kept):
            for strip in self.strips():
                self.window[strip.number, self.place(k)] = self.read(name, strip, entry, k)

    def restart(self, time: Int) -> Int:
        """Starts a sequence. Returns the entry of the pool that it starts from, or -1."""
        entry = self.buffers["loads"].integer(self.row, time) if self.has("pool") else Int(-1)
        self.load_window("pool", entry)
        return entry

    def weighted(self, strip: Strip, time: Int) -> Floats:
        """Takes a step's input into the window. Returns its output before the activation."""
        self.prefetch(strip, time)
        i, x = strip.number, self.read("x", strip, self.row, time)
        total = Variable(self.weights[i, self.plan.taps])
        for k in self.older_taps():
            total.value = fma(self.weights[i, k], self.window[i, self.place(k)], total.value)
        self.window[i, self.place(self.kept)] = x
        return fma(self.weights[i, self.kept], x, total.value)

    def damping(self, total: Floats) -> Floats:
        """1 + exp(-total), by which SiLU divides."""
        return 1.0 + exp2(total * -LOG2_E)

    def clear(self, name: str, time: Int) -> None:
        for strip in self.strips():
            self.prefetch(strip, time)
            self.write(name, self.zeros, strip, self.row, time)

    def _weight(self, name: str, strip: Strip, *tap: Int) -> Floats:
        return self.read(name, strip, 0 if name in self.plan.shared_weights else self.row, *tap)
