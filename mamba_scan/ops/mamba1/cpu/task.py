"""What one task owns, and how it reads and writes that.

A task is one batch row and one block of channels within a band. It walks time in chunks, and each
chunk in strips: as many channels as its registers hold, side by side in the lanes of a vector.
"""

from collections.abc import Iterator
from typing import NamedTuple

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.mamba1.cpu.plan import Plan
from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.targets.cpu.emit import Int, IntLike, Variable, countdown, loop, minimum, when
from mamba_scan.targets.cpu.functions import sigmoid, softplus_and_sigmoid
from mamba_scan.targets.cpu.memory import CACHE_LINE, Arena, Buffer, Lanes, Scratch, Span
from mamba_scan.targets.cpu.plan import Sizes
from mamba_scan.targets.cpu.simd import Floats


class Task:
    def __init__(
        self, plan: Plan, sizes: Sizes[Int], buffers: dict[str, Buffer], index: Int, arena: Arena
    ) -> None:
        self.plan, self.sizes, self.buffers, self.arena = plan, sizes, buffers, arena
        self.width = plan.tiles.channels
        self.max_strips = plan.tiles.task_channels // self.width
        per_band, band_width = plan.blocks_per_band(sizes), sizes.channels // plan.bands
        self.row, self.block = index // (per_band * plan.bands), index % (per_band * plan.bands)
        self.band = self.block // per_band
        within_band = self.block % per_band * plan.tiles.task_channels
        self.first_channel = self.band * band_width + within_band
        self.channels = minimum(band_width - within_band, plan.tiles.task_channels)

    def has(self, name: str) -> bool:
        return name in self.buffers

    def zeros(self, rows: int = 1) -> Floats:
        return Floats.zeros(self.width, rows)

    def per_step(self) -> Scratch:
        """Scratch for one strip, by step."""
        return self.arena.array(CHUNK, width=self.width)

    def per_strip(self) -> Scratch:
        return self.arena.array(self.max_strips, width=self.width)

    def per_state(self) -> Scratch:
        """Scratch by strip and state."""
        return self.arena.array(self.max_strips, self.plan.states, width=self.width)

    def strips(self) -> Iterator["Strip"]:
        count = ceil_div(self.channels, self.width)
        return (Strip(self, index, count) for index in loop(count))

    def chunks(self) -> Iterator["Chunk"]:
        """In the order that this kernel visits them."""
        count = ceil_div(self.sizes.length, CHUNK)
        order = loop if self.plan.name == "forward" else countdown
        return (Chunk(self, index) for index in order(count))

    def passes(self) -> Iterator[Span]:
        """The states that share the registers for one walk through a chunk."""
        size, states = self.plan.tiles.states, self.plan.states
        whole = states - states % size
        for first in loop(whole, size) if whole else ():
            yield Span(first, size)
        if whole < states:
            yield Span(whole, states - whole)

    def load_states(self, name: str) -> Scratch:
        states = self.per_state()
        for strip in self.strips():
            for s in loop(self.plan.states):
                states[strip.index, s] = strip.read_state(name, s)
        return states


class Step(NamedTuple):
    time: Int
    live: Int | None
    """Whether the step is unmasked; `None` if there is no mask."""


class Chunk:
    """Up to CHUNK steps, numbered in the order of the scan."""

    def __init__(self, task: Task, index: Int) -> None:
        self.task, self.index = task, index
        length, self.reverse = task.sizes.length, task.plan.mode.reverse
        self.place = (length - 1) // CHUNK - index if self.reverse else index
        self.steps = minimum(length - self.place * CHUNK, CHUNK)

    @property
    def checkpoint(self) -> Int:
        """Where the state that enters this chunk is kept, unless it is the first."""
        return self.place if self.reverse else self.place - 1

    def time(self, t: IntLike) -> Int:
        return self.place * CHUNK + (self.steps - 1 - t if self.reverse else t)

    def step(self, t: Int) -> Step:
        task, time = self.task, self.time(t)
        return Step(time, task.buffers["mask"].is_set(task.row, time) if task.has("mask") else None)

    def restart(self, t: Int, state: Variable[Floats]) -> None:
        """Zeroes `state` if a document starts at step `t`."""
        task = self.task
        if task.has("restarts"):
            with when(task.buffers["restarts"].is_set(task.row, self.time(t))):
                state.value = task.zeros(len(state.value.rows))

    def enter(self, t: Int, state: Variable[Floats], strip: "Strip", held: Span) -> None:
        """Makes `state` what step `t` starts from."""
        if not self.task.has("pool"):
            self.restart(t, state)
        for entry in self.entry("loads", t):
            state.value = strip.read_entry("pool", entry, held)

    def leave(self, t: Int, gradient: Variable[Floats], strip: "Strip", held: Span) -> None:
        """The transpose of `enter`."""
        if not self.task.has("pool"):
            self.restart(t, gradient)
        for entry in self.entry("loads", t):
            strip.write_entry("grad_pool", gradient.value, entry, held)
            gradient.value = self.task.zeros(held.size)

    def entry(self, name: str, t: Int) -> Iterator[Int]:
        """The body of a `for` runs if `loads` or `stores` names an entry at step `t`."""
        task = self.task
        if task.has(name):
            entry = task.buffers[name].integer(task.row, self.time(t))
            with when(entry >= 0):
                yield entry

    def load_projection(self, name: str) -> Scratch:
        """`b` or `c` in float32, by step and state."""
        task, plan, source = self.task, self.task.plan, self.task.buffers[name]
        group = task.band // (plan.bands // (plan.b_groups if name == "b" else plan.c_groups))
        line = CACHE_LINE // 4
        # An odd number of lines a step, or a pass would find all its steps in one cache set.
        values = task.arena.array(CHUNK, (ceil_div(plan.states, line) | 1) * line, width=1)
        for t in loop(self.steps):
            step = self.step(t)
            for lanes in state_lanes(plan.states, plan.lanes):
                vector = source.read(task.row, step.time, group, lanes=lanes)
                values[t, lanes.first] = vector.zero_unless(step.live)
        return values


