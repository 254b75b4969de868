"""The backward kernel.

Chunks are taken last first, with all that drives the state in shared memory. A first sweep from
the checkpoint finds the state that enters each window of the chunk. Then each window, last first,
is replayed onto a tape in registers, and the state's gradient `g` walks back along that tape. As a
window's slot in shared memory falls free, the window one chunk earlier takes it.

Sums over other programs' channels or states are written as partial sums, never with atomics.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1.gpu import pooled, split, staging
from mamba_scan.ops.mamba1.gpu.backward_staging import allocate_staged, stage_inputs, stage_readout
from mamba_scan.ops.mamba1.gpu.layouts import by_channel, patch
from mamba_scan.ops.mamba1.gpu.patches import (
    checkpoint_index,
    load_patch,
    load_rate,
    load_skip,
    load_weight,
    store_patch,
    store_weight_gradient,
)
from mamba_scan.ops.mamba1.gpu.pooled import Edges
from mamba_scan.ops.mamba1.gpu.program import CHUNK, Program, locate, span_index
from mamba_scan.ops.mamba1.gpu.sums import receive, send
from mamba_scan.ops.mamba1.gpu.tape import replay, sweep, walk_back
from mamba_scan.ops.mamba1.gpu.windows import (
    fetch,
    load_flags,
    masked,
    store_channels,
    store_states,
    within_sequence,
)
from mamba_scan.targets.gpu.functions import LN_2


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
    at_once: gl.constexpr = plan.tiles.exchanges_at_once
    program = locate(extent, plan)
    rate = load_rate(a, program, plan)
    skip = None if d is None else load_skip(d, program, plan)
    bias = None if delta_bias is None else load_weight(delta_bias, "delta_bias", program, plan)
    staged = allocate_staged(slots, plan)
    # The last window's state never leaves the registers, so its slot holds the next checkpoint.
    entering = staging.allocate_states(slots, plan)

    start = (program.end - 1) // steps * steps
    last_chunk = start // CHUNK * CHUNK
    checkpoint = _checkpoint(checkpoints, initial_state, program, last_chunk, plan)
    entering.index(slots - 1).store(checkpoint)
    for i in range(slots):
        # Slots past the end of the sequence start out with the chunk before.
        first = last_chunk + i * steps
        first = gl.where(first < program.end, first, first - CHUNK)
        inputs = fetch(x, b, plan.b_groups, delta, mask, program, first, plan)
        stage_inputs(staged, i, inputs, bias, mask, program, first, plan)
    readout = fetch(grad_y, c, plan.c_groups, z, mask, program, start, plan)
    stage_readout(staged, readout, z, mask, plan)

    g = split.entering(grad_final_state, local, decay, program, plan)
    da = gl.zeros_like(rate)
    dd = gl.full([steps, plan.tiles.channels], 0.0, gl.float32, by_channel(plan))
    dbias = gl.zeros_like(dd)
    while start >= program.begin:
        chunk, last_slot = start & -CHUNK, (start & (CHUNK - 1)) // steps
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
                h = sweep(h, rate, staged, i, None, 0, program, plan, pool, begins)
            else:
                h = sweep(
                    h, rate, staged, i, restarts, chunk_restarting >> i * steps, program, plan
                )
        entering.index(slots - 1).store(checkpoint)

        while start >= chunk:
            slot = (start & (CHUNK - 1)) // steps
            live, restarting = chunk_live >> slot * steps, chunk_restarting >> slot * steps
            beginning, ending = chunk_loading >> slot * steps, chunk_storing >> slot * steps

            if pool is not None and pooled.any_edge(beginning, plan):
                begins = Edges(loads, beginning, start)
                replayed = replay(h, rate, staged, slot, None, 0, program, plan, pool, begins)
            else:
                replayed = replay(h, rate, staged, slot, restarts, restarting, program, plan)
            tape, dc_parts, y_parts = replayed
            dc_sent = send(dc_parts, plan)
            y_sent = send(y_parts, plan) if at_once and z is not None else None
            dc = receive(dc_sent, plan)
            # From here, these loads have the whole walk back in which to arrive.
            inputs = fetch(x, b, plan.b_groups, delta, mask, program, start - CHUNK, plan)
            readout = fetch(grad_y, c, plan.c_groups, z, mask, program, start - steps, plan)
            store_states(grad_c, masked(dc, mask, live, plan), program, start, plan)
            if z is not None:
                y = receive(y_sent if at_once else send(y_parts, plan), plan)
                if d is not None:
                    y += skip * staging.get(staged.x, slot, dd)
                dz = y * staging.get(staged.dz_over_y, 0, dd)
                store_channels(grad_z, masked(dz, mask, live, plan), program, start, plan)

            window = tape, rate, staged, slot
            if pool is not None and pooled.any_edge(beginning | ending, plan):
                begins, ends = Edges(loads, beginning, start), Edges(stores, ending, start)
                g, da, parts = walk_back(
                    g, da, window, loading, beginning, program, plan, grad_pool, aside, begins, ends
                )
            else:
                g, da, parts = walk_back(g, da, window, restarts, restarting, program, plan)
            db_parts, ddrive_parts, ddt_parts = parts
            db_sent = send(db_parts, plan)
            pair_sent = send(ddrive_parts, plan, ddt_parts) if at_once else None
            x_now, dt = staging.get(staged.x, slot, dd), staging.get(staged.dt, slot, dd)
            dy = staging.get(staged.dy, 0, dd)
            slope = staging.get(staged.dt_slope, slot, dd) if plan.softplus else 1.0
            db = receive(db_sent, plan)
            store_states(grad_b, masked(db, mask, live, plan), program, start, plan)

            ddrive, ddt = receive(
                pair_sent if at_once else send(ddrive_parts, plan, ddt_parts), plan
            )
            dx, ddelta = ddrive * dt, (ddrive * x_now + ddt * LN_2) * slope
            if d is not None:
                dx += dy * skip
                dd += dy * x_now
            ddelta = masked(ddelta, mask, live, plan)
            if delta_bias is not None:
                dbias += within_sequence(ddelta, program, start, plan)
            store_channels(grad_x, masked(dx, mask, live, plan), program, start, plan)
            store_channels(grad_delta, ddelta, program, start, plan)
            # Without a branch, the assembler moves this up to the loads, and waits for them there.
            if start > program.begin:
                stage_inputs(staged, slot, inputs, bias, mask, program, start - CHUNK, plan)
                stage_readout(staged, readout, z, mask, plan)
            h = entering.index(gl.maximum(slot - 1, 0)).load(patch(plan))
            start -= steps

    store_patch(grad_a, span_index(program), da, program, plan)
    if d is not None:
        store_weight_gradient(grad_d, gl.where(program.state_block == 0, dd, 0.0), program, plan)
    if delta_bias is not None:
        store_weight_gradient(grad_delta_bias, dbias, program, plan)
    if initial_state is not None:
        if program.begin == 0:
            store_patch(grad_initial_state, program.row, g, program, plan)


@gluon.jit
def _checkpoint(
    checkpoints: Tensor, initial_state: Tensor, program: Program, chunk: Tensor, plan: gl.constexpr
) -> Tensor:
    if chunk > 0:
        state = load_patch(checkpoints, checkpoint_index(program, chunk, plan), program, plan)
    else:
        state = load_patch(initial_state, program.row, program, plan)
    return state
