"""The gradients of `b` and `c`, and the sums that those of `dt` and the decays are made from.

A program owns one chunk between two checkpoints, a block of states, and one of the two gradients,
which it sums over a run of heads in registers. The gradients mirror each other. That of `c` meets
the gradient of `y` with `x` and the state at the chunk's start. That of `b` meets `x` with the
gradient of `y` and the state's gradient at the chunk's end. So one kernel makes both, in
neighbouring programs that share their inputs through the cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import pieces, products
from mamba_scan.ops.mamba2.gpu.pairs import (
    HALF,
    add_inside,
    add_outside,
    pair_order,
    pair_scores,
    spanning_pairs,
    zeros,
)
from mamba_scan.ops.mamba2.gpu.pieces import Columns, Patch, Row
from mamba_scan.ops.mamba2.gpu.turns import (
    State,
    allocate,
    fetch,
    fetch_far_state,
    fetch_projection,
    locate,
    patch_of,
    state_beside,
)
from mamba_scan.ops.mamba2.gpu.weights import INSIDE, OTHER, OUTSIDE


@gluon.jit
def mamba_scan_mamba2_backward(
    x: Tensor,
    grad_y: Tensor,
    b: Tensor,
    c: Tensor,
    weights: Tensor,
    mask: Tensor,
    cuts: Tensor,
    states: Tensor,
    first_states: Tensor,
    grad_states: Tensor,
    grad_last_states: Tensor,
    length: Tensor,
    grad_b: Tensor,
    grad_c: Tensor,
    sums: Tensor,
    grad_d: Tensor,
    plan: gl.constexpr,
) -> None:
    """`states` and `grad_states` are checkpoints. The other two hold each row's, or the pool's."""
    program = locate(length, plan)
    for_b = program.for_b
    values = gl.where(for_b, x, grad_y), gl.where(for_b, grad_y, x)
    by_channel: gl.constexpr = pieces.coalesced(plan.tile_channels, x.dtype.element_ty, plan.warps)
    turns: gl.constexpr = plan.run_heads * plan.channel_blocks
    width: gl.constexpr = min(HALF, plan.tile_states)

    piece = pieces.first_piece(program.chunk, cuts, plan)
    begun, more = gl.to_tensor(False), gl.to_tensor(True)
    while more:
        own = fetch_projection(b, c, for_b, piece, program, mask, plan)
        other = fetch_projection(b, c, not for_b, piece, program, mask, plan)
        h = state_beside(piece, plan.reverse, states, first_states, cuts, plan)
        grad_h = state_beside(piece, not plan.reverse, grad_states, grad_last_states, cuts, plan)
        state = State(
            gl.where(for_b, grad_h.pointer, h.pointer), gl.where(for_b, grad_h.exists, h.exists)
        )
        stages = allocate(x.dtype.element_ty, states.dtype.element_ty, plan)
        fetch(stages, gl.to_tensor(0), values, state, weights, piece, program, mask, plan)
        fetch_far_state(stages.far_state, gl.to_tensor(0), grad_h, program, plan)
        async_copy.wait_group(1)
        products.publish(plan)
        scores, diagonal = pair_scores(own, other, for_b, plan)
        diagonal = gl.convert_layout(diagonal, gl.SliceLayout(1, by_channel))

        totals = (zeros(width, plan),) * (plan.tile_states // width)
        grad_scores = (zeros(HALF, plan),) * 2
        for turn in range(turns):
            mine, theirs = stages.mine.index(turn % 2), stages.theirs.index(turn % 2)
            near_state, staged = stages.near_state.index(turn % 2), stages.weights.index(turn % 2)
            patch = patch_of(turn, program, plan)
            out = _sums_at(sums, patch, piece, for_b, plan)
            async_copy.wait_group(0)
            products.publish(plan)
            if turns > 1 and turn + 1 < turns:  # Triton fails on a copy that can never run
                fetch(stages, turn + 1, values, state, weights, piece, program, mask, plan)
            if for_b:
                both = mine.load(by_channel).to(gl.float32)
                both *= theirs.load(by_channel).to(gl.float32)
                _store_sums(out, OTHER, gl.sum(both, 1) * diagonal, piece, plan)
                if grad_d is not None:
                    _add_grad_d(grad_d, gl.sum(both, 0), begun, patch, piece, plan)
            else:
                spanning = spanning_pairs(near_state, stages.far_state, staged, plan)
                _store_sums(out, OTHER, spanning, piece, plan)
            if turns > 1:
                fetch_far_state(stages.far_state, turn + 1, grad_h, program, plan)

            totals, pairs = add_outside(totals, mine, near_state, own, staged, for_b, plan)
            _store_sums(out, OUTSIDE, pairs, piece, plan)
            grad_scores, pairs = add_inside(grad_scores, mine, theirs, scores, staged, for_b, plan)
            _store_sums(out, INSIDE, pairs, piece, plan)

        gradient = gl.where(for_b, grad_b, grad_c)
        for i in gl.static_range(len(totals)):
            total = totals[i]
            for half in gl.static_range(2):
                left = gl.where(pair_order(half, for_b, plan) >= 0, grad_scores[half], 0.0)
                right = other.slice(half * HALF, HALF).slice(i * width, width, 1)
                total = products.multiply(left, right, total, plan)
            at = Columns(program.run, plan.heads // plan.run_heads, program.state + i * width)
            pieces.store(gradient, total, False, piece, at, plan.states, mask, plan)
        other._keep_alive()
        piece = pieces.next_piece(piece, program.chunk, cuts, plan)
        begun, more = gl.to_tensor(True), (piece.begin < piece.end) & (cuts is not None)


@gluon.jit
def _sums_at(sums: Tensor, patch: Patch, piece: Row, for_b: Tensor, plan: gl.constexpr) -> Tensor:
    """In [B, H, patches, 2, 3, L]."""
    index = (piece.index * plan.heads + patch.head) * plan.state_blocks
    index = (index + patch.state // plan.tile_states) * plan.channel_blocks
    index = (index + patch.channel // plan.tile_channels) * 2 + for_b.to(gl.int32)
    return sums + index * 3 * piece.length


@gluon.jit
def _store_sums(
    out: Tensor, row: gl.constexpr, values: Tensor, piece: Row, plan: gl.constexpr
) -> None:
    layout: gl.constexpr = values.type.layout
    time = pieces.times(piece, layout, plan)
    gl.store(out + row * piece.length.to(gl.int64) + time, values, pieces.within(piece, time))


@gluon.jit
def _add_grad_d(
    grad_d: Tensor, values: Tensor, begun: Tensor, patch: Patch, piece: Row, plan: gl.constexpr
) -> None:
    """Into [B, chunks, H, P], to which earlier pieces have `begun` to add."""
    channel = patch.channel + gl.arange(0, plan.tile_channels, values.type.layout)
    chunk = piece.index * gl.cdiv(piece.length, plan.steps) + piece.begin // plan.steps
    pointers = grad_d + (chunk * plan.heads + patch.head) * plan.channels + channel
    wanted = (channel < plan.channels) & (patch.state == 0)
    if begun:
        values += gl.load(pointers, wanted, 0.0)
    gl.store(pointers, values, wanted)
