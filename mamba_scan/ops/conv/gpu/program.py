"""What one program owns, and how it reads and writes that in global memory.

A program owns a block of channels in one span of positions of one batch row; `table.py` says what
a position is. Each thread keeps to its own channels, so none talks to another. Offsets are 64-bit.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.conv.gpu import table as _table

TIME, AGE, SOURCE, TARGET, COUNT = map(gl.constexpr, _table.COLUMNS)
_COLUMNS = gl.constexpr(len(_table.COLUMNS))


class Program(NamedTuple):
    row: Tensor
    part: Tensor
    """Its place in an array of [B, spans, ...]."""
    begin: Tensor
    end: Tensor
    count: Tensor
    """Positions from here on are masked."""
    length: Tensor
    table: Tensor
    """The row's own. Without flags, anything."""
    channels: Tensor
    exist: Tensor


@gluon.jit
def locate(table: Tensor, extent: gl.tuple, plan: gl.constexpr) -> Program:
    """The grid has one axis, since the other two stop at 65,535."""
    length, span_length = extent
    spans, index = gl.cdiv(length, span_length), gl.program_id(0)
    part = index // plan.blocks
    row, begin = (part // spans).to(gl.int64), part % spans * span_length
    own_table = row if table is None else table + row * _COLUMNS * length
    count = gl.load(own_table + COUNT * length.to(gl.int64)) if plan.masked else length

    tiles: gl.constexpr = plan.tiles
    layout: gl.constexpr = gl.BlockedLayout([tiles.thread_channels], [32], [tiles.warps], [0])
    channels = index % plan.blocks * tiles.channels + gl.arange(0, tiles.channels, layout)
    exist = (channels < plan.channels) | (plan.channels % tiles.channels == 0)
    end = gl.minimum(begin + span_length, length)
    return Program(row, part.to(gl.int64), begin, end, count, length, own_table, channels, exist)


@gluon.jit
def look_up(program: Program, column: gl.constexpr, position: Tensor, other: Tensor) -> Tensor:
    """`other` for a position outside the row."""
    inside = position.to(gl.uint32) < program.length.to(gl.uint32)
    return gl.load(program.table + column * program.length.to(gl.int64) + position, inside, other)


@gluon.jit
def age_at(program: Program, position: Tensor, plan: gl.constexpr) -> Tensor:
    """Outside the row, it is the position itself."""
    return look_up(program, AGE, position, position) if plan.documents else position


@gluon.jit
def source_at(program: Program, position: Tensor, plan: gl.constexpr) -> Tensor:
    row = program.row.to(gl.int32)
    return look_up(program, SOURCE, position, -1 if plan.pooled else row) if plan.documents else row


@gluon.jit
def zeros(program: Program) -> Tensor:
    return gl.full_like(program.channels, 0.0, dtype=gl.float32)


@gluon.jit
def _step_at(array: Tensor, position: Tensor, program: Program, plan: gl.constexpr) -> Tensor:
    if plan.masked:
        time = look_up(program, TIME, position, 0)
    else:
        time = program.length - 1 - position if plan.reverse else position
    first = array + program.row * program.length * plan.channels + program.channels
    return first + time.to(gl.int64) * plan.channels


@gluon.jit
def read_steps(
    array: Tensor,
    first: Tensor,
    number: gl.constexpr,
    bounds: gl.tuple,
    program: Program,
    plan: gl.constexpr,
) -> gl.tuple:
    """So many positions of a [B, L, D] array, in its own type. Zeros outside the `bounds`."""
    low, high = bounds
    steps = ()
    for i in gl.static_range(number):
        wanted = (first + i >= low) & (first + i < high) & program.exist
        pointers = _step_at(array, first + i, program, plan)
        steps = steps + (gl.load(pointers, wanted, 0.0, cache_modifier=".cg"),)
    return steps


@gluon.jit
def prefetch(
    array: Tensor, first: Tensor, bounds: gl.tuple, program: Program, plan: gl.constexpr
) -> None:
    """Asks for later steps to be brought into the second-level cache, which takes no registers."""
    held: gl.constexpr = plan.tiles.thread_channels
    steps: gl.constexpr = plan.tiles.steps if plan.tiles.ahead > 0 else 0
    low, high = bounds
    for i in gl.static_range(steps):
        position = gl.maximum(gl.minimum(first + i, high - 1), low)
        pointers = gl.where(program.exist, _step_at(array, position, program, plan), array)
        gl.inline_asm_elementwise(
            _request(held), _operands(held), [pointers.to(gl.int64)], gl.int32, False, held
        )


@gluon.constexpr_function
def _request(held: int) -> str:
    """Of a thread's addresses, the first is enough. They follow as many results, all unused."""
    return f"prefetch.global.L2 [${held}];"


@gluon.constexpr_function
def _operands(held: int) -> str:
    return ",".join(["=r"] * held + ["l"] * held)


@gluon.jit
def inputs_before(x: Tensor, position: Tensor, program: Program, plan: gl.constexpr) -> gl.tuple:
    """At the W - 1 positions before this one, whichever sequence they belong to."""
    bounds = position * 0, program.count
    steps = read_steps(x, position - (plan.taps - 1), plan.taps - 1, bounds, program, plan)
    return [step.to(gl.float32) for step in steps]


@gluon.jit
def write_step(
    array: Tensor,
    position: Tensor,
    value: Tensor,
    wanted: Tensor,
    program: Program,
    plan: gl.constexpr,
) -> None:
    gl.store(_step_at(array, position, program, plan), value, wanted & program.exist)


@gluon.jit
def clear_masked(array: Tensor, program: Program, plan: gl.constexpr) -> None:
    if plan.masked:
        for position in range(gl.maximum(program.begin, program.count), program.end):
            gl.store(_step_at(array, position, program, plan), zeros(program), program.exist)


@gluon.jit
def read_rows(
    array: Tensor, index: Tensor, rows: gl.constexpr, program: Program, plan: gl.constexpr
) -> gl.tuple:
    """`array[index]`, which is [rows, D]. An absent array is zero."""
    values = ()
    for k in gl.static_range(rows):
        if array is None:
            values = values + (zeros(program),)
        else:
            pointers = array + (index.to(gl.int64) * rows + k) * plan.channels + program.channels
            values = values + (gl.load(pointers, program.exist, 0.0).to(gl.float32),)
    return values


@gluon.jit
def write_rows(
    array: Tensor, index: Tensor, values: gl.tuple, program: Program, plan: gl.constexpr
) -> None:
    for k in gl.static_range(len(values)):
        pointers = array + (index.to(gl.int64) * len(values) + k) * plan.channels
        gl.store(pointers + program.channels, values[k], program.exist)


@gluon.jit
def read_weights(weight: Tensor, bias: Tensor, program: Program, plan: gl.constexpr) -> gl.tuple:
    """The taps, and then the bias."""
    taps = read_rows(weight, program.row * (not plan.shared_weight), plan.taps, program, plan)
    return taps + read_rows(bias, program.row * (not plan.shared_bias), 1, program, plan)


@gluon.jit
def weighted(window: gl.tuple, weights: gl.tuple) -> Tensor:
    total = weights[len(window)]
    for k in gl.static_range(len(window)):
        total += weights[k] * window[k]
    return total


@gluon.jit
def as_seen(
    earlier: gl.tuple,
    position: Tensor,
    age: Tensor,
    states: Tensor,
    program: Program,
    plan: gl.constexpr,
) -> gl.tuple:
    """The `earlier` inputs, with a state's in place of all but the last `age`.

    It is the state that the sequence at `position` starts from.
    """
    kept: gl.constexpr = plan.taps - 1
    if kept > 0 and (plan.documents or states is not None):
        if age.to(gl.uint32) < kept:
            source, seen = source_at(program, position, plan).to(gl.int64), ()
            for k in gl.static_range(kept):
                older, stored = k + age < kept, 0.0
                if states is not None:
                    pointers = states + (source * kept + k + age) * plan.channels + program.channels
                    stored = gl.load(pointers, older & (source >= 0) & program.exist, 0.0)
                    stored = stored.to(gl.float32)
                seen = seen + (gl.where(older, stored, earlier[k]),)
            earlier = seen
    return earlier
