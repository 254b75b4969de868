"""Cuts time into chunks: runs of unmasked steps that the kernels take as matrix products.

Masked steps are left out of every chunk, and a chunk ends where its document ends. So no product
ever holds two documents, or anything masked, and a NaN cannot cross.
"""

from collections.abc import Iterator

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.mamba2.cpu.matrices import Matrix
from mamba_scan.ops.mamba2.cpu.task import Head, Task
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.cpu import emit
from mamba_scan.targets.cpu.emit import Int, IntLike, Variable, either, loop, minimum, when
from mamba_scan.targets.cpu.simd import Floats, where_less

_GROWTH = 40.0
"""A forward's chunk also ends before its state could grow by more than the exponential of this."""


class _Integers:
    def __init__(self, task: Task, count: int) -> None:
        self.address = task.arena.array(count, width=2).address

    def __getitem__(self, index: IntLike) -> Int:
        return emit.load(self.address + index * 8)

    def __setitem__(self, index: IntLike, value: IntLike) -> None:
        emit.store(self.address + index * 8, value)


def stretch_count(task: Task) -> Int:
    return ceil_div(task.sizes.length, CHUNK)


class Stretch:
    """The steps between two checkpoints. Making one also zeroes the outputs of its masked steps."""

    def __init__(self, task: Task, index: Int) -> None:
        self.task, self.index, reverse = task, index, task.fixed.reverse
        place = stretch_count(task) - 1 - index if reverse else index
        self.checkpoint = place if reverse else place - 1
        """Where the state that enters is kept, unless this stretch is the first."""
        self.times, self.edges = _Integers(task, CHUNK), _Integers(task, CHUNK + 1)

        size = minimum(task.sizes.length - place * CHUNK, CHUNK)
        taken, chunks, room = (Variable(Int(0)) for _ in range(3))
        growth = Variable(Floats.zeros(1))
        for i in loop(size):
            time = place * CHUNK + (size - 1 - i if reverse else i)
            for live in either(task.flag("mask", time)) if task.has("mask") else [True]:
                if not live:
                    self._blank(time)
                    continue
                ends, rise = room.value.equals(0), self._rise(time)
                growth.value += rise
                if task.has("restarts"):
                    ends |= task.flag("restarts", time)
                with when(ends | ~growth.value.all_below(_GROWTH)):
                    self.edges[chunks.value] = taken.value
                    chunks.value += 1
                    room.value, growth.value = Int(task.tiles.steps), rise
                self.times[taken.value] = time
                taken.value += 1
                room.value -= 1
        self.edges[chunks.value] = taken.value
        self.count = chunks.value

    def chunks(self) -> Iterator["Chunk"]:
        return (Chunk(self, index) for index in loop(self.count))

    def _rise(self, time: Int) -> Floats:
        """The steepest growth in any head. Where that overflows a backward, so do its results."""
        steepest = Variable(Floats.zeros(1))
        if not self.task.has("grad_y"):
            for head in self.task.heads():
                rise = head.read_scalar("log_decay", time)
                steepest.value = where_less(steepest.value, rise, rise, steepest.value)
        return steepest.value

    def _blank(self, time: Int) -> None:
        task = self.task
        for head in task.heads():
            head.blank(time)
        for name in filter(task.has, ("grad_b", "grad_c")):
            for lanes in task.strips(task.states):
                zeros = Floats.zeros(lanes.width)
                task.buffers[name].write(zeros, task.row, task.share, time, lanes=lanes)


class Chunk:
    """Its steps are numbered from zero, in the order of the scan."""

    def __init__(self, stretch: Stretch, index: Int) -> None:
        self.task, self.times, self.first = stretch.task, stretch.times, stretch.edges[index]
        self.steps = stretch.edges[index + 1] - self.first
        self.opens_row = (stretch.index + index).equals(0)
        last_stretch = (stretch.index + 1).equals(stretch_count(self.task))
        self.closes_row = last_stretch & (index + 1).equals(stretch.count)

    def time(self, t: IntLike) -> Int:
        return self.times[self.first + t]

    @property
    def restarts(self) -> Int:
        return self.task.flag("restarts", self.time(0))

    def unless_fresh(self, count: IntLike) -> IntLike:
        """The terms of a product with the entering state: none, if that is known to be zero."""
        task = self.task
        if task.has("pool"):
            return count
        count = count if task.has("initial_state") else self.opens_row.select(0, count)
        return self.restarts.select(0, count) if task.has("restarts") else count

    def unless_final(self, count: IntLike) -> IntLike:
        """The terms of a product with the leaving state: none, if nothing depends on that."""
        kept = any(map(self.task.has, ("pool", "final_state", "grad_final_state")))
        return count if kept else self.closes_row.select(0, count)

    def begin(self, head: Head, state: Matrix) -> None:
        """If a document or a sequence starts here, gives `state` its first value."""
        if self.task.has("pool"):
            entry, named = self.task.entry("loads", self.time(0))
            with when(named):
                head.load_state(state, "pool", entry)
        elif self.task.has("restarts"):
            with when(self.restarts):
                head.load_state(state, None)

    def load_projection(self, name: str) -> Matrix:
        """`b` or `c`, by step and state."""
        task, group = self.task, self.task.group(name)
        values = task.matrix(task.tiles.steps, task.states)
        for t in loop(self.steps):
            for lanes in task.strips(task.states):
                values[t, lanes] = task.buffers[name].read(
                    task.row, self.time(t), group, lanes=lanes
                )
        return values

    def load(self, name: str, head: Head) -> Matrix:
        """An array like `x`, by step and channel."""
        values = self.task.matrix(self.task.tiles.steps, self.task.head_size)
        for t in loop(self.steps):
            time = self.time(t)
            for lanes in head.strips():
                values[t, lanes] = head.read(name, time, lanes=lanes)
        return values
