"""The factors that steps contribute to a piece's products, and the gradients that come back.

Two small kernels do all the sums along time, so that the large ones have none. Nothing is divided
by a decay: each factor is the exponential of a sum over the steps that it spans.
"""

import triton
from triton import language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.ops.mamba2.gpu import pieces
from mamba_scan.ops.mamba2.gpu.plan import Plan
from mamba_scan.ops.mamba2.gpu.products import LARGEST
from mamba_scan.targets import numerics

# The rows of `weights`, which is [B, H, rows, L]:
SUM = tl.constexpr(0)  # the log2 of the decay from the piece's start through this step
DT = tl.constexpr(1)
ENTER = tl.constexpr(2)  # that decay itself, which the entering state has suffered by now
LEAVE = tl.constexpr(3)  # the decay from this step to the piece's end
FINE = tl.constexpr(4)  # if the plan is precise, what float32 would lose of SUM

# The rows of `sums`, which is [B, H, 2, 3, L], for c and for b. A pair is what one step's input
# adds to the loss through a later step's output.
INSIDE = tl.constexpr(0)  # this step's pairs with others of its piece
OUTSIDE = tl.constexpr(1)  # its pairs with steps of other pieces
OTHER = tl.constexpr(2)  # for c, the pairs that span the whole piece; for b, the step with itself

HEADS = tl.constexpr(8)
"""Of one program: a whole sector of each step's values."""

_LOG2_E = tl.constexpr(numerics.LOG2_E)
_FORGETS = tl.constexpr(-200.0)  # a log2 decay that is zero in float32, yet finite in any sum
_BELOW_ROUNDING = tl.constexpr(-24 * numerics.LN_2)
_COARSE = tl.constexpr(1.5 * 2**15)  # adding it rounds to 2^-8, and such values sum exactly


@triton.constexpr_function
def rows(plan: Plan) -> int:
    return 5 if plan.precise else 4


@triton.jit
def _locate(cuts: Tensor, length: Tensor, plan: tl.constexpr) -> tuple[Tensor, ...]:
    """For a block of heads by a chunk: offsets in [B, L, H] and of rows in [B, H], the times,
    which of them exist, and where each one's piece begins."""
    blocks: tl.constexpr = (plan.heads + HEADS - 1) // HEADS
    chunks = tl.cdiv(length, plan.steps)
    head = tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)[:, None]
    chunk = tl.program_id(0) // blocks
    row = (chunk // chunks).to(tl.int64)
    time = chunk % chunks * plan.steps + tl.arange(0, plan.steps)[None, :]
    exist = (head < plan.heads) & (time < length)
    step = row * length + time
    piece = time if cuts is None else tl.load(cuts + step * 4, time < length, -1)
    return step * plan.heads + head, row * plan.heads + head, time, exist, piece


@triton.jit
def _add_in_piece(p: Tensor, p_piece: Tensor, q: Tensor, q_piece: Tensor) -> tuple[Tensor, Tensor]:
    return tl.where(p_piece == q_piece, p + q, q), q_piece


@triton.jit
def _running_sum(value: Tensor, piece: Tensor, cuts: Tensor, descending: tl.constexpr) -> Tensor:
    if cuts is None:
        return tl.cumsum(value, 1, descending)
    else:
        pair = value, tl.broadcast_to(piece, value.shape)
        return tl.associative_scan(pair, 1, _add_in_piece, descending)[0]


@triton.jit
def _saturated(value: Tensor) -> Tensor:
    return tl.where(value > LARGEST, LARGEST, tl.where(value < -LARGEST, -LARGEST, value))


@triton.jit
def mamba_scan_mamba2_weights(
    dt: Tensor, log_decay: Tensor, cuts: Tensor, length: Tensor, weights: Tensor, plan: tl.constexpr
) -> None:
    at, head, time, exist, piece = _locate(cuts, length, plan)
    step_size = tl.load(dt + at, exist, 0.0)
    log2 = tl.load(log_decay + at, exist, 0.0) * _LOG2_E
    log2 = tl.where(log2 < _FORGETS, _FORGETS, log2)
    coarse = (log2 + _COARSE) - _COARSE
    fine = log2 - coarse
    coarse_sum = _running_sum(coarse, piece, cuts, plan.reverse)
    fine_sum = _running_sum(fine, piece, cuts, plan.reverse)
    rest = _running_sum(coarse, piece, cuts, not plan.reverse) - coarse
    rest += _running_sum(fine, piece, cuts, not plan.reverse) - fine

    out = weights + head * rows(plan) * length + time
    apart = length.to(tl.int64)
    tl.store(out + SUM * apart, coarse_sum if plan.precise else coarse_sum + fine_sum, exist)
    tl.store(out + DT * apart, step_size, exist)
    tl.store(out + ENTER * apart, _saturated(tl.exp2(coarse_sum + fine_sum)), exist)
    leave = _saturated(tl.exp2(rest))
    tl.store(
        out + LEAVE * apart, _saturated(leave * step_size) if plan.leave_with_dt else leave, exist
    )
    if plan.precise:
        tl.store(out + FINE * apart, fine_sum, exist)


@triton.jit
def mamba_scan_mamba2_weight_gradients(
    dt: Tensor,
    log_decay: Tensor,
    sums: Tensor,
    cuts: Tensor,
    length: Tensor,
    grad_dt: Tensor,
    grad_log_decay: Tensor,
    plan: tl.constexpr,
) -> None:
    """A step's log decay has the sum of all pairs that span it as its gradient. The pairs of a step
    with itself, which are the largest, span nothing, so they are kept out of the differences."""
    at, head, time, exist, piece = _locate(cuts, length, plan)
    step_size = tl.load(dt + at, exist, 0.0)
    apart = length.to(tl.int64)
    of_c = sums + head * 6 * apart + time
    of_b = of_c + 3 * apart
    b_inside = tl.load(of_b + INSIDE * apart, exist, 0.0)
    b_outside = tl.load(of_b + OUTSIDE * apart, exist, 0.0)
    tl.store(grad_dt + at, b_inside + b_outside + tl.load(of_b + OTHER * apart, exist, 0.0), exist)

    ending = tl.load(of_c + INSIDE * apart, exist, 0.0) - step_size * b_inside
    ending += tl.load(of_c + OUTSIDE * apart, exist, 0.0)
    leaving = step_size * b_outside
    spanning = _running_sum(ending, piece, cuts, not plan.reverse)
    spanning += _running_sum(leaving, piece, cuts, plan.reverse) - leaving
    spanning += tl.load(of_c + OTHER * apart, exist, 0.0)
    # Across a step that forgets, only rounding is left, which a large `a` would then magnify.
    forgets = tl.load(log_decay + at, exist, 0.0) < _BELOW_ROUNDING
    tl.store(grad_log_decay + at, tl.where(forgets, 0.0, spanning), exist)


@triton.constexpr_function
def _staged_size(plan: Plan) -> int:
    return triton.next_power_of_2(rows(plan)) * plan.steps


@gluon.jit
def allocate(plan: gl.constexpr) -> Shared:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [plan.stages, _staged_size(plan)], layout)


