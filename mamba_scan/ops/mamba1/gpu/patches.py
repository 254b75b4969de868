"""What a program holds throughout, in global memory: its patch of a state, and its weights.

Whatever lies outside the arrays reads as zero and is not written.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1.gpu.layouts import by_channel, patch
from mamba_scan.ops.mamba1.gpu.plan import Plan
from mamba_scan.ops.mamba1.gpu.program import (
    CHUNK,
    Program,
    own_channels,
    own_states,
    span_index,
)
from mamba_scan.targets.gpu.functions import LOG2_E, finite


@gluon.jit
def _patch_at(
    array: Tensor, index: Tensor, program: Program, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    states, states_exist = own_states(program, gl.SliceLayout(1, patch(plan)), plan)
    channels, channels_exist = own_channels(program, patch(plan), plan)
    first = array + index * plan.states * plan.channels + channels
    rows = states[:, None].to(gl.int64) * plan.channels
    return first + rows, states_exist[:, None] & channels_exist


@gluon.jit
def load_patch(array: Tensor, index: Tensor, program: Program, plan: gl.constexpr) -> Tensor:
    """From `array[index]`, which is [S, D]. An absent array is zero."""
    if array is None:
        return gl.full([plan.tiles.states, plan.tiles.channels], 0.0, gl.float32, patch(plan))
    else:
        pointers, exist = _patch_at(array, index, program, plan)
        return gl.load(pointers, exist, 0.0)


@gluon.jit
def store_patch(
    array: Tensor, index: Tensor, value: Tensor, program: Program, plan: gl.constexpr
) -> None:
    pointers, exist = _patch_at(array, index, program, plan)
    gl.store(pointers, value, exist)


@gluon.jit
def checkpoint_index(program: Program, start: Tensor, plan: gl.constexpr) -> Tensor:
    """Where the state that enters the chunk at `start` is kept. The first chunk has none."""
    count = (program.length - 1) // CHUNK
    return program.row * count + (count - start // CHUNK if plan.reverse else start // CHUNK - 1)


@gluon.constexpr_function
def _has_own_rows(name: str, plan: Plan) -> bool:
    return name not in plan.shared_weights


@gluon.jit
def load_rate(a: Tensor, program: Program, plan: gl.constexpr) -> Tensor:
    """`a`, scaled for base-two exponentials. Finite, so that a masked step decays nothing."""
    row = program.row if _has_own_rows("a", plan) else 0
    return finite(load_patch(a, row, program, plan) * LOG2_E)


@gluon.jit
def load_weight(array: Tensor, name: gl.constexpr, program: Program, plan: gl.constexpr) -> Tensor:
    """`d` or `delta_bias`, as a row to combine with windows."""
    channels, exist = own_channels(program, by_channel(plan), plan)
    row = program.row if _has_own_rows(name, plan) else 0
    return gl.load(array + row * plan.channels + channels, exist, 0.0)


@gluon.jit
def load_skip(d: Tensor, program: Program, plan: gl.constexpr) -> Tensor:
    """Blocks of states add up their results, so only the first one takes `d` into its own."""
    return gl.where(program.state_block == 0, load_weight(d, "d", program, plan), 0.0)


@gluon.jit
def store_weight_gradient(
    array: Tensor, by_step: Tensor, program: Program, plan: gl.constexpr
) -> None:
    """Into [B, spans, state blocks, D]."""
    channels, exist = own_channels(program, by_channel(plan), plan)
    index = span_index(program) * plan.state_blocks + program.state_block
    gl.store(array + index * plan.channels + channels, gl.sum(by_step, 0)[None, :], exist)
