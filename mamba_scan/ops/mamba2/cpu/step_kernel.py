"""The kernel for a single step, as in decoding: one pass along the rows of the state, in place."""

from mamba_scan.ops.mamba2.cpu.matrices import row_spans, strips
from mamba_scan.ops.mamba2.cpu.task import Task
from mamba_scan.targets.cpu.emit import Int, either
from mamba_scan.targets.cpu.functions import exp2
from mamba_scan.targets.cpu.simd import Floats, fma
from mamba_scan.targets.numerics import LOG2_E

_ROWS = 4


def step_kernel(task: Task) -> None:
    if not task.has("pool"):
        return _step(task, "initial_state", "final_state", task.row)
    entry, named = task.entry("loads", 0)
    for live in either(named):
        if live:
            _step(task, "pool", "pool", entry)
        else:
            for head in task.heads():
                head.blank(0)


def _step(task: Task, source: str, target: str, entry: Int) -> None:
    b, c = task.matrix(task.states), task.matrix(task.states)
    for name, values in (("b", b), ("c", c)):
        for lanes in strips(task.states, task.fixed.lanes):
            values[lanes] = task.buffers[name].read(task.row, 0, task.group(name), lanes=lanes)
    decays = task.matrix(task.fixed.task_heads)
    drives, ys = (task.matrix(task.fixed.task_heads, task.head_size) for _ in range(2))
    for head in task.heads():
        decays[head.index] = exp2(head.read_scalar("log_decay", 0) * LOG2_E)
        for lanes in head.strips():
            x = head.read("x", 0, lanes=lanes)
            drives[head.index, lanes] = x * head.read_scalar("dt", 0)
            ys[head.index, lanes] = head.with_skip(Floats.zeros(lanes.width), x, lanes)

    for rows in row_spans(task.states, _ROWS):
        states = [rows.first + row for row in range(rows.size)]
        projections = [(s, b[s], c[s]) for s in states]
        for head in task.heads():
            decay = decays[head.index]
            for lanes in head.strips():
                drive, y = drives[head.index, lanes], ys[head.index, lanes]
                for s, b_now, c_now in projections:
                    before = task.buffers[source].read(entry, s, head.number, lanes=lanes)
                    h = fma(decay, before, b_now * drive)
                    task.buffers[target].write(h, entry, s, head.number, lanes=lanes)
                    y = fma(h, c_now, y)
                ys[head.index, lanes] = y

    for head in task.heads():
        for lanes in head.strips():
            head.write_y(ys[head.index, lanes], 0, lanes)
