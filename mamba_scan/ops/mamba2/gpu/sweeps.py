"""What the two kernels that sweep along time share: a program's place, and its inputs.

Inputs are copied to shared memory in the background, one or more pieces ahead of their use.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import pieces, products, weights as factors
from mamba_scan.ops.mamba2.gpu.pieces import Columns, Patch, Row
from mamba_scan.ops.mamba2.gpu.weights import ENTER, LEAVE


class Program(NamedTuple):
    extent: Row
    patch: Patch
    span: Tensor
    """Counted in the order of the sweep."""
    spans: Tensor


class Stream(NamedTuple):
    array: Tensor
    buffers: Shared
    """One for each stage: the piece at hand, and those on their way."""


class Streams(NamedTuple):
    by_channel: tuple[Stream, ...]
    by_state: tuple[Stream, ...]
    """The writer first."""
    weights: Stream


@gluon.jit
def locate(
    length: Tensor, span_length: Tensor, left_out: gl.constexpr, plan: gl.constexpr
) -> Program:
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
    return Program(extent, patch, span, spans)


@gluon.jit
def stream_of(array: Tensor, columns: gl.constexpr, plan: gl.constexpr) -> Stream:
    return Stream(array, pieces.allocate(plan.stages, plan.steps, columns, array.dtype.element_ty))


@gluon.jit
def fill_stages(
    streams: Streams,
    count: gl.constexpr,
    program: Program,
    mask: Tensor,
    cuts: Tensor,
    plan: gl.constexpr,
) -> Row:
    """Starts to fetch the first pieces, and returns the next one."""
    piece = pieces.first_piece(program.extent, cuts, plan)
    for stage in range(count):
        fetch(streams, stage, piece, program.patch, mask, plan)
        piece = pieces.next_piece(piece, program.extent, cuts, plan)
    return piece


@gluon.jit
def fetch(
    streams: Streams, stage: Tensor, piece: Row, patch: Patch, mask: Tensor, plan: gl.constexpr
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
def start_advance(
    h: Tensor, inputs: Shared, writer: Shared, staged: Shared, plan: gl.constexpr
) -> Tensor:
    """The state after the piece."""
    values = inputs.load(products.result_layout(plan.steps, plan)).to(gl.float32)
    values *= factors.along(1, values, ENTER if plan.adjoint else LEAVE, staged, plan)
    decay = factors.whole_decay(gl.SliceLayout(1, h.type.layout), staged, plan)
    return products.start(values, writer, h * decay[:, None], plan)
