"""The gradients of `b` and `c`, and the sums that those of `dt` and the decays are made from.

A program owns one chunk between two checkpoints, a block of states, and one of the two gradients,
which it sums over a run of heads in registers. The gradients mirror each other. That of `c` meets
the gradient of `y` with `x` and the state at the chunk's start. That of `b` meets `x` with the
gradient of `y` and the state's gradient at the chunk's end. So one kernel makes both, in
neighbouring programs that share their inputs through the cache.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import pieces, products, weights as factors
from mamba_scan.ops.mamba2.gpu.pieces import CARRIED, Columns, Patch, Row
from mamba_scan.ops.mamba2.gpu.weights import DT, ENTER, INSIDE, LEAVE, OTHER, OUTSIDE

_HALF = gl.constexpr(64)
"""Products are made this many columns at a time, to leave registers for the sums."""


class _Program(NamedTuple):
    chunk: Row
    for_b: Tensor
    run: Tensor
    state: Tensor
    """The first of its block."""


class _State(NamedTuple):
    pointer: Tensor
    exists: Tensor


class _Stages(NamedTuple):
    """The inputs of two turns. A turn takes one block of channels of one head."""

    mine: Shared
    """The values of the steps whose gradient is made: `x` for `b`, the gradient of `y` for `c`."""
    theirs: Shared
    near_state: Shared
    far_state: Shared
    """For `c` alone, the state's gradient. It is used first, so one buffer will do."""
    weights: Shared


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
    program = _locate(length, plan)
    for_b = program.for_b
    values = gl.where(for_b, x, grad_y), gl.where(for_b, grad_y, x)
    by_channel: gl.constexpr = pieces.coalesced(plan.tile_channels, x.dtype.element_ty, plan.warps)
    turns: gl.constexpr = plan.run_heads * plan.channel_blocks
    width: gl.constexpr = min(_HALF, plan.tile_states)

    piece = pieces.first_piece(program.chunk, cuts, plan)
    begun, more = gl.to_tensor(False), gl.to_tensor(True)
    while more:
        own = _fetch_projection(b, c, for_b, piece, program, mask, plan)
        other = _fetch_projection(b, c, not for_b, piece, program, mask, plan)
        h = _state_beside(piece, plan.reverse, states, first_states, cuts, plan)
        grad_h = _state_beside(piece, not plan.reverse, grad_states, grad_last_states, cuts, plan)
        state = _State(
            gl.where(for_b, grad_h.pointer, h.pointer), gl.where(for_b, grad_h.exists, h.exists)
        )
        stages = _allocate(x.dtype.element_ty, states.dtype.element_ty, plan)
        _fetch(stages, gl.to_tensor(0), values, state, weights, piece, program, mask, plan)
        _fetch_far_state(stages.far_state, gl.to_tensor(0), grad_h, program, plan)
        async_copy.wait_group(1)
        products.publish(plan)
        scores, diagonal = _scores(own, other, for_b, plan)
        diagonal = gl.convert_layout(diagonal, gl.SliceLayout(1, by_channel))

        totals = (_zeros(width, plan),) * (plan.tile_states // width)
        grad_scores = (_zeros(_HALF, plan),) * 2
        for turn in range(turns):
            mine, theirs = stages.mine.index(turn % 2), stages.theirs.index(turn % 2)
            near_state, staged = stages.near_state.index(turn % 2), stages.weights.index(turn % 2)
            patch = _patch(turn, program, plan)
            out = _sums_at(sums, patch, piece, for_b, plan)
            async_copy.wait_group(0)
            products.publish(plan)
            if turns > 1 and turn + 1 < turns:  # Triton fails on a copy that can never run
                _fetch(stages, turn + 1, values, state, weights, piece, program, mask, plan)
            if for_b:
                both = mine.load(by_channel).to(gl.float32)
                both *= theirs.load(by_channel).to(gl.float32)
                _store_sums(out, OTHER, gl.sum(both, 1) * diagonal, piece, plan)
                if grad_d is not None:
                    _add_grad_d(grad_d, gl.sum(both, 0), begun, patch, piece, plan)
            else:
                spanning = _spanning(near_state, stages.far_state, staged, plan)
                _store_sums(out, OTHER, spanning, piece, plan)
            if turns > 1:
                _fetch_far_state(stages.far_state, turn + 1, grad_h, program, plan)

            totals, pairs = _add_outside(totals, mine, near_state, own, staged, for_b, plan)
            _store_sums(out, OUTSIDE, pairs, piece, plan)
            grad_scores, pairs = _add_inside(grad_scores, mine, theirs, scores, staged, for_b, plan)
            _store_sums(out, INSIDE, pairs, piece, plan)

        gradient = gl.where(for_b, grad_b, grad_c)
        for i in gl.static_range(len(totals)):
            total = totals[i]
            for half in gl.static_range(2):
                left = gl.where(_order(half, for_b, plan) >= 0, grad_scores[half], 0.0)
                right = other.slice(half * _HALF, _HALF).slice(i * width, width, 1)
                total = products.multiply(left, right, total, plan)
            at = Columns(program.run, plan.heads // plan.run_heads, program.state + i * width)
            pieces.store(gradient, total, False, piece, at, plan.states, mask, plan)
        other._keep_alive()
        piece = pieces.next_piece(piece, program.chunk, cuts, plan)
        begun, more = gl.to_tensor(True), (piece.begin < piece.end) & (cuts is not None)


@gluon.jit
def _zeros(columns: gl.constexpr, plan: gl.constexpr) -> Tensor:
    return gl.full([plan.steps, columns], 0.0, gl.float32, products.result_layout(columns, plan))


@gluon.jit
def _order(half: gl.constexpr, for_b: Tensor, plan: gl.constexpr) -> Tensor:
    """Positive where a column's step pairs with a row's, and zero where they are the same."""
    layout: gl.constexpr = products.result_layout(_HALF, plan)
    row = gl.arange(0, plan.steps, gl.SliceLayout(1, layout))[:, None]
    column = half * _HALF + gl.arange(0, _HALF, gl.SliceLayout(0, layout))[None, :]
    return gl.where(for_b == plan.reverse, row - column, column - row)


@gluon.jit
def _scores(
    own: Shared, other: Shared, for_b: Tensor, plan: gl.constexpr
) -> tuple[gl.tuple, Tensor]:
    """The halves of c·b for the pairs of two steps, zero elsewhere, and c·b of each step."""
    halves, diagonal = (), 0.0
    for half in gl.static_range(2):
        right = other.slice(half * _HALF, _HALF).permute((1, 0))
        scores = products.multiply(own, right, None, plan)
        order = _order(half, for_b, plan)
        diagonal += gl.sum(gl.where(order == 0, scores, 0.0), 1)
        scores = gl.where(order > 0, scores, 0.0).to(products.operand_type(plan))
        if plan.shared_scores:
            halves += (pieces.allocate(1, plan.steps, _HALF, scores.dtype).index(0),)
            halves[half].store(scores)
        else:
            halves += (scores,)
    return halves, diagonal


@gluon.jit
def _add_outside(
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
def _add_inside(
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
        part = products.multiply(mine, theirs.slice(i * _HALF, _HALF).permute((1, 0)), None, plan)
        part *= gl.exp2(factors.log2_between(part, sign, staged, plan, i * _HALF))
        part *= gl.where(for_b, 1.0, factors.along(1, part, DT, staged, plan, i * _HALF))
        added += (grad_scores[i] + part * dt,)
        score = (scores[i].load(layout) if plan.shared_scores else scores[i]).to(gl.float32)
        pairs += gl.sum(gl.where(score == 0.0, 0.0, part) * score, 1)
    return added, pairs


@gluon.jit
def _locate(length: Tensor, plan: gl.constexpr) -> _Program:
    index, chunks = gl.program_id(0) // 2, gl.cdiv(length, plan.steps)
    state = index % plan.state_blocks * plan.tile_states
    index //= plan.state_blocks
    runs: gl.constexpr = plan.heads // plan.run_heads
    run, index = index % runs, index // runs
    begin = index % chunks * plan.steps
    chunk = Row(
        (index // chunks).to(gl.int64), length, begin, gl.minimum(begin + plan.steps, length)
    )
    return _Program(chunk, gl.program_id(0) % 2 == 1, run, state)


@gluon.jit
def _patch(turn: Tensor, program: _Program, plan: gl.constexpr) -> Patch:
    head = program.run * plan.run_heads + turn // plan.channel_blocks
    return Patch(head, program.state, turn % plan.channel_blocks * plan.tile_channels)


@gluon.jit
def _state_beside(
    piece: Row,
    after: gl.constexpr,
    checkpoints: Tensor,
    at_ends: Tensor,
    cuts: Tensor,
    plan: gl.constexpr,
) -> _State:
    """The state `after` the piece in time, or else before it."""
    edge = piece.end if after else piece.begin
    code = gl.to_tensor(CARRIED) if cuts is None else pieces.state_beside(piece, after, cuts)
    inner = (code == CARRIED) & (edge > 0) & (edge < piece.length)
    index = piece.index * ((piece.length - 1) // plan.steps) + edge // plan.steps - 1
    pointer = pieces.state_at(checkpoints, index, plan)
    if at_ends is None:
        return _State(pointer, inner)
    else:
        end = pieces.state_at(at_ends, gl.where(code == CARRIED, piece.index, code), plan)
        return _State(gl.where(inner, pointer, end), (code == CARRIED) | (code >= 0))


@gluon.jit
def _fetch_projection(
    b: Tensor,
    c: Tensor,
    take_b: Tensor,
    piece: Row,
    program: _Program,
    mask: Tensor,
    plan: gl.constexpr,
) -> Shared:
    buffer = pieces.allocate(1, plan.steps, plan.tile_states, b.dtype.element_ty).index(0)
    groups = gl.where(take_b, plan.b_groups, plan.c_groups)
    at = Columns(program.run * plan.run_heads // (plan.heads // groups), groups, program.state)
    pieces.fetch(buffer, gl.where(take_b, b, c), piece, at, plan.states, mask, plan)
    async_copy.commit_group()
    return buffer


@gluon.jit
def _allocate(value_type: gl.constexpr, state_type: gl.constexpr, plan: gl.constexpr) -> _Stages:
    return _Stages(
        pieces.allocate(2, plan.steps, plan.tile_channels, value_type),
        pieces.allocate(2, plan.steps, plan.tile_channels, value_type),
        pieces.allocate(2, plan.tile_states, plan.tile_channels, state_type),
        pieces.allocate(1, plan.tile_states, plan.tile_channels, state_type).index(0),
        factors.allocate(plan),
    )


@gluon.jit
def _fetch(
    stages: _Stages,
    turn: Tensor,
    values: gl.tuple,
    state: _State,
    weights: Tensor,
    piece: Row,
    program: _Program,
    mask: Tensor,
    plan: gl.constexpr,
) -> None:
    stage, patch = turn % 2, _patch(turn, program, plan)
    at = Columns(patch.head, plan.heads, patch.channel)
    pieces.fetch(stages.mine.index(stage), values[0], piece, at, plan.channels, mask, plan)
    pieces.fetch(stages.theirs.index(stage), values[1], piece, at, plan.channels, mask, plan)
    pieces.fetch_patch(stages.near_state.index(stage), state.pointer, state.exists, patch, plan)
    factors.fetch(stages.weights.index(stage), weights, piece, patch.head, plan)


@gluon.jit
def _fetch_far_state(
    buffer: Shared, turn: Tensor, grad_h: _State, program: _Program, plan: gl.constexpr
) -> None:
    """The last of a turn's inputs."""
    if (turn < plan.run_heads * plan.channel_blocks) & (not program.for_b):
        pieces.fetch_patch(buffer, grad_h.pointer, grad_h.exists, _patch(turn, program, plan), plan)
    async_copy.commit_group()


@gluon.jit
def _spanning(h: Shared, grad_h: Shared, staged: Shared, plan: gl.constexpr) -> Tensor:
    """The pairs that begin before the piece and end after it, for each of its steps."""
    layout: gl.constexpr = pieces.coalesced(plan.tile_channels, h.dtype, plan.warps)
    total = gl.sum(gl.ravel(h.load(layout).to(gl.float32) * grad_h.load(layout).to(gl.float32)), 0)
    steps: gl.constexpr = gl.BlockedLayout([1], [32], [plan.warps], [0])
    total *= factors.whole_decay(steps, staged, plan)
    return total + gl.full([plan.steps], 0.0, gl.float32, steps)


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
