"""The backward kernel.

Time is taken last first. The part of a document that lies between two checkpoints is replayed, to
put the state before each of its chunks on a tape. The state's gradient `g` then goes back through
those chunks. Sums over the channels of a head have time in their lanes, so few cross a vector.
"""

from mamba_scan.ops.mamba2.cpu.matrices import Matrix, product, transpose
from mamba_scan.ops.mamba2.cpu.products import (
    Decays,
    advance,
    by_column,
    pairwise,
    prefetch_next,
    read_out,
    scaled,
)
from mamba_scan.ops.mamba2.cpu.schedule import Chunk, Stretch, stretch_count
from mamba_scan.ops.mamba2.cpu.task import Head, Task
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.cpu.emit import (
    Int,
    IntLike,
    Variable,
    countdown,
    either,
    loop,
    when,
    while_loop,
)
from mamba_scan.targets.cpu.functions import sigmoid
from mamba_scan.targets.cpu.memory import Lanes
from mamba_scan.targets.cpu.simd import Floats, first_lanes, fma, sum_lanes, sum_rows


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
                shared = _Projections(chunk)
                for head in task.heads():
                    state, g = tape.part(head.index).part(place), carries.part(head.index)
                    _enter(chunk, head, g)
                    _retreat(chunk, head, shared, state, g, dd.part(head.index))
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


class _Projections:
    """One chunk's `b`, `c` and overlaps, and their gradients, which add up over heads."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, task, size = chunk, chunk.task, chunk.task.tiles.steps
        self.b, self.c = chunk.load_projection("b"), chunk.load_projection("c")
        self.b_by_state, self.c_by_state = (
            by_column(chunk, values, task.states) for values in (self.b, self.c)
        )
        self.overlaps = pairwise(chunk, self.c, self.b_by_state, task.states)
        self.db_by_state, self.dc_by_state = (task.matrix(task.states, size) for _ in range(2))
        self.doverlaps, every = task.matrix(size, size), Lanes(0, size)
        for s in loop(task.states):
            self.db_by_state[s, every] = self.dc_by_state[s, every] = Floats.zeros(size)
        for t in loop(chunk.steps):
            self.doverlaps[t, every] = Floats.zeros(size)

    def store_gradients(self) -> None:
        chunk, task = self.chunk, self.chunk.task
        total = task.matrix(task.tiles.steps, task.states)
        for name, by_state, pairs, other in (
            ("grad_b", self.db_by_state, self.doverlaps.T, self.c),
            ("grad_c", self.dc_by_state, self.doverlaps, self.b),
        ):
            transpose(by_state, task.states, chunk.steps, total, task.fixed.lanes)
            for rows in task.spans(chunk.steps):
                for lanes in task.strips(task.states):
                    onto = total[rows, lanes]
                    total[rows, lanes] = product(pairs, rows, other, lanes, chunk.steps, onto=onto)
            for t in loop(chunk.steps):
                for lanes in task.strips(task.states):
                    where = task.row, task.share, chunk.time(t)
                    task.buffers[name].write(total[t, lanes], *where, lanes=lanes)


def _retreat(
    chunk: Chunk, head: Head, shared: _Projections, state: Matrix, g: Matrix, dd: Matrix
) -> None:
    """Takes `g` from after the chunk to before it, and finds this head's part of each gradient."""
    task, decays = chunk.task, Decays(chunk, head, shared.overlaps)
    x, dy = chunk.load("x", head), chunk.load("grad_y", head)
    if task.has("z"):
        _through_gate(chunk, head, read_out(chunk, decays, shared.c, x, state), x, dy)
    x_by_channel, dy_by_channel = (by_column(chunk, w, task.head_size) for w in (x, dy))

    seen = _project(
        chunk,
        (state, dy_by_channel, chunk.unless_fresh(task.head_size)),
        decays.entering,
        shared.c_by_state,
        shared.dc_by_state,
    )
    stored = _project(
        chunk,
        (g, x_by_channel, chunk.unless_final(task.head_size)),
        decays.drive,
        shared.b_by_state,
        shared.db_by_state,
    )
    _store_dx(chunk, head, decays, shared.b, g, x, dy, dd)

    kept, weighted = Variable(Floats.zeros(task.tiles.channels)), scaled(chunk, dy, decays.entering)
    terms = chunk.unless_fresh(chunk.steps)
    for rows in task.spans(task.states):
        prefetch_next(chunk, head, rows)
        for lanes in head.strips():
            before = g[rows, lanes] * decays.across
            kept.value += sum_rows(before, state[rows, lanes], Floats.zeros(lanes.width))
            g[rows, lanes] = product(shared.c.T, rows, weighted, lanes, terms, onto=before)

    agreement = pairwise(chunk, dy, x_by_channel, task.head_size)
    _store_scalars(chunk, head, decays, shared, agreement, seen, stored, sum_lanes(kept.value))


