"""The forward kernel. A window of W inputs slides through a thread's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.conv.gpu.program import (
    TARGET,
    Program,
    age_at,
    as_seen,
    clear_masked,
    inputs_before,
    locate,
    look_up,
    prefetch,
    read_steps,
    read_weights,
    weighted,
    write_rows,
    write_step,
)
from mamba_scan.targets.gpu.functions import sigmoid


@gluon.jit
def mamba_scan_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    states: Tensor,
    table: Tensor,
    after: Tensor,
    y: Tensor,
    final_states: Tensor,
    extent: gl.tuple,
    plan: gl.constexpr,
) -> None:
    """Without `y`, it only leaves the states. `after` is not read: it orders two launches."""
    program = locate(table, extent, plan)
    if y is not None:
        _convolve(x, read_weights(weight, bias, program, plan), states, y, program, plan)
        clear_masked(y, program, plan)

    if plan.pooled and plan.in_place:
        for position in range(program.begin, gl.minimum(program.end, program.count)):
            target = look_up(program, TARGET, position, -1)
            if target >= 0:
                state = _state_after(position, x, states, program, plan)
                write_rows(states, target, state, program, plan)
    elif plan.in_place or final_states is not None:
        if program.end == program.length:
            state = _state_after(program.count - 1, x, states, program, plan)
            write_rows(states if plan.in_place else final_states, program.row, state, program, plan)


@gluon.jit
def _convolve(
    x: Tensor, weights: gl.tuple, states: Tensor, y: Tensor, program: Program, plan: gl.constexpr
) -> None:
    steps: gl.constexpr = plan.tiles.steps
    begin, end = program.begin, gl.minimum(program.end, program.count)
    earlier = inputs_before(x, begin, program, plan)
    coming = read_steps(x, begin, steps, (begin, end), program, plan)
    for first in range(begin, end, steps):
        inputs = coming
        coming = read_steps(x, first + steps, steps, (begin, end), program, plan)
        prefetch(x, first + steps + plan.tiles.ahead, (begin, end), program, plan)
        for i in gl.static_range(steps):
            position, now = first + i, (inputs[i].to(gl.float32),)
            age = age_at(program, position, plan)
            total = weighted(as_seen(earlier, position, age, states, program, plan) + now, weights)
            if plan.silu:
                total *= sigmoid(total)
            write_step(y, position, total, position < end, program, plan)
            earlier = (earlier + now)[1:]


@gluon.jit
def _state_after(
    position: Tensor, x: Tensor, states: Tensor, program: Program, plan: gl.constexpr
) -> gl.tuple:
    earlier, age = inputs_before(x, position + 1, program, plan), age_at(program, position, plan)
    return as_seen(earlier, position, age + 1, states, program, plan)
