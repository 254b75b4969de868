"""The forward kernel.

Each strip of each chunk is read once into scratch. Then a few states at a time stay in registers
while they walk through it, adding their part to `y`.
"""

from mamba_scan.ops.mamba1.cpu.decays import Decays
from mamba_scan.ops.mamba1.cpu.task import Task
from mamba_scan.targets.cpu.emit import Variable, loop, when
from mamba_scan.targets.cpu.simd import fma, larger_magnitude, sum_rows


def forward_kernel(task: Task) -> None:
    decays, states = Decays(task), task.load_states("initial_state")
    dts, drives, ys = task.per_step(), task.per_step(), task.per_step()

    for chunk in task.chunks():
        b, c = chunk.load_projection("b"), chunk.load_projection("c")
        for strip in task.strips():
            if task.has("checkpoints"):
                with when(chunk.index > 0):
                    for s in loop(task.plan.states):
                        strip.write("checkpoints", states[strip.index, s], chunk.checkpoint, s)

            longest = Variable(task.zeros())
            for t in loop(chunk.steps):
                step = chunk.step(t)
                x, (dt, _) = strip.read_step("x", step), strip.read_dt(step)
                dts[t], drives[t] = dt, dt * x
                ys[t] = strip.skip(x)
                longest.value = larger_magnitude(longest.value, dt)

            for held in task.passes():
                strip.prefetch_next(chunk, held)
                decays.compute(dts, longest.value, chunk, strip, held)
                h = Variable(states[strip.index, held])
                for t in loop(chunk.steps):
                    chunk.enter(t, h, strip, held)
                    h.value = fma(decays.at(t, held), h.value, b[t, held] * drives[t])
                    ys[t] = sum_rows(h.value, c[t, held], ys[t])
                    for entry in chunk.entry("stores", t):
                        strip.write_entry("pool", h.value, entry, held)
                states[strip.index, held] = h.value

            for t in loop(chunk.steps):
                strip.write_y(ys[t], chunk.step(t))

    if task.has("final_state"):
        for strip in task.strips():
            for s in loop(task.plan.states):
                strip.write("final_state", states[strip.index, s], s)
