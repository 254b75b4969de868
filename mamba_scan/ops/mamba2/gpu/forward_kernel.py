"""The sweep along time, which gives `y` and, as its own adjoint, the gradient of `x`.

A program owns a block of channels by states of one head, in one span of one batch row, and keeps
that state in registers. Each step's `source` is written to the state through one projection, and
its result is read through the other. For `y` those are `x`, `b` and `c`. For the adjoint they are
the gradient of `y`, `c` and `b`, and time runs the other way.

Channels lie along the rows of every product, so the state is a left operand and never has to pass
through shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import pieces, products, weights as factors
from mamba_scan.ops.mamba2.gpu.pieces import Columns
from mamba_scan.ops.mamba2.gpu.states import entering_state, restarted, store_entry, store_state
from mamba_scan.ops.mamba2.gpu.sweeps import (
    Program,
    Stream,
    Streams,
    fetch,
    fill_stages,
    locate,
    start_advance,
    stream_of,
)
from mamba_scan.ops.mamba2.gpu.weights import DT, ENTER, LEAVE
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.gpu.functions import sigmoid

CHECKPOINT = gl.constexpr(CHUNK)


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
    program = locate(length, span_length, 0, plan)
    extent, patch = program.extent, program.patch
    sources, stages = stream_of(source, plan.tile_channels, plan), factors.allocate(plan)
    writers = stream_of(writer, plan.tile_states, plan)
    readers = stream_of(reader, plan.tile_states, plan)
    by_channel = (sources,) if z is None else (sources, stream_of(z, plan.tile_channels, plan))
    streams = Streams(by_channel, (writers, readers), Stream(weights, stages))
    ahead = fill_stages(streams, plan.stages, program, mask, cuts, plan)
    by_step: gl.constexpr = products.result_layout(plan.steps, plan)
    skip = None if d is None else _load_skip(d, program, by_step, plan)
    h = entering_state(initial_state, summaries, decays, program, plan)
    async_copy.wait_group(plan.stages - 1)
    products.publish(plan)

    piece, stage = pieces.first_piece(extent, cuts, plan), 0
    while piece.begin < piece.end:
        if cuts is not None:
            leaving = pieces.state_beside(piece, not plan.descending, cuts)
            h = restarted(h, pieces.state_beside(piece, plan.descending, cuts), pool, patch, plan)
        # Nothing is running. But unless told so here, ptxas runs the products below one by one.
        h = products.finish(h, 0, plan)
        inputs, written = sources.buffers.index(stage).permute((1, 0)), writers.buffers.index(stage)
        readout, staged = readers.buffers.index(stage).permute((1, 0)), stages.index(stage)
        scores = products.start(written, readout, None, plan)
        carried = products.start(h, readout, None, plan)
        mixing = _mixing(products.finish(scores, 1, plan), staged, plan)
        advanced = start_advance(h, inputs, written, staged, plan)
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
        fetch(streams, stage, ahead, patch, mask, plan)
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
                store_state(checkpoints, index, h, patch, plan)
        if pool is not None:
            store_entry(h, leaving, pool, deferred, program, plan)
        piece, stage = pieces.next_piece(piece, extent, cuts, plan), (stage + 1) % plan.stages

    async_copy.wait_group(0)
    if final_state is not None:
        if program.span == program.spans - 1:
            if cuts is not None:  # the adjoint may end at a restart
                last = pieces.state_beside(extent, not plan.descending, cuts)
                h = restarted(h, last, None, patch, plan)
            store_state(final_state, extent.index, h, patch, plan)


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
def _load_skip(d: Tensor, program: Program, layout: gl.constexpr, plan: gl.constexpr) -> Tensor:
    """Blocks of states add up their results, so only the first one takes `d` into its own."""
    patch = program.patch
    channel = patch.channel + gl.arange(0, plan.tile_channels, gl.SliceLayout(1, layout))[:, None]
    head = patch.head if plan.shared_d else program.extent.index * plan.heads + patch.head
    return gl.load(
        d + head * plan.channels + channel, (channel < plan.channels) & (patch.state == 0), 0.0
    )
