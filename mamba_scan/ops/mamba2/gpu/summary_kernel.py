"""The first pass over a row that is split, which lets the sweep take all its spans at once."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import pieces, products, weights as factors
from mamba_scan.ops.mamba2.gpu.pieces import CARRIED
from mamba_scan.ops.mamba2.gpu.states import decayed, load_state, restarted, store_state
from mamba_scan.ops.mamba2.gpu.sweeps import (
    Stream,
    Streams,
    fetch,
    fill_stages,
    locate,
    start_advance,
    stream_of,
)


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
    program = locate(length, span_length, 1, plan)
    extent, patch = program.extent, program.patch
    sources, stages = stream_of(source, plan.tile_channels, plan), factors.allocate(plan)
    writers = stream_of(writer, plan.tile_states, plan)
    streams = Streams((sources,), (writers,), Stream(weights, stages))
    ahead = fill_stages(streams, plan.stages - 1, program, mask, cuts, plan)
    h = load_state(None, 0, True, patch, plan)
    single: gl.constexpr = gl.SliceLayout(1, h.type.layout)
    kept = gl.full([1], 1.0, gl.float32, single)

    piece, stage = pieces.first_piece(extent, cuts, plan), 0
    while piece.begin < piece.end:
        if cuts is not None:
            entering = pieces.state_beside(piece, plan.descending, cuts)
            h = restarted(h, entering, pool, patch, plan)
            kept = gl.where(entering == CARRIED, kept, 0.0)
        async_copy.wait_group(plan.stages - 2)
        products.publish(plan)
        inputs, staged = sources.buffers.index(stage).permute((1, 0)), stages.index(stage)
        advanced = start_advance(h, inputs, writers.buffers.index(stage), staged, plan)
        kept = decayed(kept, factors.whole_decay(single, staged, plan))
        fetch(streams, (stage + plan.stages - 1) % plan.stages, ahead, patch, mask, plan)
        ahead = pieces.next_piece(ahead, extent, cuts, plan)
        h = products.finish(advanced, 0, plan)
        piece, stage = pieces.next_piece(piece, extent, cuts, plan), (stage + 1) % plan.stages

    async_copy.wait_group(0)
    index = extent.index * (program.spans - 1) + program.span
    store_state(summaries, index, h, patch, plan)
    first = (patch.state == 0) & (patch.channel == 0)
    gl.store(decays + index * plan.heads + patch.head + gl.arange(0, 1, single), kept, first)
