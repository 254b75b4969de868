"""Cuts time into pieces, and moves a piece's rows between global and shared memory.

A piece is the part of a chunk that belongs to one document. Kernels take one piece at a time, with
zeros in the chunk's other rows, so no product ever holds values of two documents. Without
documents, the pieces are the chunks.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import cuts as _cuts

CARRIED, DEFERRED = gl.constexpr(_cuts.CARRIED), gl.constexpr(_cuts.DEFERRED)
# Newer versions of Triton have renamed it.
start_copy = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


class Row(NamedTuple):
    """The steps of one batch row from `begin` up to `end`, or a piece of them."""

    index: Tensor
    length: Tensor
    begin: Tensor
    end: Tensor


@gluon.jit
def piece_at(time: Tensor, span: Row, cuts: Tensor, plan: gl.constexpr) -> Row:
    """The piece that holds this step. It is empty if `span` does not."""
    inside = (span.begin <= time) & (time < span.end)
    if cuts is None:
        begin = gl.where(inside, time & -plan.steps, 0)
        end = gl.where(inside, gl.minimum(begin + plan.steps, span.end), 0)
    else:
        record = cuts + (span.index * span.length + time) * 4
        begin, end = gl.load(record, inside, 0), gl.load(record + 1, inside, 0)
    return Row(span.index, span.length, begin, end)


@gluon.jit
def first_piece(span: Row, cuts: Tensor, plan: gl.constexpr) -> Row:
    return piece_at(span.end - 1 if plan.descending else span.begin, span, cuts, plan)


@gluon.jit
def next_piece(piece: Row, span: Row, cuts: Tensor, plan: gl.constexpr) -> Row:
    time = piece.begin - 1 if plan.descending else piece.end
    return piece_at(gl.where(piece.begin < piece.end, time, -1), span, cuts, plan)


@gluon.jit
def state_beside(piece: Row, after: Tensor, cuts: Tensor) -> Tensor:
    """The code of the state `after` the piece in time, or else before it."""
    time = gl.where(after, piece.end - 1, piece.begin)
    return gl.load(cuts + (piece.index * piece.length + time) * 4 + gl.where(after, 3, 2))


@gluon.jit
def times(piece: Row, layout: gl.constexpr, plan: gl.constexpr) -> Tensor:
    """The steps of the piece's chunk."""
    return (piece.begin & -plan.steps) + gl.arange(0, plan.steps, layout)


@gluon.jit
def within(piece: Row, time: Tensor) -> Tensor:
    return (time - piece.begin).to(gl.uint32) < (piece.end - piece.begin).to(gl.uint32)


@gluon.jit
def _live(piece: Row, mask: Tensor, layout: gl.constexpr, plan: gl.constexpr) -> Tensor:
    time = times(piece, gl.SliceLayout(1, layout), plan)
    live = within(piece, time)
    if mask is not None:
        live = gl.load(mask + piece.index * piece.length + time, live, 0) != 0
    return live[:, None]


@gluon.constexpr_function
def coalesced(columns: int, dtype: gl.dtype, warps: int) -> gl.BlockedLayout:
    """Sixteen bytes of a row to a thread."""
    run = 128 // dtype.primitive_bitwidth
    lanes = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def swizzled(rows: int, columns: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits)


@gluon.jit
def allocate(
    count: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr, dtype: gl.constexpr
) -> Shared:
    return gl.allocate_shared_memory(dtype, [count, rows, columns], swizzled(rows, columns, dtype))


