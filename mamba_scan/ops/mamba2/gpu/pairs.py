"""The backward kernel's products.

A pair is a step that writes to the state and one, no earlier, that reads it. For a piece, pairs
lie inside it, have one step outside it, or span it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.ops.mamba2.gpu import pieces, products, weights as factors
from mamba_scan.ops.mamba2.gpu.weights import DT, ENTER, LEAVE

HALF = gl.constexpr(64)
"""Products are made this many columns at a time, to leave registers for the sums."""


@gluon.jit
def zeros(columns: gl.constexpr, plan: gl.constexpr) -> Tensor:
    return gl.full([plan.steps, columns], 0.0, gl.float32, products.result_layout(columns, plan))


@gluon.jit
def pair_order(half: gl.constexpr, for_b: Tensor, plan: gl.constexpr) -> Tensor:
    """Positive where a column's step pairs with a row's, and zero where they are the same."""
    layout: gl.constexpr = products.result_layout(HALF, plan)
    row = gl.arange(0, plan.steps, gl.SliceLayout(1, layout))[:, None]
    column = half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    return gl.where(for_b == plan.reverse, row - column, column - row)


@gluon.jit
def pair_scores(
    own: Shared, other: Shared, for_b: Tensor, plan: gl.constexpr
) -> tuple[gl.tuple, Tensor]:
    """The halves of c·b for the pairs of two steps, zero elsewhere, and c·b of each step."""
    halves, diagonal = (), 0.0
    for half in gl.static_range(2):
        right = other.slice(half * HALF, HALF).permute((1, 0))
        scores = products.multiply(own, right, None, plan)
        order = pair_order(half, for_b, plan)
        diagonal += gl.sum(gl.where(order == 0, scores, 0.0), 1)
        scores = gl.where(order > 0, scores, 0.0).to(products.operand_type(plan))
        if plan.shared_scores:
            halves += (pieces.allocate(1, plan.steps, HALF, scores.dtype).index(0),)
            halves[half].store(scores)
        else:
            halves += (scores,)
    return halves, diagonal


@gluon.jit
def add_inside(
    grad_scores: gl.tuple,
    mine: Shared,
    theirs: Shared,
    scores: gl.tuple,
    staged: Shared,
    for_b: Tensor,
    plan: gl.constexpr,
) -> tuple[gl.tuple, Tensor]:
    """Adds to the gradient of c·b, which is left to overflow where steps do not pair. Also gives
    each step's pairs."""
    layout: gl.constexpr = grad_scores[0].type.layout
    sign = gl.where(for_b, -1.0, 1.0)
    dt = gl.where(for_b, factors.along(0, grad_scores[0], DT, staged, plan), 1.0)
    added, pairs = (), 0.0
    for i in gl.static_range(2):
        part = products.multiply(mine, theirs.slice(i * HALF, HALF).permute((1, 0)), None, plan)
        part *= gl.exp2(factors.log2_between(part, sign, staged, plan, i * HALF))
        part *= gl.where(for_b, 1.0, factors.along(1, part, DT, staged, plan, i * HALF))
        added += (grad_scores[i] + part * dt,)
        score = (scores[i].load(layout) if plan.shared_scores else scores[i]).to(gl.float32)
        pairs += gl.sum(gl.where(score == 0.0, 0.0, part) * score, 1)
    return added, pairs


@gluon.jit
def add_outside(
    totals: gl.tuple,
    mine: Shared,
    state: Shared,
    own: Shared,
    staged: Shared,
    for_b: Tensor,
    plan: gl.constexpr,
) -> tuple[gl.tuple, Tensor]:
    """Adds what comes through the state at the piece's edge. Also gives each step's pairs."""
    width: gl.constexpr = totals[0].shape[1]
    layout: gl.constexpr = totals[0].type.layout
    leave = factors.along(0, totals[0], LEAVE, staged, plan)
    to_edge = gl.where(for_b, leave, factors.along(0, totals[0], ENTER, staged, plan))
    weight = to_edge * gl.where(for_b, factors.along(0, totals[0], DT, staged, plan), 1.0)
    added, pairs = (), 0.0
    for i in gl.static_range(len(totals)):
        part = products.multiply(mine, state.slice(i * width, width).permute((1, 0)), None, plan)
        added += (totals[i] + part * weight,)
        pairs += gl.sum(part * own.slice(i * width, width, 1).load(layout).to(gl.float32), 1)
    return added, pairs * gl.sum(to_edge, 1)


@gluon.jit
def spanning_pairs(h: Shared, grad_h: Shared, staged: Shared, plan: gl.constexpr) -> Tensor:
    """The pairs that begin before the piece and end after it, for each of its steps."""
    layout: gl.constexpr = pieces.coalesced(plan.tile_channels, h.dtype, plan.warps)
    total = gl.sum(gl.ravel(h.load(layout).to(gl.float32) * grad_h.load(layout).to(gl.float32)), 0)
    steps: gl.constexpr = gl.BlockedLayout([1], [32], [plan.warps], [0])
    total *= factors.whole_decay(steps, staged, plan)
    return total + gl.full([plan.steps], 0.0, gl.float32, steps)
