"""The backward kernel.

Chunks are taken last first, with a whole chunk's inputs in shared memory. A first sweep from the
checkpoint finds the state that enters each window of the chunk. Then each window, last first, is
replayed onto a tape in registers, and the state's gradient `g` walks back along that tape. As a
window's slot in shared memory falls free, the window one chunk earlier takes it.

Sums over other programs' channels or states are written as partial sums, never with atomics.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.backends.gpu import split, staging
from mamba_scan.backends.gpu.functions import LN_2, sigmoid
from mamba_scan.backends.gpu.layouts import (
    by_channel,
    dot_own_channels,
    dot_own_states,
    over_threads,
    summing_channels,
    summing_states,
)
from mamba_scan.backends.gpu.program import (
    CHUNK,
    Program,
    advanced,
    checkpoint_index,
    load_channels,
    load_flags,
    load_patch,
    load_rate,
    load_skip,
    load_states,
    load_weight,
    locate,
    masked,
    restarted,
    segment_index,
    step_size,
    store_channels,
    store_patch,
    store_states,
    store_weight_gradient,
    within_sequence,
)
from mamba_scan.backends.gpu.staging import per_channel, per_state


class Staged(NamedTuple):
    """One chunk in shared memory. `drive` is dt * x, and `dy` is the gradient before the gate."""

    x: Shared
    dt: Shared
    drive: Shared
    dy: Shared
    b: Shared
    c: Shared
    dt_slope: Shared
    dz_over_y: Shared


@gluon.jit
def mamba_scan_backward(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    delta: Tensor,
    d: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    initial_state: Tensor,
    mask: Tensor,
    restarts: Tensor,
    dy: Tensor,
    dfinal: Tensor,
    checkpoints: Tensor,
    local: Tensor,
    decay: Tensor,
    extent: gl.tuple,
    grad_x: Tensor,
    grad_a: Tensor,
    grad_b: Tensor,
    grad_c: Tensor,
    grad_delta: Tensor,
    grad_d: Tensor,
    grad_z: Tensor,
    grad_delta_bias: Tensor,
    grad_initial_state: Tensor,
    plan: gl.constexpr,
) -> None:
    steps: gl.constexpr = plan.tiles.steps
    slots: gl.constexpr = CHUNK // steps
    program = locate(extent, plan)
    rate = load_rate(a, program, plan)
    skip = None if d is None else load_skip(d, program, plan)
    bias = None if delta_bias is None else load_weight(delta_bias, "delta_bias", program, plan)
    staged = _allocate(slots, plan)
    entering = staging.allocate(slots, plan.tiles.states, plan.tiles.channels)
    next_checkpoint = staging.allocate(1, plan.tiles.states, plan.tiles.channels)

    last_chunk = (program.end - 1) // CHUNK * CHUNK
    last_checkpoint = _checkpoint(checkpoints, initial_state, program, last_chunk, plan)
    staging.put(next_checkpoint, 0, last_checkpoint)
    for i in range(slots):
        # Slots past the end of the sequence start out with the chunk before.
        first = last_chunk + i * steps
        first = gl.where(first < program.end, first, first - CHUNK)
        fetched = _fetch(x, b, c, delta, z, dy, mask, program, first, plan)
        _stage(staged, i, fetched, z, bias, mask, program, first, plan)

    g = split.entering(dfinal, local, decay, program, plan)
    da = gl.zeros_like(rate)
    dd = gl.full([steps, plan.tiles.channels], 0.0, gl.float32, by_channel(plan))
    dbias = gl.zeros_like(dd)
    for chunks_done in range(gl.cdiv(program.end - program.begin, CHUNK)):
        chunk = last_chunk - chunks_done * CHUNK
        last_slot = gl.minimum(program.end - 1 - chunk, CHUNK - 1) // steps
        chunk_live = load_flags(mask, program, chunk, plan)
        chunk_restarting = load_flags(restarts, program, chunk, plan)

        state = staging.get(next_checkpoint, 0, rate)
        upcoming = _checkpoint(checkpoints, initial_state, program, chunk - CHUNK, plan)
        for i in range(last_slot):
            staging.put(entering, i, state)
            state = _sweep(state, rate, staged, i, restarts, chunk_restarting >> i * steps, plan)
        staging.put(entering, last_slot, state)
        staging.put(next_checkpoint, 0, upcoming)

        for slots_done in range(last_slot + 1):
            slot = last_slot - slots_done
            start = chunk + slot * steps
            live, restarting = chunk_live >> slot * steps, chunk_restarting >> slot * steps

            h = staging.get(entering, slot, rate)
            tape, dc_parts, y_parts = _replay(h, rate, staged, slot, restarts, restarting, plan)
            dc = over_threads(dc_parts, summing_channels(plan))
            store_states(grad_c, masked(dc, mask, live, plan), program, start, plan)
            if z is not None:
                y = over_threads(y_parts, summing_states(plan))
                if d is not None:
                    y += skip * staging.get(staged.x, slot, dd)
                dz = y * staging.get(staged.dz_over_y, slot, dd)
                store_channels(grad_z, masked(dz, mask, live, plan), program, start, plan)
            staging.barrier()  # or the loads above stay in registers for the walk back, and spill
            ahead = _fetch(x, b, c, delta, z, dy, mask, program, start - CHUNK, plan)

            g, da, parts = _walk_back(g, da, tape, rate, staged, slot, restarts, restarting, plan)
            db_parts, ddrive_parts, ddt_parts = parts
            db = over_threads(db_parts, summing_channels(plan))
            store_states(grad_b, masked(db, mask, live, plan), program, start, plan)

            ddrive = over_threads(ddrive_parts, summing_states(plan))
            x_now = staging.get(staged.x, slot, dd)
            dx = ddrive * staging.get(staged.dt, slot, dd)
            ddelta = ddrive * x_now + over_threads(ddt_parts, summing_states(plan)) * LN_2
            if d is not None:
                dy_now = staging.get(staged.dy, slot, dd)
                dx += dy_now * skip
                dd += dy_now * x_now
            if plan.softplus:
                ddelta *= staging.get(staged.dt_slope, slot, dd)
            ddelta = masked(ddelta, mask, live, plan)
            if delta_bias is not None:
                dbias += within_sequence(ddelta, program, start, plan)
            store_channels(grad_x, masked(dx, mask, live, plan), program, start, plan)
            store_channels(grad_delta, ddelta, program, start, plan)
            _stage(staged, slot, ahead, z, bias, mask, program, start - CHUNK, plan)

    store_patch(grad_a, segment_index(program), da, program, plan)
    if d is not None:
        store_weight_gradient(grad_d, gl.where(program.state_block == 0, dd, 0.0), program, plan)
    if delta_bias is not None:
        store_weight_gradient(grad_delta_bias, dbias, program, plan)
    if initial_state is not None:
        if program.begin == 0:
            store_patch(grad_initial_state, program.row, g, program, plan)


@gluon.jit
def _sweep(
    h: Tensor,
    rate: Tensor,
    staged: Staged,
    slot: Tensor,
    restarts: Tensor,
    restarting: Tensor,
    plan: gl.constexpr,
) -> Tensor:
    """The state after a window."""
    steps: gl.constexpr = plan.tiles.steps
    for t in gl.static_range(steps):
        decay = gl.exp2(per_channel(staged.dt, slot, t, plan) * rate)
        added = per_state(staged.b, slot, t, plan) * per_channel(staged.drive, slot, t, plan)
        h = advanced(h, decay, added, restarts, restarting, t)
    return h


@gluon.jit
def _replay(
    h: Tensor,
    rate: Tensor,
    staged: Staged,
    slot: Tensor,
    restarts: Tensor,
    restarting: Tensor,
    plan: gl.constexpr,
) -> tuple[gl.tuple, ...]:
    """The tape, and each thread's parts of dc and y. Only a gate needs y; else it is dropped."""
    tape, dc_parts, y_parts = (), (), ()
    steps: gl.constexpr = plan.tiles.steps
    for t in gl.static_range(steps):
        decay = gl.exp2(per_channel(staged.dt, slot, t, plan) * rate)
        remains = restarted(decay * h, restarts, restarting, t)
        h = remains + per_state(staged.b, slot, t, plan) * per_channel(staged.drive, slot, t, plan)
        tape += ((decay, remains),)
        dc_parts += (dot_own_channels(h, per_channel(staged.dy, slot, t, plan), plan),)
        y_parts += (dot_own_states(h, per_state(staged.c, slot, t, plan), plan),)
    return tape, dc_parts, y_parts


