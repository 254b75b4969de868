"""The exponentials, which are most of the scan's work."""

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.mamba1.cpu.task import Chunk, Strip, Task
from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.targets.cpu.emit import Int, either, loop
from mamba_scan.targets.cpu.functions import MODERATE, exp2, finite
from mamba_scan.targets.cpu.memory import Scratch, Span
from mamba_scan.targets.cpu.simd import Floats, repeated
from mamba_scan.targets.numerics import LOG2_E


class Decays:
    """exp(dt * a) for every step of a chunk, and the states of one pass.

    They have a loop of their own, in which no step waits for another and few registers are busy.
    Narrow strips fill its vectors with several steps.
    """

    def __init__(self, task: Task) -> None:
        self.width = max(task.width, 2 * task.plan.lanes)
        self.values = task.arena.array(task.plan.tiles.states, CHUNK, width=task.width)
        self.half_rates = task.per_state()
        """Half of `a`, in base two. The whole would overflow near the end of float32's range."""
        for strip in task.strips():
            for s in loop(task.plan.states):
                self.half_rates[strip.index, s] = finite(strip.read("a", s)) * (LOG2_E / 2)

    def compute(
        self, dts: Scratch, longest: Floats, chunk: Chunk, strip: Strip, held: Span
    ) -> None:
        """`longest` is each channel's largest magnitude in `dts`."""
        dts, values = dts.as_vectors_of(self.width), self.values.as_vectors_of(self.width)
        vectors = ceil_div(chunk.steps, self.width // longest.width)
        for row in loop(held.size):
            half_rate = self.half_rates[strip.index, held.first + row]
            all_moderate = (longest * abs(half_rate * 2.0)).all_below(MODERATE)
            half_rate = repeated(half_rate, self.width)
            for moderate in either(all_moderate):
                for i in loop(vectors):
                    exponent = dts[i] * (half_rate * 2.0) if moderate else dts[i] * half_rate * 2.0
                    values[row, i] = exp2(exponent, moderate)

    def at(self, t: Int, held: Span) -> Floats:
        return self.values[Span(0, held.size), t]
