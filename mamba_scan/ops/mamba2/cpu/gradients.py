"""The gradients of one chunk: the transposes of the products in `products.py`.

Sums over the channels of a head have time in their lanes, so few of them cross a vector.
"""

from mamba_scan.ops.mamba2.cpu.matrices import Matrix, product, transpose
from mamba_scan.ops.mamba2.cpu.products import (
    Decays,
    by_column,
    pairwise,
    prefetch_next,
    read_out,
    scaled,
)
from mamba_scan.ops.mamba2.cpu.schedule import Chunk
from mamba_scan.ops.mamba2.cpu.task import Head
from mamba_scan.targets.cpu.emit import IntLike, Variable, countdown, loop
from mamba_scan.targets.cpu.functions import sigmoid
from mamba_scan.targets.cpu.memory import Lanes
from mamba_scan.targets.cpu.simd import Floats, first_lanes, fma, sum_lanes, sum_rows


class Projections:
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


class HeadGradients:
    """One head's part of each gradient. `state` enters the chunk, and `g` is a state's gradient."""

    def __init__(self, chunk: Chunk, head: Head, shared: Projections) -> None:
        self.task, self.chunk, self.head, self.shared = chunk.task, chunk, head, shared
        self.decays = Decays(chunk, head, shared.overlaps)
        self.x, self.dy = chunk.load("x", head), chunk.load("grad_y", head)

    def retreat(self, state: Matrix, g: Matrix, dd: Matrix) -> None:
        """Takes `g` from after the chunk to before it, and writes or adds up the gradients."""
        chunk, decays, shared, size = self.chunk, self.decays, self.shared, self.task.head_size
        if self.task.has("z"):
            self._through_gate(read_out(chunk, decays, shared.c, self.x, state))
        x, dy = (by_column(chunk, values, size) for values in (self.x, self.dy))
        first, last = chunk.unless_fresh(size), chunk.unless_final(size)
        seen = self._project(
            state, dy, first, decays.entering, shared.c_by_state, shared.dc_by_state
        )
        stored = self._project(g, x, last, decays.drive, shared.b_by_state, shared.db_by_state)
        self._store_dx(g, dd)
        kept = self._carry_back(state, g)
        self._store_scalars(pairwise(chunk, self.dy, x, size), seen, stored, kept)

    def _through_gate(self, y: Matrix) -> None:
        """Writes the gradient of `z`, and makes `dy` that of the ungated `y`."""
        head = self.head
        for t in loop(self.chunk.steps):
            time = self.chunk.time(t)
            for lanes in head.strips():
                z = head.read("z", time, lanes=lanes)
                ungated = head.with_skip(y[t, lanes], self.x[t, lanes], lanes)
                opening = sigmoid(z)
                opened = self.dy[t, lanes] * opening
                dz = opened * ungated * fma(z, 1.0 - opening, 1.0)
                head.write("grad_z", dz, time, lanes=lanes)
                self.dy[t, lanes] = opened * z

    def _project(
        self,
        state: Matrix,
        values: Matrix,
        terms: IntLike,
        scale: Matrix,
        partner: Matrix,
        total: Matrix,
    ) -> Matrix:
        """With q = state @ values, adds q * scale to `total`. Returns each step's q . partner."""
        task, steps = self.task, self.chunk.steps
        dots = task.matrix(task.tiles.steps)
        for lanes in task.strips(steps):
            dots[lanes] = Floats.zeros(lanes.width)
        for rows in task.spans(task.states):
            for lanes in task.strips(steps):
                q = product(state, rows, values, lanes, terms)
                total[rows, lanes] = fma(q, scale[lanes], total[rows, lanes])
                dots[lanes] = sum_rows(q, partner[rows, lanes], dots[lanes])
        return dots

    def _store_dx(self, g: Matrix, dd: Matrix) -> None:
        task, chunk, head, dy = self.task, self.chunk, self.head, self.dy
        dx, terms = task.matrix(task.tiles.steps, task.head_size), chunk.unless_final(task.states)
        drive, mixing = self.decays.drive, self.decays.mixing
        for lanes in head.strips():
            for rows in task.spans(chunk.steps):
                stored = product(self.shared.b, rows, g, lanes, terms) * drive[rows]
                dx[rows, lanes] = product(
                    mixing.T, rows, dy, lanes, chunk.steps, start=rows.first, onto=stored
                )
        for lanes in head.strips():
            skipped = Variable(Floats.zeros(lanes.width))
            for t in loop(chunk.steps):
                total = head.with_skip(dx[t, lanes], dy[t, lanes], lanes)
                head.write("grad_x", total, chunk.time(t), lanes=lanes)
                skipped.value = fma(dy[t, lanes], self.x[t, lanes], skipped.value)
            if task.has("d"):
                dd[lanes] += skipped.value

    def _carry_back(self, state: Matrix, g: Matrix) -> Floats:
        """Updates `g`. Returns the sum over the paths that cross the whole chunk."""
        task, chunk = self.task, self.chunk
        kept, terms = Variable(Floats.zeros(task.tiles.channels)), chunk.unless_fresh(chunk.steps)
        weighted = scaled(chunk, self.dy, self.decays.entering)
        for rows in task.spans(task.states):
            prefetch_next(chunk, self.head, rows)
            for lanes in self.head.strips():
                before = g[rows, lanes] * self.decays.across
                kept.value += sum_rows(before, state[rows, lanes], Floats.zeros(lanes.width))
                g[rows, lanes] = product(self.shared.c.T, rows, weighted, lanes, terms, onto=before)
        return sum_lanes(kept.value)

    def _store_scalars(self, agreement: Matrix, seen: Matrix, stored: Matrix, kept: Floats) -> None:
        """The gradients of `dt`, the decays and the overlaps. `agreement[t, i]` is dy[t] . x[i].

        That of a step's log decay is the sum over all paths that span the step. It is summed
        directly: the usual difference of running sums cancels most of its digits.
        """
        chunk, head, decays, shared = self.chunk, self.head, self.decays, self.shared
        every = decays.all
        # Paths by the step that they start at, over dt there; and those from before the chunk.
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
