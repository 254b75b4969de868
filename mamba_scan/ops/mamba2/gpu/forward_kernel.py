"""The sweep along time, which gives `y` and, as its own adjoint, the gradient of `x`.

A program owns a block of channels by states of one head, in one span of one batch row, and keeps
that state in registers. Each step's `source` is written to the state through one projection, and
its result is read through the other. For `y` those are `x`, `b` and `c`. For the adjoint they are
the gradient of `y`, `c` and `b`, and time runs the other way.

Channels lie along the rows of every product, so the state is a left operand and never has to pass
through shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import pieces, products, weights as factors
from mamba_scan.ops.mamba2.gpu.pieces import CARRIED, DEFERRED, Columns, Patch, Row
from mamba_scan.ops.mamba2.gpu.weights import DT, ENTER, LEAVE
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.gpu.functions import sigmoid

CHECKPOINT = gl.constexpr(CHUNK)


class _Program(NamedTuple):
    extent: Row
    patch: Patch
    span: Tensor
    """Counted in the order of the sweep."""
    spans: Tensor


class _Stream(NamedTuple):
    array: Tensor
    buffers: Shared
    """One for each stage: the piece at hand, and those on their way."""


class _Streams(NamedTuple):
    by_channel: tuple[_Stream, ...]
    by_state: tuple[_Stream, ...]
    """The writer first."""
    weights: _Stream


@gluon.jit
def mamba_scan_mamba2_forward(
    source: Tensor,
    writer: Tensor,
    reader: Tensor,
    weights: Tensor,
    d: Tensor,
    z: Tensor,
    mask: Tensor,
    cuts: Tensor,
    initial_state: Tensor,
    pool: Tensor,
    summaries: Tensor,
    decays: Tensor,
    length: Tensor,
    span_length: Tensor,
    result: Tensor,
    final_state: Tensor,
    checkpoints: Tensor,
    deferred: Tensor,
    plan: gl.constexpr,
) -> None:
    program = _locate(length, span_length, 0, plan)
    extent, patch = program.extent, program.patch
    sources, stages = _stream(source, plan.tile_channels, plan), factors.allocate(plan)
    writers = _stream(writer, plan.tile_states, plan)
    readers = _stream(reader, plan.tile_states, plan)
    by_channel = (sources,) if z is None else (sources, _stream(z, plan.tile_channels, plan))
    streams = _Streams(by_channel, (writers, readers), _Stream(weights, stages))
    ahead = _fill_stages(streams, plan.stages, program, mask, cuts, plan)
    by_step: gl.constexpr = products.result_layout(plan.steps, plan)
    skip = None if d is None else _load_skip(d, program, by_step, plan)
    h = _entering(initial_state, summaries, decays, program, plan)
    async_copy.wait_group(plan.stages - 1)
    products.publish(plan)

    piece, stage = pieces.first_piece(extent, cuts, plan), 0
    while piece.begin < piece.end:
        if cuts is not None:
            leaving = pieces.state_beside(piece, not plan.descending, cuts)
            h = _restarted(h, pieces.state_beside(piece, plan.descending, cuts), pool, patch, plan)
        # Nothing is running. But unless told so here, ptxas runs the products below one by one.
        h = products.finish(h, 0, plan)
        inputs, written = sources.buffers.index(stage).permute((1, 0)), writers.buffers.index(stage)
        readout, staged = readers.buffers.index(stage).permute((1, 0)), stages.index(stage)
        scores = products.start(written, readout, None, plan)
        carried = products.start(h, readout, None, plan)
        mixing = _mixing(products.finish(scores, 1, plan), staged, plan)
        advanced = _start_advance(h, inputs, written, staged, plan)
        y = products.finish(carried, 1, plan)
        y *= factors.along(1, y, LEAVE if plan.adjoint else ENTER, staged, plan)
        values = inputs.load(by_step)
        if d is not None:
            y += skip * values.to(gl.float32)
        if z is not None:
            gate = by_channel[1].buffers.index(stage).permute((1, 0)).load(by_step)
        h = products.finish(advanced, 0, plan)
        async_copy.wait_group(plan.stages - 2)  # for the next piece, so that one fence serves both
        products.publish(plan)
        mixed = products.start(values, mixing, y, plan)
        _fetch(streams, stage, ahead, patch, mask, plan)
        ahead = pieces.next_piece(ahead, extent, cuts, plan)
        y = products.finish(mixed, 0, plan)
        mixing._keep_alive()
        if z is not None:
            y *= gate.to(gl.float32) * sigmoid(gate.to(gl.float32))
        block = patch.state // plan.tile_states
        at = Columns(block * plan.heads + patch.head, plan.state_blocks * plan.heads, patch.channel)
        pieces.store(result, y, True, piece, at, plan.channels, mask, plan)

        if checkpoints is not None:
            edge = piece.begin if plan.descending else piece.end
            if (edge % CHECKPOINT == 0) & (edge > 0) & (edge < length):
                index = extent.index * ((length - 1) // CHECKPOINT) + edge // CHECKPOINT - 1
                _store_state(checkpoints, index, h, patch, plan)
        if pool is not None:
            _store_entry(h, leaving, pool, deferred, program, plan)
        piece, stage = pieces.next_piece(piece, extent, cuts, plan), (stage + 1) % plan.stages

    async_copy.wait_group(0)
    if final_state is not None:
        if program.span == program.spans - 1:
            if cuts is not None:  # the adjoint may end at a restart
                last = pieces.state_beside(extent, not plan.descending, cuts)
                h = _restarted(h, last, None, patch, plan)
            _store_state(final_state, extent.index, h, patch, plan)


@gluon.jit
def mamba_scan_mamba2_summary(
    source: Tensor,
    writer: Tensor,
    weights: Tensor,
    mask: Tensor,
    cuts: Tensor,
    pool: Tensor,
    length: Tensor,
    span_length: Tensor,
    summaries: Tensor,
    decays: Tensor,
    plan: gl.constexpr,
) -> None:
    """For each span of a split row but the last: the state that it leaves if zero enters it, and
    how much of an entering state it keeps."""
    program = _locate(length, span_length, 1, plan)
    extent, patch = program.extent, program.patch
    sources, stages = _stream(source, plan.tile_channels, plan), factors.allocate(plan)
    writers = _stream(writer, plan.tile_states, plan)
    streams = _Streams((sources,), (writers,), _Stream(weights, stages))
    ahead = _fill_stages(streams, plan.stages - 1, program, mask, cuts, plan)
    h = _load_state(None, 0, True, patch, plan)
    single: gl.constexpr = gl.SliceLayout(1, h.type.layout)
    kept = gl.full([1], 1.0, gl.float32, single)

    piece, stage = pieces.first_piece(extent, cuts, plan), 0
    while piece.begin < piece.end:
        if cuts is not None:
            entering = pieces.state_beside(piece, plan.descending, cuts)
            h = _restarted(h, entering, pool, patch, plan)
            kept = gl.where(entering == CARRIED, kept, 0.0)
        async_copy.wait_group(plan.stages - 2)
        products.publish(plan)
        inputs, staged = sources.buffers.index(stage).permute((1, 0)), stages.index(stage)
        advanced = _start_advance(h, inputs, writers.buffers.index(stage), staged, plan)
        kept = _decayed(kept, factors.whole_decay(single, staged, plan))
        _fetch(streams, (stage + plan.stages - 1) % plan.stages, ahead, patch, mask, plan)
        ahead = pieces.next_piece(ahead, extent, cuts, plan)
        h = products.finish(advanced, 0, plan)
        piece, stage = pieces.next_piece(piece, extent, cuts, plan), (stage + 1) % plan.stages

    async_copy.wait_group(0)
    index = extent.index * (program.spans - 1) + program.span
    _store_state(summaries, index, h, patch, plan)
    first = (patch.state == 0) & (patch.channel == 0)
    gl.store(decays + index * plan.heads + patch.head + gl.arange(0, 1, single), kept, first)


@gluon.jit
def _locate(
    length: Tensor, span_length: Tensor, left_out: gl.constexpr, plan: gl.constexpr
) -> _Program:
    """Heads that share `b` and `c` are neighbours in the grid, and so find them in the cache."""
    index, spans = gl.program_id(0), gl.cdiv(length, span_length)
    channel = index % plan.channel_blocks * plan.tile_channels
    index //= plan.channel_blocks
    state = index % plan.state_blocks * plan.tile_states
    index //= plan.state_blocks
    patch = Patch(index % plan.heads, state, channel)
    index //= plan.heads
    row, span = index // (spans - left_out), index % (spans - left_out)
    begin = (spans - 1 - span if plan.descending else span) * span_length
    extent = Row(row.to(gl.int64), length, begin, gl.minimum(begin + span_length, length))
    return _Program(extent, patch, span, spans)


@gluon.jit
def _stream(array: Tensor, columns: gl.constexpr, plan: gl.constexpr) -> _Stream:
    return _Stream(array, pieces.allocate(plan.stages, plan.steps, columns, array.dtype.element_ty))


@gluon.jit
def _fill_stages(
    streams: _Streams,
    count: gl.constexpr,
    program: _Program,
    mask: Tensor,
    cuts: Tensor,
    plan: gl.constexpr,
) -> Row:
    """Starts to fetch the first pieces, and returns the next one."""
    piece = pieces.first_piece(program.extent, cuts, plan)
    for stage in range(count):
        _fetch(streams, stage, piece, program.patch, mask, plan)
        piece = pieces.next_piece(piece, program.extent, cuts, plan)
    return piece


@gluon.jit
def _fetch(
    streams: _Streams, stage: Tensor, piece: Row, patch: Patch, mask: Tensor, plan: gl.constexpr
) -> None:
    for i in gl.static_range(len(streams.by_channel)):
        array, buffers = streams.by_channel[i]
        at = Columns(patch.head, plan.heads, patch.channel)
        pieces.fetch(buffers.index(stage), array, piece, at, plan.channels, mask, plan)
    for i in gl.static_range(len(streams.by_state)):
        array, buffers = streams.by_state[i]
        groups = plan.c_groups if (i == 0) == plan.adjoint else plan.b_groups
        at = Columns(patch.head // (plan.heads // groups), groups, patch.state)
        pieces.fetch(buffers.index(stage), array, piece, at, plan.states, mask, plan)
    factors.fetch(
        streams.weights.buffers.index(stage), streams.weights.array, piece, patch.head, plan
    )
    async_copy.commit_group()


@gluon.jit
def _start_advance(
    h: Tensor, inputs: Shared, writer: Shared, staged: Shared, plan: gl.constexpr
) -> Tensor:
    """The state after the piece."""
    values = inputs.load(products.result_layout(plan.steps, plan)).to(gl.float32)
    values *= factors.along(1, values, ENTER if plan.adjoint else LEAVE, staged, plan)
    decay = factors.whole_decay(gl.SliceLayout(1, h.type.layout), staged, plan)
    return products.start(values, writer, h * decay[:, None], plan)


@gluon.jit
def _mixing(scores: Tensor, staged: Shared, plan: gl.constexpr) -> Shared:
    """How much of each row's source reaches each column's result, within the piece."""
    layout: gl.constexpr = scores.type.layout
    row = gl.arange(0, plan.steps, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, plan.steps, gl.SliceLayout(0, layout))[None, :]
    # A lane's own share of the column moves to the left, which leaves constants on the right.
    row, column = row - (column & 6), column & ~6
    log2 = factors.log2_between(scores, 1.0 if plan.adjoint else -1.0, staged, plan)
    log2 = gl.where(row >= column if plan.descending else row <= column, log2, float("-inf"))
    scores *= factors.along(1 if plan.adjoint else 0, scores, DT, staged, plan) * gl.exp2(log2)
    dtype: gl.constexpr = products.operand_type(plan)
    shared: gl.constexpr = pieces.swizzled(plan.steps, plan.steps, dtype)
    return gl.allocate_shared_memory(
        dtype, scores.shape, shared, products.saturated(scores.to(dtype))
    )


@gluon.jit
def _load_skip(d: Tensor, program: _Program, layout: gl.constexpr, plan: gl.constexpr) -> Tensor:
    """Blocks of states add up their results, so only the first one takes `d` into its own."""
    patch = program.patch
    channel = patch.channel + gl.arange(0, plan.tile_channels, gl.SliceLayout(1, layout))[:, None]
    head = patch.head if plan.shared_d else program.extent.index * plan.heads + patch.head
    return gl.load(
        d + head * plan.channels + channel, (channel < plan.channels) & (patch.state == 0), 0.0
    )


@gluon.jit
def _as_held(state: Tensor, patch: Patch, plan: gl.constexpr) -> tuple[Tensor, Tensor]:
    """Pointers to a patch as [channels, states], in the layout that products give it."""
    layout: gl.constexpr = products.result_layout(plan.tile_states, plan)
    channel = patch.channel + gl.arange(0, plan.tile_channels, gl.SliceLayout(1, layout))[:, None]
    states = patch.state + gl.arange(0, plan.tile_states, gl.SliceLayout(0, layout))[None, :]
    exist = (channel < plan.channels) | (plan.channels % plan.tile_channels == 0)
    exist &= (states < plan.states) | (plan.states % plan.tile_states == 0)
    first = state + patch.head * plan.channels + channel
    return first + states.to(gl.int64) * (plan.heads * plan.channels), exist


@gluon.jit
def _load_state(
    array: Tensor, index: Tensor, wanted: Tensor, patch: Patch, plan: gl.constexpr
) -> Tensor:
    """Zero if the array is absent, or not `wanted`."""
    if array is None:
        layout: gl.constexpr = products.result_layout(plan.tile_states, plan)
        return gl.full([plan.tile_channels, plan.tile_states], 0.0, gl.float32, layout)
    else:
        pointers, exist = _as_held(pieces.state_at(array, index, plan), patch, plan)
        return gl.load(pointers, exist & wanted, 0.0)


@gluon.jit
def _store_state(array: Tensor, index: Tensor, h: Tensor, patch: Patch, plan: gl.constexpr) -> None:
    state = pieces.state_at(array, index, plan)
    dtype: gl.constexpr = array.dtype.element_ty
    if dtype == gl.float32:
        pointers, exist = _as_held(state, patch, plan)
        gl.store(pointers, h, exist)
    else:  # as it is held, eight lanes would fill only half a sector
        layout: gl.constexpr = pieces.coalesced(plan.tile_channels, dtype, plan.warps)
        pointers, exist = pieces.patch_pointers(state, patch, layout, plan)
        gl.store(pointers, pieces.to_rows(h, True, dtype, plan), exist)


@gluon.jit
def _decayed(value: Tensor, decay: Tensor) -> Tensor:
    """A zero wins: the other factor may be another document's NaN, or a growth that overflowed."""
    return gl.where((value == 0.0) | (decay == 0.0), 0.0, value * decay)


@gluon.jit
def _entering(
    initial_state: Tensor, summaries: Tensor, decays: Tensor, program: _Program, plan: gl.constexpr
) -> Tensor:
    h = _load_state(initial_state, program.extent.index, True, program.patch, plan)
    if summaries is not None:
        for span in range(program.span):
            index = program.extent.index * (program.spans - 1) + span
            h = _decayed(h, gl.load(decays + index * plan.heads + program.patch.head))
            h += _load_state(summaries, index, True, program.patch, plan)
    return h


@gluon.jit
def _restarted(h: Tensor, code: Tensor, pool: Tensor, patch: Patch, plan: gl.constexpr) -> Tensor:
    if code != CARRIED:
        h = _load_state(pool, code, code >= 0, patch, plan)
    return h


@gluon.jit
def _store_entry(
    h: Tensor, code: Tensor, pool: Tensor, deferred: Tensor, program: _Program, plan: gl.constexpr
) -> None:
    array, index = pool, code.to(gl.int64)
    if deferred is not None:
        if code == DEFERRED:
            span = program.spans - 1 - program.span if plan.descending else program.span
            array, index = deferred, program.extent.index * program.spans + span
    if index >= 0:
        _store_state(array, index, h, program.patch, plan)
