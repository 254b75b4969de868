"""What changes with time, in global memory. It moves a window of `tiles.steps` positions at once.

Whatever lies outside the arrays reads as zero and is not written.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1.gpu.layouts import by_channel, by_state
from mamba_scan.ops.mamba1.gpu.program import CHUNK, Program, own_channels, own_states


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
    """Pointers into `array[index]`, which is [L, width], and which of them exist.

    All arrays of one width share their offsets within the row, which saves registers.
    """
    layout: gl.constexpr = columns.type.layout
    time = program.lead + program.length - 1 - start if plan.reverse else start
    rows = _positions(0, layout, plan)
    times = time - rows if plan.reverse else time + rows
    within = times.to(gl.int64 if plan.long_rows else gl.int32) * width + columns
    first = array + index * program.length * width
    return first + within, exist & _times_exist(program, start, layout, plan)


@gluon.jit
def _channel_window(
    array: Tensor, index: Tensor, program: Program, start: Tensor, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    channels, exist = own_channels(program, by_channel(plan), plan)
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
    states, exist = own_states(program, gl.SliceLayout(0, by_state(plan)), plan)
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
def within_sequence(window: Tensor, program: Program, start: Tensor, plan: gl.constexpr) -> Tensor:
    return gl.where(_times_exist(program, start, by_channel(plan), plan), window, 0.0)
