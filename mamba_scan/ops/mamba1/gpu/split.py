"""Splitting the sequence across programs, when batch, channels and states cannot fill the chip.

A span maps the state that enters it to `decay * state + local`. This kernel finds that pair for
every span; each program of the main kernel then folds those that come before its own. The
backward does the same with the state's gradient, from the other end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.ops.mamba1.gpu import staging
from mamba_scan.ops.mamba1.gpu.layouts import by_channel, patch
from mamba_scan.ops.mamba1.gpu.patches import (
    load_patch,
    load_rate,
    load_weight,
    store_patch,
)
from mamba_scan.ops.mamba1.gpu.program import (
    Program,
    locate,
    span_index,
)
from mamba_scan.ops.mamba1.gpu.recurrence import advanced, restarted, step_size
from mamba_scan.ops.mamba1.gpu.staging import per_channel, per_state
from mamba_scan.ops.mamba1.gpu.windows import (
    fetch,
    load_flags,
    masked,
)
from mamba_scan.targets.gpu.functions import sigmoid

_CUT = gl.constexpr(-1.0)
"""The decay of a span in which the state restarts."""


@gluon.jit
def mamba_scan_summary(
    source: Tensor,
    projection: Tensor,
    a: Tensor,
    delta: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    mask: Tensor,
    restarts: Tensor,
    reading: Tensor,
    aside: Tensor,
    extent: gl.tuple,
    local: Tensor,
    decay: Tensor,
    plan: gl.constexpr,
) -> None:
    """`source` and `projection` are `x` and `b` in the forward, `dy` and `c` in the backward.

    With slots, `reading` marks the steps that read an entry of the pool, or of its gradient. Only
    the last of them reaches the end of the span, and what it reads is in `aside`.
    """
    forward: gl.constexpr = plan.direction == "forward"
    groups: gl.constexpr = plan.b_groups if forward else plan.c_groups
    steps: gl.constexpr = plan.tiles.steps
    program = locate(extent, plan)
    rate = load_rate(a, program, plan)
    bias = None if delta_bias is None else load_weight(delta_bias, "delta_bias", program, plan)
    dts = staging.allocate(1, steps, plan.tiles.channels)
    drives = staging.allocate(1, steps, plan.tiles.channels)
    projections = staging.allocate(1, steps, plan.tiles.states)

    state = gl.zeros_like(rate)
    elapsed = gl.full([steps, plan.tiles.channels], 0.0, gl.float32, by_channel(plan))
    any_restart = 0
    entry = None if aside is None else load_patch(aside, span_index(program), program, plan)
    # No span follows the last, so nothing reads its summary.
    is_read = program.span != (program.spans - 1 if forward else 0)
    windows = gl.where(is_read, gl.cdiv(program.end - program.begin, steps), 0)
    start = program.begin if forward else program.begin + (windows - 1) * steps
    inputs = fetch(source, projection, groups, delta, mask, program, start, plan)
    readout = fetch(None, None, 1, z, restarts, program, start, plan)
    for _ in range(windows):
        source_now, projection_now, delta_now, live = inputs
        z_now, restarting = readout[2:]
        dt = masked(step_size(delta_now, bias, program, start, plan)[0], mask, live, plan)
        drive = source_now.to(gl.float32)
        if forward:
            drive *= dt
        elif z is not None:
            drive *= z_now.to(gl.float32) * sigmoid(z_now.to(gl.float32))
        elapsed += dt
        staging.put(dts, 0, dt)
        staging.put(drives, 0, masked(drive, mask, live, plan))
        staging.put(projections, 0, masked(projection_now, mask, live, plan))
        if restarts is not None:
            any_restart |= restarting
        reads = load_flags(reading, program, start, plan)
        start += steps if forward else -steps
        inputs = fetch(source, projection, groups, delta, mask, program, start, plan)
        readout = fetch(None, None, 1, z, restarts, program, start, plan)

        for i in gl.static_range(steps):
            state = _advance(
                state, rate, dts, drives, projections, restarts, restarting, entry, reads, i, plan
            )

    total = gl.convert_layout(gl.sum(elapsed, 0), gl.SliceLayout(0, patch(plan)))[None, :]
    whole_decay = gl.where(any_restart != 0, _CUT, gl.exp2(total * rate))
    store_patch(local, span_index(program), state, program, plan)
    store_patch(decay, span_index(program), whole_decay, program, plan)


@gluon.jit
def _advance(
    state: Tensor,
    rate: Tensor,
    dts: Shared,
    drives: Shared,
    projections: Shared,
    restarts: Tensor,
    restarting: Tensor,
    entry: Tensor,
    reads: Tensor,
    i: gl.constexpr,
    plan: gl.constexpr,
) -> Tensor:
    t: gl.constexpr = i if plan.direction == "forward" else plan.tiles.steps - 1 - i
    decay = gl.exp2(per_channel(dts, 0, t, plan) * rate)
    added = per_state(projections, 0, t, plan) * per_channel(drives, 0, t, plan)
    if entry is not None:
        state = gl.where((reads >> t) & 1 != 0, entry, state)
    if plan.direction == "forward":
        return advanced(state, decay, added, restarts if entry is None else None, restarting, t)
    else:
        return restarted(decay * (state + added), restarts, restarting, t)


@gluon.jit
def entering(
    outermost: Tensor, local: Tensor, decay: Tensor, program: Program, plan: gl.constexpr
) -> Tensor:
    """What enters this program's span, given what enters the whole sequence."""
    forward: gl.constexpr = plan.direction == "forward"
    state = load_patch(outermost, program.row, program, plan)
    if local is not None:
        for i in range(program.span if forward else program.spans - 1 - program.span):
            index = program.row * program.spans + (i if forward else program.spans - 1 - i)
            factor = load_patch(decay, index, program, plan)
            # A whole span's growth can overflow where no step's does; zero must stay zero.
            kept = gl.where((factor == _CUT) | (state == 0.0), 0.0, factor * state)
            state = kept + load_patch(local, index, program, plan)
    return state
