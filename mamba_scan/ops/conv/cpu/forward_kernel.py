"""The forward kernel. A task walks through time, with its window in the cache."""

from mamba_scan.ops.conv.cpu.task import Task
from mamba_scan.targets.cpu.emit import Int, loop, when


def forward_kernel(task: Task) -> None:
    task.load_window("initial_state", task.row)
    for step in loop(task.length):
        time = task.time(step)
        for live in task.is_live(time):
            if live:
                _take_step(task, time)
            else:
                task.clear("y", time)
    if task.has("final_state"):
        _store_window(task, "final_state", task.row)


def _take_step(task: Task, time: Int) -> None:
    if task.has("restarts"):
        with when(task.buffers["restarts"].is_set(task.row, time)):
            task.restart(time)

    for strip in task.strips():
        total = task.weighted(strip, time)
        y = total / task.damping(total) if task.plan.mode.activation else total
        task.write("y", y, strip, task.row, time)
    task.advance()

    if task.has("pool"):
        entry = task.buffers["stores"].integer(task.row, time)
        with when(entry >= 0):
            _store_window(task, "pool", entry)


def _store_window(task: Task, name: str, entry: Int) -> None:
    for k in loop(task.kept):
        for strip in task.strips():
            task.write(name, task.window[strip.number, task.place(k)], strip, entry, k)
