"""The forward kernel for a single step, as in decoding: one pass along each row of the state."""

from mamba_scan.ops.mamba1.cpu.task import Chunk, Task
from mamba_scan.targets.cpu.emit import Int, Variable, loop
from mamba_scan.targets.cpu.functions import exp2, finite
from mamba_scan.targets.cpu.memory import Span
from mamba_scan.targets.cpu.simd import fma
from mamba_scan.targets.numerics import LOG2_E


def step_kernel(task: Task) -> None:
    chunk = Chunk(task, Int(0))
    step = chunk.step(Int(0))
    b, c = chunk.load_projection("b"), chunk.load_projection("c")
    dts, drives, ys = task.per_strip(), task.per_strip(), task.per_strip()

    for strip in task.strips():
        x, (dt, _) = strip.read_step("x", step), strip.read_dt(step)
        dts[strip.index], drives[strip.index] = dt, dt * x
        ys[strip.index] = strip.skip(x)

    def advance(entry: Int | None) -> None:
        for s in loop(task.plan.states):
            b_now, c_now = b[0, s], c[0, s]
            for strip in task.strips():
                a = finite(strip.read("a", s)) if passes_state else strip.read("a", s)
                decay = exp2(dts[strip.index] * a * LOG2_E)
                if entry is None:
                    before = Variable(strip.read_state("initial_state", s))
                    chunk.restart(Int(0), before)
                else:
                    before = Variable(strip.read_entry("pool", entry, Span(s, 1)))
                h = fma(decay, before.value, b_now * drives[strip.index])
                if entry is not None:
                    strip.write_entry("pool", h, entry, Span(s, 1))
                elif task.has("final_state"):
                    strip.write("final_state", h, s)
                ys[strip.index] = fma(h, c_now, ys[strip.index])

    # A masked row must pass its state on unchanged, unless there is a pool: then it has none.
    passes_state = task.has("mask") and not task.has("pool")
    for entry in chunk.entry("loads", Int(0)) if task.has("pool") else [None]:
        advance(entry)

    for strip in task.strips():
        strip.write_y(ys[strip.index], step)
