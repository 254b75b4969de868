"""What one program owns, and how it reads and writes that in global memory.

A program owns a block of states by a block of channels, in one span of one batch row. Positions
count steps in the order of the scan. It moves a window of `tiles.steps` positions at a time;
whatever lies outside the arrays reads as zero and is not written. All offsets are 64-bit.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1 import operands
from mamba_scan.ops.mamba1.gpu.layouts import by_channel, by_state, patch
from mamba_scan.ops.mamba1.gpu.plan import Plan
from mamba_scan.targets.gpu.functions import LOG2_E, finite, sigmoid, softplus

CHUNK = gl.constexpr(operands.CHUNK)


class Program(NamedTuple):
    row: Tensor
    span: Tensor
    spans: Tensor
    state_block: Tensor
    channel_block: Tensor
    begin: Tensor
    end: Tensor
    length: Tensor
    lead: Tensor
    """Positions before the first step. A reverse scan starts within a chunk."""


@gluon.jit
def locate(extent: gl.tuple, plan: gl.constexpr) -> Program:
    """The grid has one axis, since the other two stop at 65,535."""
    length, span_length = extent
    spans = gl.cdiv(length, span_length)
    index = gl.program_id(0).to(gl.uint32)
    channel_block = (index % plan.channel_blocks).to(gl.int32)
    index //= plan.channel_blocks
    state_block = (index % plan.state_blocks).to(gl.int32)
    part = (index // plan.state_blocks).to(gl.int32)
    row, span = (part // spans).to(gl.int64), part % spans
    begin = span * span_length
    lead = -length & (CHUNK - 1) if plan.reverse else 0
    end = gl.minimum(begin + span_length, lead + length)
    return Program(row, span, spans, state_block, channel_block, begin, end, length, lead)


@gluon.jit
def span_index(program: Program) -> Tensor:
    """This program's place in an array of [B, spans, ...]."""
    return program.row * program.spans + program.span


@gluon.jit
def _channels(program: Program, layout: gl.constexpr, plan: gl.constexpr) -> tuple[Tensor, Tensor]:
    """The program's channels as a row, and which of them exist."""
    band = program.channel_block // plan.blocks_per_band
    within_band = program.channel_block % plan.blocks_per_band * plan.tiles.channels
    within_band += gl.arange(0, plan.tiles.channels, gl.SliceLayout(0, layout))[None, :]
    exist = (within_band < plan.band_width) | (plan.band_width % plan.tiles.channels == 0)
    return band * plan.band_width + within_band, exist


@gluon.jit
def _states(program: Program, layout: gl.constexpr, plan: gl.constexpr) -> tuple[Tensor, Tensor]:
    states = program.state_block * plan.tiles.states + gl.arange(0, plan.tiles.states, layout)
    return states, (states < plan.states) | (plan.states % plan.tiles.states == 0)