@gluon.jit
def fetch(
    staged: Shared, weights: Tensor, piece: pieces.Row, head: Tensor, plan: gl.constexpr
) -> None:
    """Steps outside the piece get the weights of its nearest end: another document's may be NaN."""
    index = gl.arange(0, _staged_size(plan), gl.BlockedLayout([1], [32], [plan.warps], [0]))
    row, time = index // plan.steps, (piece.begin & -plan.steps) + index % plan.steps
    time = gl.minimum(gl.maximum(time, piece.begin), piece.end - 1)
    pointers = (
        weights + ((piece.index * plan.heads + head) * rows(plan) + row) * piece.length + time
    )
    wanted = (piece.begin < piece.end) & (row < rows(plan))
    pieces.start_copy(staged, pointers, wanted)


@gluon.jit
def along(
    axis: gl.constexpr,
    like: Tensor,
    row: gl.constexpr,
    staged: Shared,
    plan: gl.constexpr,
    first: gl.constexpr = 0,
) -> Tensor:
    """One row of weights from step `first` on, laid along an `axis` of the matrix `like`."""
    layout: gl.constexpr = gl.SliceLayout(1 - axis, like.type.layout)
    values = staged.slice(row * plan.steps + first, like.shape[axis]).load(layout)
    return gl.expand_dims(values, 1 - axis)


@gluon.jit
def whole_decay(layout: gl.constexpr, staged: Shared, plan: gl.constexpr) -> Tensor:
    """Over the piece, as a vector of one element."""
    return staged.slice(ENTER * plan.steps + (0 if plan.reverse else plan.steps - 1), 1).load(
        layout
    )


@gluon.jit
def log2_between(
    like: Tensor, sign: Tensor, staged: Shared, plan: gl.constexpr, first: gl.constexpr = 0
) -> Tensor:
    """The log2 of the decay from each column's step to each row's, or with a `sign` of -1 from
    each row's to each column's."""
    log2 = (
        along(0, like, SUM, staged, plan) * sign - along(1, like, SUM, staged, plan, first) * sign
    )
    if plan.precise:
        fine = along(0, like, FINE, staged, plan) - along(1, like, FINE, staged, plan, first)
        log2 += fine * sign
    return log2