@gluon.jit
def _walk_back(
    g: Tensor,
    da: Tensor,
    tape: gl.tuple,
    rate: Tensor,
    staged: Staged,
    slot: Tensor,
    restarts: Tensor,
    restarting: Tensor,
    plan: gl.constexpr,
) -> tuple[Tensor, Tensor, gl.tuple]:
    """`g` before the window, the running `da`, and each thread's parts of db, ddrive and ddt."""
    db, ddrive, ddt = (), (), ()
    steps: gl.constexpr = plan.tiles.steps
    for t in gl.static_range(steps - 1, -1, -1):
        decay, remains = tape[t]
        g += per_state(staged.c, slot, t, plan) * per_channel(staged.dy, slot, t, plan)
        db = (dot_own_channels(g, per_channel(staged.drive, slot, t, plan), plan),) + db
        ddrive = (dot_own_states(g, per_state(staged.b, slot, t, plan), plan),) + ddrive
        dexponent = g * remains
        da += dexponent * per_channel(staged.dt, slot, t, plan)
        g = restarted(g * decay, restarts, restarting, t)
        ddt = (dot_own_states(dexponent, rate, plan),) + ddt
    return g, da, (db, ddrive, ddt)


@gluon.jit
def _allocate(slots: gl.constexpr, plan: gl.constexpr) -> Staged:
    """The compiler drops the buffers of options that are off."""
    steps: gl.constexpr = plan.tiles.steps
    return Staged(
        x=staging.allocate(slots, steps, plan.tiles.channels),
        dt=staging.allocate(slots, steps, plan.tiles.channels),
        drive=staging.allocate(slots, steps, plan.tiles.channels),
        dy=staging.allocate(slots, steps, plan.tiles.channels),
        b=staging.allocate(slots, steps, plan.tiles.states),
        c=staging.allocate(slots, steps, plan.tiles.states),
        dt_slope=staging.allocate(slots, steps, plan.tiles.channels),
        dz_over_y=staging.allocate(slots, steps, plan.tiles.channels),
    )