@gluon.jit
def _positions(start: Tensor, layout: gl.constexpr, plan: gl.constexpr) -> Tensor:
    return start + gl.arange(0, plan.tiles.steps, gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def _times_exist(
    program: Program, start: Tensor, layout: gl.constexpr, plan: gl.constexpr
) -> Tensor:
    """Compared without sign, so that positions before the first step do not exist either."""
    steps_done = _positions(start - program.lead, layout, plan)
    return steps_done.to(gl.uint32) < program.length.to(gl.uint32)


@gluon.jit
def _patch_at(
    array: Tensor, index: Tensor, program: Program, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    states, states_exist = _states(program, gl.SliceLayout(1, patch(plan)), plan)
    channels, channels_exist = _channels(program, patch(plan), plan)
    rows = array + (index * plan.states + states[:, None].to(gl.int64)) * plan.channels
    return rows + channels, states_exist[:, None] & channels_exist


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
    channels, exist = _channels(program, by_channel(plan), plan)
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
    channels, exist = _channels(program, by_channel(plan), plan)
    index = span_index(program) * plan.state_blocks + program.state_block
    gl.store(array + index * plan.channels + channels, gl.sum(by_step, 0)[None, :], exist)


@gluon.jit
def _window(
    array: Tensor,
    index: Tensor,
    width: gl.constexpr,
    columns: Tensor,
    exist: Tensor,
    program: Program,
    start: Tensor,
    plan: gl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Pointers into `array[index]`, which is [L, width], and which of them exist."""
    layout: gl.constexpr = columns.type.layout
    time = program.lead + program.length - 1 - start if plan.reverse else start
    first = index * program.length + time
    rows = _positions(0, layout, plan)
    if width * plan.tiles.steps >= 2**31:
        rows = rows.to(gl.int64)
    within = rows * (-width if plan.reverse else width) + columns
    return array + first * width + within, exist & _times_exist(program, start, layout, plan)


@gluon.jit
def _channel_window(
    array: Tensor, index: Tensor, program: Program, start: Tensor, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    channels, exist = _channels(program, by_channel(plan), plan)
    return _window(array, index, plan.channels, channels, exist, program, start, plan)


@gluon.jit
def _state_window(
    array: Tensor,
    index: Tensor,
    group: Tensor,
    groups: gl.constexpr,
    program: Program,
    start: Tensor,
    plan: gl.constexpr,
) -> tuple[Tensor, Tensor]:
    states, exist = _states(program, gl.SliceLayout(0, by_state(plan)), plan)
    columns = group * plan.states + states[None, :]
    return _window(
        array, index, groups * plan.states, columns, exist[None, :], program, start, plan
    )


@gluon.jit
def _load_channels(array: Tensor, program: Program, start: Tensor, plan: gl.constexpr) -> Tensor:
    """From [B, L, D]."""
    if array is None:
        return start
    else:
        pointers, exist = _channel_window(array, program.row, program, start, plan)
        return gl.load(pointers, exist, 0.0)


@gluon.jit
def _load_states(
    array: Tensor, groups: gl.constexpr, program: Program, start: Tensor, plan: gl.constexpr
) -> Tensor:
    """From [B, L, G, S]."""
    if array is None:
        return start
    else:
        group = program.channel_block // (plan.channel_blocks // groups)
        pointers, exist = _state_window(array, program.row, group, groups, program, start, plan)
        return gl.load(pointers, exist, 0.0)


@gluon.jit
def store_channels(
    array: Tensor, value: Tensor, program: Program, start: Tensor, plan: gl.constexpr
) -> None:
    """Into [B, state blocks, L, D]."""
    index = program.row * plan.state_blocks + program.state_block
    pointers, exist = _channel_window(array, index, program, start, plan)
    gl.store(pointers, value, exist)


@gluon.jit
def store_states(
    array: Tensor, value: Tensor, program: Program, start: Tensor, plan: gl.constexpr
) -> None:
    """Into [B, channel blocks, L, S]."""
    index = program.row * plan.channel_blocks + program.channel_block
    pointers, exist = _state_window(array, index, 0, 1, program, start, plan)
    gl.store(pointers, value, exist)


@gluon.jit
def load_flags(array: Tensor, program: Program, start: Tensor, plan: gl.constexpr) -> Tensor:
    """A window's bits from [B, chunks] words of one bit a position, the first in the lowest."""
    if array is None:
        return start
    else:
        word = array + program.row * gl.cdiv(program.length, CHUNK) + start // CHUNK
        exists = (start >= 0) & (start < program.end)
        return gl.load(word, exists, 0) >> (start & (CHUNK - 1))


@gluon.jit
def fetch(
    source: Tensor,
    projection: Tensor,
    groups: gl.constexpr,
    factor: Tensor,
    flags: Tensor,
    program: Program,
    start: Tensor,
    plan: gl.constexpr,
) -> tuple[Tensor, ...]:
    """A window of each, as it is stored. An absent array gives a placeholder.

    The state takes in `x` through `b`, by a factor from `delta`. Its gradient takes in `dy` through
    `c`, by a factor from `z`.
    """
    return (
        _load_channels(source, program, start, plan),
        _load_states(projection, groups, program, start, plan),
        _load_channels(factor, program, start, plan),
        load_flags(flags, program, start, plan),
    )


@gluon.jit
def masked(window: Tensor, mask: Tensor, live: Tensor, plan: gl.constexpr) -> Tensor:
    """In float32, with zero at the steps whose bit in `live` is not set, if there is a mask."""
    value = window.to(gl.float32)
    if mask is not None:
        layout: gl.constexpr = value.type.layout
        value = gl.where((live >> _positions(0, layout, plan)) & 1 != 0, value, 0.0)
    return value


@gluon.jit
def restarted(state: Tensor, restarts: Tensor, restarting: Tensor, t: gl.constexpr) -> Tensor:
    """Selected, not multiplied, so that a NaN stays in its document."""
    if restarts is not None:
        state = gl.where((restarting >> t) & 1 != 0, 0.0, state)
    return state


@gluon.jit
def advanced(
    state: Tensor,
    decay: Tensor,
    added: Tensor,
    restarts: Tensor,
    restarting: Tensor,
    t: gl.constexpr,
) -> Tensor:
    """decay * state + added, or just the latter at a restart, which costs only a predicate."""
    state = gl.fma(decay, state, added)
    if restarts is not None:
        state = gl.where((restarting >> t) & 1 != 0, added, state)
    return state


@gluon.jit
def step_size(
    delta: Tensor, bias: Tensor, program: Program, start: Tensor, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    """dt, which is zero past the sequence's end, and its slope with respect to `delta`."""
    dt = delta.to(gl.float32)
    if bias is not None:
        dt += bias
    slope = sigmoid(dt) if plan.softplus else 1.0
    if plan.softplus:
        dt = softplus(dt)
    if plan.softplus or bias is not None:
        dt = within_sequence(dt, program, start, plan)
    return dt, slope


@gluon.jit
def within_sequence(window: Tensor, program: Program, start: Tensor, plan: gl.constexpr) -> Tensor:
    return gl.where(_times_exist(program, start, by_channel(plan), plan), window, 0.0)
