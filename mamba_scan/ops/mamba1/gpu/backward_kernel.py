"""The backward kernel.

Chunks are taken last first, with all that drives the state in shared memory. A first sweep from
the checkpoint finds the state that enters each window of the chunk. Then each window, last first,
is replayed onto a tape in registers, and the state's gradient `g` walks back along that tape. As a
window's slot in shared memory falls free, the window one chunk earlier takes it.

Sums over other programs' channels or states are written as partial sums, never with atomics.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.ops.mamba1.gpu import pooled, split, staging
from mamba_scan.ops.mamba1.gpu.layouts import by_channel, patch
from mamba_scan.ops.mamba1.gpu.pooled import Edges
from mamba_scan.ops.mamba1.gpu.program import (
    CHUNK,
    Program,
    advanced,
    checkpoint_index,
    fetch,
    load_flags,
    load_patch,
    load_rate,
    load_skip,
    load_weight,
    locate,
    masked,
    restarted,
    span_index,
    step_size,
    store_channels,
    store_patch,
    store_states,
    store_weight_gradient,
    within_sequence,
)
from mamba_scan.ops.mamba1.gpu.staging import per_channel, per_state
from mamba_scan.ops.mamba1.gpu.sums import dot_own_channels, dot_own_states, over_both
from mamba_scan.targets.gpu.functions import LN_2, sigmoid


class Staged(NamedTuple):
    """Shared memory. `drive` is dt * x, and `dy` is the gradient before the gate."""

    # A slot for each window of a chunk.
    x: Shared
    dt: Shared
    drive: Shared
    b: Shared
    dt_slope: Shared
    # One window, since the sweep needs none of these.
    dy: Shared
    c: Shared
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
    pool: Tensor,
    loads: Tensor,
    stores: Tensor,
    loading: Tensor,
    storing: Tensor,
    grad_y: Tensor,
    grad_final_state: Tensor,
    grad_pool: Tensor,
    aside: Tensor,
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
    # The last window's state never leaves the registers, so its slot holds the next checkpoint.
    entering = staging.allocate_states(slots, plan)

    last_chunk = (program.end - 1) // CHUNK * CHUNK
    last_window = (program.end - 1) // steps * steps
    checkpoint = _checkpoint(checkpoints, initial_state, program, last_chunk, plan)
    entering.index(slots - 1).store(checkpoint)
    for i in range(slots):
        # Slots past the end of the sequence start out with the chunk before.
        first = last_chunk + i * steps
        first = gl.where(first < program.end, first, first - CHUNK)
        inputs = fetch(x, b, plan.b_groups, delta, mask, program, first, plan)
        _stage_inputs(staged, i, inputs, bias, mask, program, first, plan)
    readout = fetch(grad_y, c, plan.c_groups, z, mask, program, last_window, plan)
    _stage_readout(staged, readout, z, mask, plan)

    g = split.entering(grad_final_state, local, decay, program, plan)
    da = gl.zeros_like(rate)
    dd = gl.full([steps, plan.tiles.channels], 0.0, gl.float32, by_channel(plan))
    dbias = gl.zeros_like(dd)
    for chunks_done in range(gl.cdiv(program.end - program.begin, CHUNK)):
        chunk = last_chunk - chunks_done * CHUNK
        last_slot = gl.minimum(program.end - 1 - chunk, CHUNK - 1) // steps
        chunk_live = load_flags(mask, program, chunk, plan)
        chunk_restarting = load_flags(restarts, program, chunk, plan)
        chunk_loading = load_flags(loading, program, chunk, plan)
        chunk_storing = load_flags(storing, program, chunk, plan)

        h = entering.index(slots - 1).load(patch(plan))
        checkpoint = _checkpoint(checkpoints, initial_state, program, chunk - CHUNK, plan)
        for i in range(last_slot):
            entering.index(i).store(h)
            if pool is not None and pooled.any_edge(chunk_loading >> i * steps, plan):
                begins = Edges(loads, chunk_loading >> i * steps, chunk + i * steps)
                h = _sweep(h, rate, staged, i, None, 0, program, plan, pool, begins)
            else:
                h = _sweep(
                    h, rate, staged, i, restarts, chunk_restarting >> i * steps, program, plan
                )
        entering.index(slots - 1).store(checkpoint)

        for slots_done in range(last_slot + 1):
            slot = last_slot - slots_done
            start = chunk + slot * steps
            live, restarting = chunk_live >> slot * steps, chunk_restarting >> slot * steps
            beginning, ending = chunk_loading >> slot * steps, chunk_storing >> slot * steps

            if pool is not None and pooled.any_edge(beginning, plan):
                begins = Edges(loads, beginning, start)
                replayed = _replay(h, rate, staged, slot, None, 0, program, plan, pool, begins)
            else:
                replayed = _replay(h, rate, staged, slot, restarts, restarting, program, plan)
            tape, dc_parts, y_parts = replayed
            dc, ys = over_both(dc_parts, () if z is None else (y_parts,), plan)
            store_states(grad_c, masked(dc, mask, live, plan), program, start, plan)
            if z is not None:
                y = ys[0]
                if d is not None:
                    y += skip * staging.get(staged.x, slot, dd)
                dz = y * staging.get(staged.dz_over_y, 0, dd)
                store_channels(grad_z, masked(dz, mask, live, plan), program, start, plan)
            staging.barrier()  # or the loads above stay in registers for the walk back, and spill
            inputs = fetch(x, b, plan.b_groups, delta, mask, program, start - CHUNK, plan)
            readout = fetch(grad_y, c, plan.c_groups, z, mask, program, start - steps, plan)

            window = tape, rate, staged, slot
            if pool is not None and pooled.any_edge(beginning | ending, plan):
                begins, ends = Edges(loads, beginning, start), Edges(stores, ending, start)
                g, da, parts = _walk_back(
                    g, da, window, loading, beginning, program, plan, grad_pool, aside, begins, ends
                )
            else:
                g, da, parts = _walk_back(g, da, window, restarts, restarting, program, plan)
            db_parts, ddrive_parts, ddt_parts = parts
            db, by_channel_sums = over_both(db_parts, (ddrive_parts, ddt_parts), plan)
            store_states(grad_b, masked(db, mask, live, plan), program, start, plan)

            ddrive, ddt = by_channel_sums
            x_now = staging.get(staged.x, slot, dd)
            dx = ddrive * staging.get(staged.dt, slot, dd)
            ddelta = ddrive * x_now + ddt * LN_2
            if d is not None:
                dy_now = staging.get(staged.dy, 0, dd)
                dx += dy_now * skip
                dd += dy_now * x_now
            if plan.softplus:
                ddelta *= staging.get(staged.dt_slope, slot, dd)
            ddelta = masked(ddelta, mask, live, plan)
            if delta_bias is not None:
                dbias += within_sequence(ddelta, program, start, plan)
            store_channels(grad_x, masked(dx, mask, live, plan), program, start, plan)
            store_channels(grad_delta, ddelta, program, start, plan)
            # Without a branch, the assembler moves this up to the loads, and waits for them there.
            if start > program.begin:
                _stage_inputs(staged, slot, inputs, bias, mask, program, start - CHUNK, plan)
                _stage_readout(staged, readout, z, mask, plan)
            h = entering.index(gl.maximum(slot - 1, 0)).load(patch(plan))

    store_patch(grad_a, span_index(program), da, program, plan)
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
    program: Program,
    plan: gl.constexpr,
    pool: Tensor = None,
    begins: gl.tuple = None,
) -> Tensor:
    """The state after a window."""
    steps: gl.constexpr = plan.tiles.steps
    for t in gl.static_range(steps):
        h = pooled.loaded(h, pool, None, begins, t, program, plan)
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
    program: Program,
    plan: gl.constexpr,
    pool: Tensor = None,
    begins: gl.tuple = None,
) -> tuple[gl.tuple, ...]:
    """The tape, and each thread's parts of dc and y. Only a gate needs y; else it is dropped."""
    tape, dc_parts, y_parts = (), (), ()
    steps: gl.constexpr = plan.tiles.steps
    for t in gl.static_range(steps):
        h = pooled.loaded(h, pool, None, begins, t, program, plan)
        decay = gl.exp2(per_channel(staged.dt, slot, t, plan) * rate)
        remains = restarted(decay * h, restarts, restarting, t)
        h = remains + per_state(staged.b, slot, t, plan) * per_channel(staged.drive, slot, t, plan)
        tape += ((decay, remains),)
        dc_parts += (dot_own_channels(h, per_channel(staged.dy, 0, t, plan), plan),)
        y_parts += (dot_own_states(h, per_state(staged.c, 0, t, plan), plan),)
    return tape, dc_parts, y_parts