def _through_gate(chunk: Chunk, head: Head, y: Matrix, x: Matrix, dy: Matrix) -> None:
    """Writes the gradient of `z`, and makes `dy` that of the ungated `y`."""
    for t in loop(chunk.steps):
        time = chunk.time(t)
        for lanes in head.strips():
            z, ungated = (
                head.read("z", time, lanes=lanes),
                head.with_skip(y[t, lanes], x[t, lanes], lanes),
            )
            opening = sigmoid(z)
            opened = dy[t, lanes] * opening
            head.write("grad_z", opened * ungated * fma(z, 1.0 - opening, 1.0), time, lanes=lanes)
            dy[t, lanes] = opened * z


def _project(
    chunk: Chunk,
    factors: tuple[Matrix, Matrix, IntLike],
    scale: Matrix,
    partner: Matrix,
    total: Matrix,
) -> Matrix:
    """With q = state @ values, adds q * scale to `total`, and returns each step's q . partner."""
    task, (state, values, terms) = chunk.task, factors
    dots = task.matrix(task.tiles.steps)
    for lanes in task.strips(chunk.steps):
        dots[lanes] = Floats.zeros(lanes.width)
    for rows in task.spans(task.states):
        for lanes in task.strips(chunk.steps):
            q = product(state, rows, values, lanes, terms)
            total[rows, lanes] = fma(q, scale[lanes], total[rows, lanes])
            dots[lanes] = sum_rows(q, partner[rows, lanes], dots[lanes])
    return dots


def _store_dx(
    chunk: Chunk,
    head: Head,
    decays: Decays,
    b: Matrix,
    g: Matrix,
    x: Matrix,
    dy: Matrix,
    dd: Matrix,
) -> None:
    task = chunk.task
    dx, terms = task.matrix(task.tiles.steps, task.head_size), chunk.unless_final(task.states)
    for lanes in head.strips():
        for rows in task.spans(chunk.steps):
            stored = product(b, rows, g, lanes, terms) * decays.drive[rows]
            dx[rows, lanes] = product(
                decays.mixing.T, rows, dy, lanes, chunk.steps, rows.first, stored
            )
    for lanes in head.strips():
        skipped = Variable(Floats.zeros(lanes.width))
        for t in loop(chunk.steps):
            head.write(
                "grad_x",
                head.with_skip(dx[t, lanes], dy[t, lanes], lanes),
                chunk.time(t),
                lanes=lanes,
            )
            skipped.value = fma(dy[t, lanes], x[t, lanes], skipped.value)
        if task.has("d"):
            dd[lanes] += skipped.value


def _store_scalars(
    chunk: Chunk,
    head: Head,
    decays: Decays,
    shared: _Projections,
    agreement: Matrix,
    seen: Matrix,
    stored: Matrix,
    kept: Floats,
) -> None:
    """The gradients of `dt`, the decays and the overlaps. `agreement[t, i]` is dy[t] . x[i].

    That of a step's log decay is the sum over all paths that span the step. It is summed directly:
    the usual difference of running sums cancels most of its digits.
    """
    every = decays.all
    # By the step that a path starts at, over dt there; and of paths that start before the chunk.
    paths, entered = Variable(stored[every] * decays.leaving[every]), Variable(kept)
    for t in countdown(chunk.steps):
        weight = agreement[t, every] * decays.between[t, every]
        shared.doverlaps[t, every] += first_lanes(t + 1, weight * decays.dt[every], 0.0)
        paths.value += first_lanes(t + 1, weight * shared.overlaps[t, every], 0.0)
        entered.value = fma(seen[t], decays.entering[t], entered.value)
        spanning = sum_lanes(first_lanes(t, paths.value * decays.dt[every], 0.0))
        head.write_scalar("grad_log_decay", spanning + entered.value, chunk.time(t))
    stored[every] = paths.value
    for t in loop(chunk.steps):
        head.write_scalar("grad_dt", stored[Lanes(t, 1)], chunk.time(t))
