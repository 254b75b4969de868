"""The backward kernel.

Time is taken last first. The part of a document that lies between two checkpoints is replayed, to
put the state before each of its chunks on a tape. The state's gradient `g` then goes back through
those chunks.
"""

from mamba_scan.ops.mamba2.cpu.gradients import HeadGradients, Projections
from mamba_scan.ops.mamba2.cpu.matrices import Matrix
from mamba_scan.ops.mamba2.cpu.products import Decays, advance
from mamba_scan.ops.mamba2.cpu.schedule import Chunk, Stretch, stretch_count
from mamba_scan.ops.mamba2.cpu.task import Head, Task
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.cpu.emit import Int, Variable, countdown, either, loop, when, while_loop
from mamba_scan.targets.cpu.simd import Floats


def backward_kernel(task: Task) -> None:
    heads = task.fixed.task_heads
    tape = task.matrix(heads, CHUNK // task.tiles.steps, task.states, task.head_size)
    carries, dd = task.head_states(), task.matrix(heads, task.head_size)
    for head in task.heads():
        head.load_state(carries.part(head.index), "grad_final_state", task.row)
        for lanes in head.strips():
            dd[head.index, lanes] = Floats.zeros(lanes.width)

    for index in countdown(stretch_count(task)):
        stretch = Stretch(task, index)
        stop = Variable(stretch.count)
        with while_loop(lambda: stop.value > 0):  # noqa: B023
            first = _start_of_document(stretch, stop.value - 1)
            _replay(stretch, index, first, stop.value, tape)
            for place in countdown(stop.value - first):
                chunk = Chunk(stretch, first + place)
                shared = Projections(chunk)
                for head in task.heads():
                    state, g = tape.part(head.index).part(place), carries.part(head.index)
                    _enter(chunk, head, g)
                    HeadGradients(chunk, head, shared).retreat(state, g, dd.part(head.index))
                    _leave(chunk, head, g)
                shared.store_gradients()
            stop.value = first

    for head in task.heads():
        if task.has("initial_state"):
            head.store_state(carries.part(head.index), "grad_initial_state", task.row)
        if task.has("d"):
            for lanes in head.strips():
                head.write("grad_d", dd[head.index, lanes], lanes=lanes)


def _start_of_document(stretch: Stretch, last: Int) -> Int:
    """The first chunk of this stretch that is in the same document as chunk `last`."""
    if not stretch.task.has("restarts"):
        return Int(0)
    first = Variable(last)
    with while_loop(lambda: (first.value > 0) & ~Chunk(stretch, first.value).restarts):
        first.value -= 1
    return first.value


def _replay(stretch: Stretch, index: Int, first: Int, stop: Int, tape: Matrix) -> None:
    task, opening = stretch.task, Chunk(stretch, first)
    for head in task.heads():
        state = tape.part(head.index).part(0)
        for anew in either(opening.restarts) if task.has("restarts") else [False]:
            if anew:
                opening.begin(head, state)
                continue
            for saved in either(index > 0):
                if saved:
                    head.load_state(state, "checkpoints", task.row, stretch.checkpoint)
                else:
                    head.load_state(state, "initial_state", task.row)
    for place in loop(stop - first - 1):
        chunk = Chunk(stretch, first + place)
        b = chunk.load_projection("b")
        for head in task.heads():
            states, x = tape.part(head.index), chunk.load("x", head)
            before, after = states.part(place), states.part(place + 1)
            advance(chunk, head, Decays(chunk, head), b, x, before, after)


def _enter(chunk: Chunk, head: Head, g: Matrix) -> None:
    if chunk.task.has("pool"):
        entry, named = chunk.task.entry("stores", chunk.time(chunk.steps - 1))
        with when(named):
            head.load_state(g, "grad_pool", entry)


def _leave(chunk: Chunk, head: Head, g: Matrix) -> None:
    if chunk.task.has("pool"):
        entry, named = chunk.task.entry("loads", chunk.time(0))
        with when(named):
            head.store_state(g, "grad_pool", entry)
    elif chunk.task.has("restarts"):
        with when(chunk.restarts):
            head.load_state(g, None)
