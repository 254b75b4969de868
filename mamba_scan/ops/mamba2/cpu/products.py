"""The matrix products that take one head through one chunk. The backward replays them.

y[t]   = entering[t] (c[t] . state)  +  sum over i <= t of (c[t] . b[i]) between[t, i] dt[i] x[i]
state' = across state                +  sum over i of b[i] leaving[i] dt[i] x[i]
"""

from mamba_scan.ops.mamba2.cpu.matrices import Matrix, product, transpose
from mamba_scan.ops.mamba2.cpu.schedule import Chunk
from mamba_scan.ops.mamba2.cpu.task import Head
from mamba_scan.targets.cpu.emit import Variable, loop, minimum
from mamba_scan.targets.cpu.functions import exp2
from mamba_scan.targets.cpu.memory import Lanes, Span
from mamba_scan.targets.cpu.simd import Floats, first_lanes
from mamba_scan.targets.numerics import LOG2_E


def by_column(chunk: Chunk, by_step: Matrix, columns: int) -> Matrix:
    """The transpose, whose vectors run along time."""
    task = chunk.task
    target = task.matrix(columns, task.tiles.steps)
    transpose(by_step, chunk.steps, columns, target, task.fixed.lanes)
    return target


def pairwise(chunk: Chunk, late: Matrix, early_by_column: Matrix, columns: int) -> Matrix:
    """`late[t] . early[i]` for every two steps."""
    task = chunk.task
    pairs = task.matrix(task.tiles.steps, task.tiles.steps)
    for lanes in task.strips(chunk.steps):
        for rows in task.spans(chunk.steps - lanes.first):
            rows = Span(lanes.first + rows.first, rows.size)  # no step sees a later one
            pairs[rows, lanes] = product(late, rows, early_by_column, lanes, columns)
    return pairs


class Decays:
    """Of one head in one chunk. None is a quotient or a difference, so none loses digits."""

    def __init__(self, chunk: Chunk, head: Head, overlaps: Matrix | None = None) -> None:
        task, size = chunk.task, chunk.task.tiles.steps
        self.all = every = Lanes(0, size)
        self.dt, own, self.entering, self.leaving, self.drive = (
            task.matrix(size) for _ in range(5)
        )
        elapsed = Variable(Floats.zeros(1))
        for t in loop(chunk.steps):
            self.dt[t] = head.read_scalar("dt", chunk.time(t))
            own[t] = log_decay = head.read_scalar("log_decay", chunk.time(t))
            self.entering[t] = elapsed.value = elapsed.value + log_decay
        for lanes in task.strips(chunk.steps):
            for exponents in (own, self.entering):
                exponents[lanes] = exp2(exponents[lanes] * LOG2_E)
        self.across = self.entering[chunk.steps - 1]

        self.between, self.mixing = task.matrix(size, size), task.matrix(size, size)
        """`mixing[t, i]` is all that multiplies `x[i]` in `y[t]`, and zero for a later `i`."""
        between = Variable(Floats.zeros(size))
        for t in loop(chunk.steps):
            between.value = first_lanes(t, between.value * own[t], 1.0)
            if overlaps:
                mixing = overlaps[t, every] * between.value * self.dt[every]
                self.mixing[t, every] = first_lanes(t + 1, mixing, 0.0)
                if task.has("grad_y"):
                    self.between[t, every] = between.value
        self.leaving[every] = between.value
        self.drive[every] = between.value * self.dt[every]


def scaled(chunk: Chunk, values: Matrix, by_step: Matrix) -> Matrix:
    task = chunk.task
    result = task.matrix(task.tiles.steps, task.head_size)
    for t in loop(chunk.steps):
        for lanes in task.strips(task.head_size):
            result[t, lanes] = values[t, lanes] * by_step[t]
    return result


def read_out(chunk: Chunk, decays: Decays, c: Matrix, x: Matrix, state: Matrix) -> Matrix:
    """`y`, before the skip and the gate."""
    task = chunk.task
    y, seen = task.matrix(task.tiles.steps, task.head_size), chunk.unless_fresh(task.states)
    for lanes in task.strips(task.head_size):
        for rows in task.spans(chunk.steps):
            carried = product(c, rows, state, lanes, seen) * decays.entering[rows]
            reach = minimum(chunk.steps, rows.first + rows.size)
            y[rows, lanes] = product(decays.mixing, rows, x, lanes, reach, onto=carried)
    return y


def advance(
    chunk: Chunk, head: Head, decays: Decays, b: Matrix, x: Matrix, state: Matrix, after: Matrix
) -> None:
    """Writes the state after the chunk, which may take the place of the one before."""
    task, drives = chunk.task, scaled(chunk, x, decays.drive)
    terms = chunk.unless_final(chunk.steps)
    for rows in task.spans(task.states):
        prefetch_next(chunk, head, rows)
        for lanes in head.strips():
            kept = state[rows, lanes] * decays.across
            after[rows, lanes] = product(b.T, rows, drives, lanes, terms, onto=kept)


def prefetch_next(chunk: Chunk, head: Head, states: Span) -> None:
    """Fetches a share of the next head's rows. Hardware prefetchers miss such long strides."""
    task, size = chunk.task, chunk.task.tiles.steps
    first = states.first * size // task.states
    stop = minimum(chunk.steps, (states.first + states.size) * size // task.states)
    is_last = (head.index + 1).equals(task.head_count)
    onward = is_last.select(-size if task.fixed.reverse != task.has("grad_y") else size, 0)
    number = is_last.select(task.first_head, head.number + 1)
    for t in loop(stop - first):
        time = chunk.time(first + t) + onward
        for name in filter(task.has, ("x", "z", "y", "grad_y", "grad_x", "grad_z")):
            task.buffers[name].prefetch(task.row, time, number, 0, width=task.head_size)
