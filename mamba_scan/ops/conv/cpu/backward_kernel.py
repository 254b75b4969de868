"""The backward kernel. It walks the same way as the forward, so that it needs nothing saved.

Beside each input in the window is its gradient so far, which is complete when that input leaves.
"""

from mamba_scan.ops.conv.cpu.task import Task
from mamba_scan.targets.cpu import emit
from mamba_scan.targets.cpu.emit import Int, Variable, either, loop, minimum, when
from mamba_scan.targets.cpu.simd import fma

_SUMMED = 256  # steps whose gradients of the weights are added up apart, for accuracy


def backward_kernel(task: Task) -> None:
    walk, taps = _Walk(task), task.plan.taps
    totals = task.rows(taps + 1)
    totals.clear()
    for first in loop(task.length, _SUMMED):
        walk.sums.clear()
        for step in loop(minimum(task.length - first, _SUMMED)):
            time = task.time(first + step)
            for live in task.is_live(time):
                if live:
                    walk.take_step(time)
                else:
                    task.clear("grad_x", time)
        for strip in task.strips():
            for k in loop(taps + 1):
                totals[strip.number, k] += walk.sums[strip.number, k]
    if task.has("grad_final_state"):
        walk.load_closing("grad_final_state", task.row)
    walk.end_sequence()

    for strip in task.strips():
        for k in loop(taps):
            task.write("grad_weight", totals[strip.number, k], strip, task.row, k)
        if task.has("bias"):
            task.write("grad_bias", totals[strip.number, taps], strip, task.row)


class _Walk:
    def __init__(self, task: Task) -> None:
        self.task, taps = task, task.plan.taps
        self.grads, self.sums = task.rows(taps), task.rows(taps + 1)
        self.closing = task.rows(task.kept)
        """The gradient of the state that the current sequence ends in."""
        self.times = emit.stack(8 * taps)
        """Of the inputs in the window."""
        self.source = Variable(task.row if task.has("initial_state") else Int(-1))
        self.gone = Variable(Int(0))
        """How many inputs have left the window in this sequence. The first are the state's."""
        task.load_window("initial_state", task.row)
        self.grads.clear()
        self.closing.clear()

    def take_step(self, time: Int) -> None:
        task, kept = self.task, self.task.kept
        if task.has("restarts"):
            with when(task.buffers["restarts"].is_set(task.row, time)):
                self._restart(time)

        emit.store(self.times + 8 * task.place(kept), time)
        for strip in task.strips():
            i, grad = strip.number, task.read("grad_y", strip, task.row, time)
            total = task.weighted(strip, time)
            if task.plan.mode.activation:
                gate = (task.zeros + 1.0) / task.damping(total)
                grad *= fma(gate, total * (1.0 - gate), gate)
            for k in task.older_taps():
                at = task.place(k)
                self.sums[i, k] = fma(grad, task.window[i, at], self.sums[i, k])
                self.grads[i, at] = fma(grad, task.weights[i, k], self.grads[i, at])
            at = task.place(kept)
            self.sums[i, kept] = fma(grad, task.window[i, at], self.sums[i, kept])
            self.grads[i, at] = grad * task.weights[i, kept]
            self.sums[i, kept + 1] += grad
        self._retire_oldest()

    def load_closing(self, name: str, entry: Int) -> None:
        for k in loop(self.task.kept):
            for strip in self.task.strips():
                self.closing[strip.number, k] = self.task.read(name, strip, entry, k)

    def end_sequence(self) -> None:
        for k in loop(self.task.kept):
            for strip in self.task.strips():
                self.grads[strip.number, self.task.place(0)] += self.closing[strip.number, k]
            self._retire_oldest()

    def _restart(self, time: Int) -> None:
        self.end_sequence()
        self.grads.clear()
        self.source.value, self.gone.value = self.task.restart(time), Int(0)
        if self.task.has("pool"):
            # Now, because the gradient of the state that it starts from takes the same memory.
            self.load_closing("grad_pool", self.source.value)

    def _retire_oldest(self) -> None:
        task, gone, source = self.task, self.gone.value, self.source.value

        def write(name: str, *index: Int) -> None:
            for strip in task.strips():
                task.write(name, self.grads[strip.number, task.place(0)], strip, *index)

        states = "grad_pool" if task.has("pool") else "grad_initial_state"
        for is_a_step in either(gone >= task.kept):
            if is_a_step:
                write("grad_x", task.row, emit.load(self.times + 8 * task.place(0)))
            elif task.has(states):
                with when(source >= 0):
                    write(states, source, gone)
        self.gone.value = gone + 1
        task.advance()