@gluon.jit
def _block(
    corner: Tensor,
    stride: Tensor,
    rows: gl.constexpr,
    columns: gl.constexpr,
    first: Tensor,
    size: gl.constexpr,
    layout: gl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Pointers to rows of `size` elements, from column `first` on, and which columns exist."""
    row = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    column = first + gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]
    # Apart, the first term is one address for a thread, and the second are constants.
    sweep: gl.constexpr = layout.threads_per_warp[0] * layout.warps_per_cta[0]
    pointers = corner + column + (row & sweep - 1).to(gl.int64) * stride
    return pointers + (row & -sweep).to(gl.int64) * stride, (column < size) | (size % columns == 0)


@gluon.jit
def _copy(buffer: Shared, pointers: Tensor, wanted: Tensor, size: gl.constexpr) -> None:
    """Zero where not `wanted`. Only rows that start on 16 bytes can be copied in the background."""
    if size * buffer.dtype.primitive_bitwidth % 128 == 0:
        start_copy(buffer, pointers, wanted)
    else:
        buffer.store(gl.load(pointers, wanted, 0.0))


class Columns(NamedTuple):
    """In an array of [B, L, count, size], the columns from `first` on of one head or group."""

    which: Tensor
    count: Tensor
    first: Tensor


@gluon.jit
def _piece_block(
    array: Tensor,
    piece: Row,
    at: Columns,
    size: gl.constexpr,
    columns: gl.constexpr,
    plan: gl.constexpr,
) -> tuple[Tensor, Tensor]:
    step = piece.index * piece.length + (piece.begin & -plan.steps)
    corner = array + (step * at.count + at.which) * size
    layout: gl.constexpr = coalesced(columns, array.dtype.element_ty, plan.warps)
    return _block(corner, at.count * size, plan.steps, columns, at.first, size, layout)


@gluon.jit
def fetch(
    buffer: Shared,
    array: Tensor,
    piece: Row,
    at: Columns,
    size: gl.constexpr,
    mask: Tensor,
    plan: gl.constexpr,
) -> None:
    """Starts to copy the piece's unmasked rows."""
    pointers, exist = _piece_block(array, piece, at, size, buffer.shape[1], plan)
    layout: gl.constexpr = pointers.type.layout
    _copy(buffer, pointers, exist & _live(piece, mask, layout, plan), size)


@gluon.jit
def to_rows(
    value: Tensor, transposed: gl.constexpr, dtype: gl.constexpr, plan: gl.constexpr
) -> Tensor:
    """A product's result, laid out for storing. `convert_layout` would take many more barriers."""
    rows: gl.constexpr = value.shape[1 if transposed else 0]
    columns: gl.constexpr = value.shape[0 if transposed else 1]
    buffer = gl.allocate_shared_memory(dtype, [rows, columns], swizzled(rows, columns, dtype))
    (buffer.permute((1, 0)) if transposed else buffer).store(value.to(dtype))
    return buffer.load(coalesced(columns, dtype, plan.warps))


@gluon.jit
def store(
    array: Tensor,
    value: Tensor,
    transposed: gl.constexpr,
    piece: Row,
    at: Columns,
    size: gl.constexpr,
    mask: Tensor,
    plan: gl.constexpr,
) -> None:
    """Writes the piece's rows, with zero at masked steps."""
    pointers, exist = _piece_block(
        array, piece, at, size, value.shape[0 if transposed else 1], plan
    )
    layout: gl.constexpr = pointers.type.layout
    value = to_rows(value, transposed, array.dtype.element_ty, plan)
    if mask is not None:
        value = gl.where(_live(piece, mask, layout, plan), value, gl.zeros_like(value))
    time = times(piece, gl.SliceLayout(1, layout), plan)[:, None]
    gl.store(pointers, value, exist & within(piece, time))


class Patch(NamedTuple):
    """The corner of a block of states by channels, in one head's state."""

    head: Tensor
    state: Tensor
    channel: Tensor


@gluon.jit
def state_at(array: Tensor, index: Tensor, plan: gl.constexpr) -> Tensor:
    """One of the [S, H, P] states in `array`."""
    return array + index.to(gl.int64) * plan.states * plan.heads * plan.channels


@gluon.jit
def patch_pointers(
    state: Tensor, patch: Patch, layout: gl.constexpr, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    """As [states, channels], and which of them exist."""
    stride: gl.constexpr = plan.heads * plan.channels
    corner = state + patch.state.to(gl.int64) * stride + patch.head * plan.channels
    pointers, exist = _block(
        corner, stride, plan.tile_states, plan.tile_channels, patch.channel, plan.channels, layout
    )
    row = patch.state + gl.arange(0, plan.tile_states, gl.SliceLayout(1, layout))[:, None]
    return pointers, exist & ((row < plan.states) | (plan.states % plan.tile_states == 0))


@gluon.jit
def fetch_patch(
    buffer: Shared, state: Tensor, wanted: Tensor, patch: Patch, plan: gl.constexpr
) -> None:
    layout: gl.constexpr = coalesced(plan.tile_channels, buffer.dtype, plan.warps)
    pointers, exist = patch_pointers(state, patch, layout, plan)
    _copy(buffer, pointers, exist & wanted, plan.channels)
