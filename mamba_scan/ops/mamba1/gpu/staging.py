"""Shared memory, from which each step's inputs are broadcast to the threads that need them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.ops.mamba1.gpu.layouts import parked, patch


@gluon.jit
def allocate(slots: gl.constexpr, rows: gl.constexpr, width: gl.constexpr) -> Shared:
    """Room for `slots` float32 tiles of [rows, width]."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [slots, rows * width], plain)


@gluon.jit
def allocate_states(slots: gl.constexpr, plan: gl.constexpr) -> Shared:
    """Room for states, which only the threads that own them will read."""
    shape: gl.constexpr = [slots, plan.tiles.states, plan.tiles.channels]
    return gl.allocate_shared_memory(gl.float32, shape, parked(plan))


@gluon.jit
def put(buffer: Shared, slot: Tensor, tile: Tensor) -> None:
    buffer.index(slot).store(tile.reshape(tile.shape[0] * tile.shape[1]))


@gluon.jit
def get(buffer: Shared, slot: Tensor, like: Tensor) -> Tensor:
    """The whole tile, with the shape and layout of `like`."""
    flat = buffer.index(slot).load(like.reshape(like.shape[0] * like.shape[1]).type.layout)
    return gl.convert_layout(flat.reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def per_channel(buffer: Shared, slot: Tensor, t: gl.constexpr, plan: gl.constexpr) -> Tensor:
    """Step `t` of a [steps, channels] tile, ready to combine with the state."""
    row = buffer.index(slot).slice(t * plan.tiles.channels, plan.tiles.channels)
    return row.load(gl.SliceLayout(0, patch(plan)))[None, :]


@gluon.jit
def per_state(buffer: Shared, slot: Tensor, t: gl.constexpr, plan: gl.constexpr) -> Tensor:
    """Step `t` of a [steps, states] tile, ready to combine with the state."""
    row = buffer.index(slot).slice(t * plan.tiles.states, plan.tiles.states)
    return row.load(gl.SliceLayout(1, patch(plan)))[:, None]
