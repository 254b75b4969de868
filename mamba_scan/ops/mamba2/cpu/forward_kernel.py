"""The forward kernel.

A task walks one row through time, a chunk at a time. Its heads share each chunk's `b`, `c` and
their overlaps `c . b`, and each head's state stays in scratch.
"""

from mamba_scan.ops.mamba2.cpu.products import Decays, advance, by_column, pairwise, read_out
from mamba_scan.ops.mamba2.cpu.schedule import Stretch, stretch_count
from mamba_scan.ops.mamba2.cpu.task import Task
from mamba_scan.targets.cpu.emit import loop, when


def forward_kernel(task: Task) -> None:
    states = task.head_states()
    for head in task.heads():
        head.load_state(states.part(head.index), "initial_state", task.row)

    for index in loop(stretch_count(task)):
        stretch = Stretch(task, index)
        if task.has("checkpoints"):
            with when(index > 0):
                for head in task.heads():
                    state = states.part(head.index)
                    head.store_state(state, "checkpoints", task.row, stretch.checkpoint)

        for chunk in stretch.chunks():
            b, c = chunk.load_projection("b"), chunk.load_projection("c")
            overlaps = pairwise(chunk, c, by_column(chunk, b, task.states), task.states)
            for head in task.heads():
                state = states.part(head.index)
                chunk.begin(head, state)
                x, decays = chunk.load("x", head), Decays(chunk, head, overlaps)
                y = read_out(chunk, decays, c, x, state)
                for t in loop(chunk.steps):
                    time = chunk.time(t)
                    for lanes in head.strips():
                        head.write_y(head.with_skip(y[t, lanes], x[t, lanes], lanes), time, lanes)
                advance(chunk, head, decays, b, x, state, state)
                if task.has("pool"):
                    entry, named = task.entry("stores", chunk.time(chunk.steps - 1))
                    with when(named):
                        head.store_state(state, "pool", entry)

    if task.has("final_state"):
        for head in task.heads():
            head.store_state(states.part(head.index), "final_state", task.row)