@gluon.jit
def _walk_back(
    g: Tensor,
    da: Tensor,
    window: gl.tuple,
    restarts: Tensor,
    restarting: Tensor,
    program: Program,
    plan: gl.constexpr,
    grad_pool: Tensor = None,
    aside: Tensor = None,
    begins: gl.tuple = None,
    ends: gl.tuple = None,
) -> tuple[Tensor, Tensor, gl.tuple]:
    """`g` before the window, the running `da`, and each thread's parts of db, ddrive and ddt."""
    tape, rate, staged, slot = window
    db, ddrive, ddt = (), (), ()
    steps: gl.constexpr = plan.tiles.steps
    for t in gl.static_range(steps - 1, -1, -1):
        decay, remains = tape[t]
        g = pooled.loaded(g, grad_pool, aside, ends, t, program, plan)
        g += per_state(staged.c, 0, t, plan) * per_channel(staged.dy, 0, t, plan)
        db = (dot_own_channels(g, per_channel(staged.drive, slot, t, plan), plan),) + db
        ddrive = (dot_own_states(g, per_state(staged.b, slot, t, plan), plan),) + ddrive
        dexponent = g * remains
        da += dexponent * per_channel(staged.dt, slot, t, plan)
        g *= decay
        pooled.store(g, grad_pool, begins, t, program, plan)
        g = restarted(g, restarts, restarting, t)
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
        dy=staging.allocate(1, steps, plan.tiles.channels),
        b=staging.allocate(slots, steps, plan.tiles.states),
        c=staging.allocate(1, steps, plan.tiles.states),
        dt_slope=staging.allocate(slots, steps, plan.tiles.channels),
        dz_over_y=staging.allocate(1, steps, plan.tiles.channels),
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
def _stage_inputs(
    staged: Staged,
    slot: Tensor,
    fetched: gl.tuple,
    bias: Tensor,
    mask: Tensor,
    program: Program,
    start: Tensor,
    plan: gl.constexpr,
) -> None:
    x, b, delta, live = fetched
    x = masked(x, mask, live, plan)
    dt, slope = step_size(delta, bias, program, start, plan)
    dt = masked(dt, mask, live, plan)
    if plan.softplus:
        staging.put(staged.dt_slope, slot, slope)
    staging.put(staged.x, slot, x)
    staging.put(staged.dt, slot, dt)
    staging.put(staged.drive, slot, dt * x)
    staging.put(staged.b, slot, masked(b, mask, live, plan))


@gluon.jit
def _stage_readout(
    staged: Staged, fetched: gl.tuple, z: Tensor, mask: Tensor, plan: gl.constexpr
) -> None:
    dy, c, gate, live = fetched
    dy = dy.to(gl.float32)
    if z is not None:
        gate = gate.to(gl.float32)
        opening = sigmoid(gate)
        staging.put(staged.dz_over_y, 0, dy * opening * (1.0 + gate * (1.0 - opening)))
        dy *= gate * opening
    staging.put(staged.dy, 0, masked(dy, mask, live, plan))
    staging.put(staged.c, 0, masked(c, mask, live, plan))
