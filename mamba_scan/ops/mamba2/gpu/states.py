"""Moves a sweep's state between its registers and global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba2.gpu import pieces, products
from mamba_scan.ops.mamba2.gpu.pieces import CARRIED, DEFERRED, Patch
from mamba_scan.ops.mamba2.gpu.sweeps import Program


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
def load_state(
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
def store_state(array: Tensor, index: Tensor, h: Tensor, patch: Patch, plan: gl.constexpr) -> None:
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
def decayed(value: Tensor, decay: Tensor) -> Tensor:
    """A zero wins: the other factor may be another document's NaN, or a growth that overflowed."""
    return gl.where((value == 0.0) | (decay == 0.0), 0.0, value * decay)


@gluon.jit
def entering_state(
    initial_state: Tensor, summaries: Tensor, decays: Tensor, program: Program, plan: gl.constexpr
) -> Tensor:
    h = load_state(initial_state, program.extent.index, True, program.patch, plan)
    if summaries is not None:
        for span in range(program.span):
            index = program.extent.index * (program.spans - 1) + span
            h = decayed(h, gl.load(decays + index * plan.heads + program.patch.head))
            h += load_state(summaries, index, True, program.patch, plan)
    return h


@gluon.jit
def restarted(h: Tensor, code: Tensor, pool: Tensor, patch: Patch, plan: gl.constexpr) -> Tensor:
    if code != CARRIED:
        h = load_state(pool, code, code >= 0, patch, plan)
    return h


@gluon.jit
def store_entry(
    h: Tensor, code: Tensor, pool: Tensor, deferred: Tensor, program: Program, plan: gl.constexpr
) -> None:
    array, index = pool, code.to(gl.int64)
    if deferred is not None:
        if code == DEFERRED:
            span = program.spans - 1 - program.span if plan.descending else program.span
            array, index = deferred, program.extent.index * program.spans + span
    if index >= 0:
        store_state(array, index, h, program.patch, plan)
