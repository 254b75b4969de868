"""The backward kernel. It slides the window the other way, with the gradient of each input in it.

An input's gradient is complete once the W steps that saw it have passed. So a program starts
W - 1 positions beyond its span, and writes nothing until it is inside.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.conv.gpu.program import (
    TARGET,
    age_at,
    as_seen,
    clear_masked,
    inputs_before,
    locate,
    look_up,
    prefetch,
    read_rows,
    read_steps,
    read_weights,
    source_at,
    weighted,
    write_rows,
    write_step,
    zeros,
)
from mamba_scan.targets.gpu.functions import sigmoid


@gluon.jit
def mamba_scan_conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    states: Tensor,
    table: Tensor,
    grad_y: Tensor,
    grad_final_states: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_states: Tensor,
    extent: gl.tuple,
    plan: gl.constexpr,
) -> None:
    """`grad_states` is written only for the states that some step sees."""
    steps: gl.constexpr = plan.tiles.steps
    kept: gl.constexpr = plan.taps - 1
    program = locate(table, extent, plan)
    weights = read_weights(weight, bias, program, plan)
    begin, top = program.begin, gl.minimum(program.end + kept, program.count)
    walked, seen = (begin, top), (gl.maximum(begin - kept, 0), top)

    sums = [zeros(program) for _ in weights]
    later = inputs_before(x, top, program, plan)
    nothing = read_rows(None, begin, kept, program, plan)
    pending = nothing
    if kept > 0 and grad_final_states is not None and not plan.pooled:
        if top == program.count:
            pending = read_rows(grad_final_states, program.row, kept, program, plan)

    coming_x = read_steps(x, top - steps - kept, steps, seen, program, plan)
    coming_grads = read_steps(grad_y, top - steps, steps, walked, program, plan)
    for done in range(0, top - begin, steps):
        first, inputs, grads = top - done - steps, coming_x, coming_grads
        coming_x = read_steps(x, first - steps - kept, steps, seen, program, plan)
        coming_grads = read_steps(grad_y, first - steps, steps, walked, program, plan)
        prefetch(x, first - steps - kept - plan.tiles.ahead, seen, program, plan)
        prefetch(grad_y, first - steps - plan.tiles.ahead, walked, program, plan)
        for i in gl.static_range(steps - 1, -1, -1):
            position, window = first + i, (inputs[i].to(gl.float32),) + later
            own = (position >= begin) & (position < program.end)
            age, later = age_at(program, position, plan), window[:kept]
            window = as_seen(later, position, age, states, program, plan) + window[kept:]
            grad = grads[i].to(gl.float32)
            if plan.silu:
                total = weighted(window, weights)
                gate = sigmoid(total)
                grad *= gate + gate * (total - total * gate)
            sums = _plus(sums, gl.where(own, grad, 0.0), window + (zeros(program) + 1.0,))

            if plan.pooled:
                target = look_up(program, TARGET, position, -1)
                if target >= 0:
                    pending = read_rows(grad_final_states, target, kept, program, plan)
            through = (grad * weights[0],) + _plus(pending, grad, weights[1:])
            write_step(grad_x, position, through[kept], own, program, plan)
            pending = through[:kept]
            if kept > 0 and (plan.documents or states is not None):
                if age == 0:
                    if states is not None:
                        source = source_at(program, position, plan)
                        if own & (source >= 0):
                            write_rows(grad_states, source, pending, program, plan)
                    pending = nothing

    clear_masked(grad_x, program, plan)
    write_rows(grad_weight, program.part, sums[: plan.taps], program, plan)
    if bias is not None:
        write_rows(grad_bias, program.part, sums[plan.taps :], program, plan)


@gluon.jit
def _plus(totals: gl.tuple, scale: Tensor, values: gl.tuple) -> gl.tuple:
    sums = ()
    for k in gl.static_range(len(totals)):
        sums = sums + (totals[k] + scale * values[k],)
    return sums