def state_lanes(states: int, widest: int) -> Iterator[Lanes]:
    """Whole vectors that cover the states. The last may overlap, which is faster than a mask."""
    width = min(widest, 1 << (states.bit_length() - 1))
    for first in loop(states, width):
        yield Lanes(minimum(first, states - width), width)


class Strip:
    def __init__(self, task: Task, index: Int, count: Int) -> None:
        self.task, self.index, self.is_last = task, index, (index + 1).equals(count)
        valid = task.channels - index * task.width if task.plan.ragged else None
        self.lanes = Lanes(task.first_channel + index * task.width, task.width, valid)

    def read(self, name: str, *index: IntLike) -> Floats:
        row = 0 if name in self.task.plan.shared_weights else self.task.row
        return self.task.buffers[name].read(row, *index, lanes=self.lanes)

    def write(self, name: str, value: Floats, *index: IntLike) -> None:
        self.task.buffers[name].write(value, self.task.row, *index, lanes=self.lanes)

    def read_state(self, name: str, s: Int) -> Floats:
        """An absent state is zero."""
        return self.read(name, s) if self.task.has(name) else self.task.zeros()

    def read_entry(self, name: str, entry: Int, held: Span) -> Floats:
        pool, states = self.task.buffers[name], (held.first + i for i in range(held.size))
        return Floats([pool.read(entry, s, lanes=self.lanes).rows[0] for s in states])

    def write_entry(self, name: str, value: Floats, entry: Int, held: Span) -> None:
        for i, row in enumerate(value.rows):
            self.task.buffers[name].write(Floats([row]), entry, held.first + i, lanes=self.lanes)

    def read_step(self, name: str, step: Step) -> Floats:
        return self.read(name, step.time).zero_unless(step.live)

    def write_step(self, name: str, value: Floats, step: Step) -> None:
        self.write(name, value.zero_unless(step.live), step.time)

    def read_dt(self, step: Step) -> tuple[Floats, Floats | None]:
        """The step size, and its slope with respect to `delta` unless that is one."""
        dt, slope = self.read("delta", step.time), None
        if self.task.has("delta_bias"):
            dt = dt + self.read("delta_bias")
        if self.task.plan.mode.delta_softplus:
            dt, slope = softplus_and_sigmoid(dt)
        return dt.zero_unless(step.live), slope

    def skip(self, x: Floats) -> Floats:
        return self.read("d") * x if self.task.has("d") else self.task.zeros()

    def write_y(self, ungated: Floats, step: Step) -> None:
        y = ungated
        if self.task.has("z"):
            z = self.read("z", step.time)
            y = y * (z * sigmoid(z))
        self.write_step("y", y, step)

    def prefetch_next(self, chunk: Chunk, states: Span) -> None:
        """Fetches a share of the next strip's rows. Hardware prefetchers miss such long strides."""
        task, plan = self.task, self.task.plan
        if 4 * plan.tiles.task_channels < CACHE_LINE:  # then the strides are short
            return
        share = ceil_div(CHUNK, ceil_div(plan.states, plan.tiles.states))
        first = states.first // plan.tiles.states * share
        later = 1 if (plan.name == "forward") != plan.mode.reverse else -1
        chunks_on = self.is_last.select(later, 0)
        channel = self.is_last.select(task.first_channel, self.lanes.first + task.width)
        for t in loop(minimum(chunk.steps - first, share)):
            time = chunk.time(first + t) + chunks_on * CHUNK
            for name in ("x", "delta", "z", "y", "grad_y", "grad_x", "grad_delta", "grad_z"):
                if task.has(name):
                    task.buffers[name].prefetch(task.row, time, channel, width=task.width)
        if task.has("checkpoints"):
            for s in range(states.size):
                at = task.row, chunk.checkpoint + chunks_on, states.first + s, channel
                task.buffers["checkpoints"].prefetch(*at, width=task.width)
