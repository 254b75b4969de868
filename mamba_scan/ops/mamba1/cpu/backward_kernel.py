"""The backward kernel.

Chunks are taken last first. A few states at a time replay the chunk from its checkpoint onto a
tape, and their gradient `g` then walks back along that tape.
"""

from mamba_scan.ops.mamba1.cpu.decays import Decays
from mamba_scan.ops.mamba1.cpu.task import Chunk, Strip, Task, state_lanes
from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.targets.cpu.emit import Variable, countdown, either, loop
from mamba_scan.targets.cpu.functions import sigmoid
from mamba_scan.targets.cpu.memory import Scratch, Span
from mamba_scan.targets.cpu.simd import (
    Floats,
    fma,
    fold_lanes,
    larger_magnitude,
    sum_lanes,
    sum_rows,
)
from mamba_scan.targets.numerics import LN_2


def backward_kernel(task: Task) -> None:
    decays, carries = Decays(task), task.load_states("grad_final_state")
    sums, steps = _Sums(task), _Steps(task)
    entering = task.arena.array(task.plan.states, width=task.width)
    remains = task.arena.array(CHUNK, task.plan.tiles.states, width=task.width)

    for chunk in task.chunks():
        b, c = chunk.load_projection("b"), chunk.load_projection("c")
        sums.clear_projections(chunk)
        for strip in task.strips():
            _load_entering(entering, chunk, strip)
            longest = steps.load(chunk, strip)

            for held in task.passes():
                strip.prefetch_next(chunk, held)
                decays.compute(steps.dt, longest, chunk, strip, held)
                h, taped = Variable(entering[held]), Span(0, held.size)
                for t in loop(chunk.steps):
                    chunk.enter(t, h, strip, held)
                    remains[t, taped] = remain = decays.at(t, held) * h.value
                    h.value = fma(b[t, held], steps.drive[t], remain)
                    sums.dc[held, t] = fold_lanes(h.value, steps.dy[t], sums.dc[held, t])
                    if task.has("z"):
                        steps.y[t] = sum_rows(h.value, c[t, held], steps.y[t])

                g, da = Variable(carries[strip.index, held]), Variable(task.zeros(held.size))
                half_rate = decays.half_rates[strip.index, held]
                for t in countdown(chunk.steps):
                    for entry in chunk.entry("stores", t):
                        g.value = strip.read_entry("grad_pool", entry, held)
                    dh = fma(c[t, held], steps.dy[t], g.value)
                    sums.db[held, t] = fold_lanes(dh, steps.drive[t], sums.db[held, t])
                    steps.ddrive[t] = sum_rows(dh, b[t, held], steps.ddrive[t])
                    dexponent = dh * remains[t, taped]
                    da.value = fma(dexponent, steps.dt[t], da.value)
                    steps.ddt[t] = sum_rows(dexponent, half_rate, steps.ddt[t])
                    g.value = dh * decays.at(t, held)
                    chunk.leave(t, g, strip, held)
                carries[strip.index, held] = g.value
                sums.da[strip.index, held] += da.value

            steps.store(chunk, strip, sums)
        sums.store_projections(chunk)

    for strip in task.strips():
        sums.store_weights(strip)
        if task.has("initial_state"):
            for s in loop(task.plan.states):
                strip.write("grad_initial_state", carries[strip.index, s], s)


def _load_entering(states: Scratch, chunk: Chunk, strip: Strip) -> None:
    task = strip.task
    for saved in either(chunk.index > 0):
        for s in loop(task.plan.states):
            if saved:
                states[s] = strip.read("checkpoints", chunk.checkpoint, s)
            else:
                states[s] = strip.read_state("initial_state", s)


class _Sums:
    """Gradients that add up over time (weights) or over channels (`b` and `c`)."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.da, self.dd, self.dbias = task.per_state(), task.per_strip(), task.per_strip()
        # Each lane keeps a sum of its own until the chunk ends.
        self.lanes = min(task.plan.lanes, task.width)
        # One step too many, or all states of a step would share a cache set.
        self.db, self.dc = (
            task.arena.array(task.plan.states, CHUNK + 1, width=self.lanes) for _ in range(2)
        )
        for array in (self.da, self.dd, self.dbias):
            array.clear()

    def clear_projections(self, chunk: Chunk) -> None:
        for s in loop(self.task.plan.states):
            for t in loop(chunk.steps):
                self.db[s, t] = self.dc[s, t] = Floats.zeros(self.lanes)

    def store_projections(self, chunk: Chunk) -> None:
        task = self.task
        for lanes in state_lanes(task.plan.states, self.lanes):
            states = Span(lanes.first, lanes.width)
            for t in loop(chunk.steps):
                step = chunk.step(t)
                for name, by_lane in (("grad_b", self.db), ("grad_c", self.dc)):
                    total = sum_lanes(by_lane[states, t]).zero_unless(step.live)
                    task.buffers[name].write(total, task.row, task.block, step.time, lanes=lanes)

    def store_weights(self, strip: Strip) -> None:
        for s in loop(self.task.plan.states):
            strip.write("grad_a", self.da[strip.index, s], s)
        for name, total in (("d", self.dd), ("delta_bias", self.dbias)):
            if self.task.has(name):
                strip.write(f"grad_{name}", total[strip.index])


class _Steps:
    """One strip of one chunk, by step. `drive` is dt * x; `y` and `dy` are before the gate."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.dt, self.drive, self.dy, self.ddrive, self.ddt = (task.per_step() for _ in range(5))
        self.x, self.y, self.dt_slope, self.dz_over_y = (task.per_step() for _ in range(4))

    def load(self, chunk: Chunk, strip: Strip) -> Floats:
        """Returns each channel's largest magnitude of dt."""
        task = self.task
        longest = Variable(task.zeros())
        for t in loop(chunk.steps):
            step = chunk.step(t)
            x, dy = strip.read_step("x", step), strip.read("grad_y", step.time)
            dt, slope = strip.read_dt(step)
            if slope is not None:
                self.dt_slope[t] = slope
            if task.has("z"):
                z = strip.read("z", step.time)
                opening = sigmoid(z)
                self.dz_over_y[t] = dy * opening * fma(z, 1.0 - opening, 1.0)
                self.y[t] = strip.skip(x)
                dy = dy * (z * opening)
            self.dt[t], self.drive[t], self.dy[t] = dt, dt * x, dy.zero_unless(step.live)
            self.x[t] = x
            self.ddrive[t] = self.ddt[t] = task.zeros()
            longest.value = larger_magnitude(longest.value, dt)
        return longest.value

    def store(self, chunk: Chunk, strip: Strip, sums: _Sums) -> None:
        task = self.task
        dd, dbias = Variable(task.zeros()), Variable(task.zeros())
        for t in loop(chunk.steps):
            step = chunk.step(t)
            x, dx = self.x[t], self.ddrive[t] * self.dt[t]
            if task.has("d"):
                dx = fma(self.dy[t], strip.read("d"), dx)
                dd.value = fma(self.dy[t], x, dd.value)
            ddelta = fma(self.ddrive[t], x, self.ddt[t] * (2 * LN_2))
            if task.plan.mode.delta_softplus:
                ddelta = ddelta * self.dt_slope[t]
            if task.has("delta_bias"):
                dbias.value += ddelta.zero_unless(step.live)
            if task.has("z"):
                strip.write_step("grad_z", self.y[t] * self.dz_over_y[t], step)
            strip.write_step("grad_x", dx, step)
            strip.write_step("grad_delta", ddelta, step)
        sums.dd[strip.index] += dd.value
        sums.dbias[strip.index] += dbias.value