@gluon.jit
def _checkpoint(
    checkpoints: Tensor, initial_state: Tensor, program: Program, chunk: Tensor, plan: gl.constexpr
) -> Tensor:
    if chunk > 0:
        state = load_patch(checkpoints, checkpoint_index(program, chunk, plan), program, plan)
    else:
        state = load_patch(initial_state, program.row, program, plan)
    return state


@gluon.jit
def _fetch(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    delta: Tensor,
    z: Tensor,
    dy: Tensor,
    mask: Tensor,
    program: Program,
    start: Tensor,
    plan: gl.constexpr,
) -> tuple[Tensor, ...]:
    return (
        load_channels(x, program, start, plan),
        load_states(b, plan.b_groups, program, start, plan),
        load_states(c, plan.c_groups, program, start, plan),
        load_channels(delta, program, start, plan),
        load_channels(z, program, start, plan),
        load_channels(dy, program, start, plan),
        load_flags(mask, program, start, plan),
    )


@gluon.jit
def _stage(
    staged: Staged,
    slot: Tensor,
    fetched: gl.tuple,
    z: Tensor,
    bias: Tensor,
    mask: Tensor,
    program: Program,
    start: Tensor,
    plan: gl.constexpr,
) -> None:
    x_now, b_now, c_now, delta_now, z_now, dy_now, live = fetched
    x_now, dy_now = masked(x_now, mask, live, plan), dy_now.to(gl.float32)
    dt, slope = step_size(delta_now, bias, program, start, plan)
    dt = masked(dt, mask, live, plan)
    if plan.softplus:
        staging.put(staged.dt_slope, slot, slope)
    if z is not None:
        z_now = z_now.to(gl.float32)
        opening = sigmoid(z_now)
        staging.put(staged.dz_over_y, slot, dy_now * opening * (1.0 + z_now * (1.0 - opening)))
        dy_now *= z_now * opening
    staging.put(staged.x, slot, x_now)
    staging.put(staged.dt, slot, dt)
    staging.put(staged.drive, slot, dt * x_now)
    staging.put(staged.dy, slot, masked(dy_now, mask, live, plan))
    staging.put(staged.b, slot, masked(b_now, mask, live, plan))
    staging.put(staged.c, slot, masked(c_now, mask, live, plan))
