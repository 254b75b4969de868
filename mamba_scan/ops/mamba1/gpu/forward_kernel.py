"""The forward kernel.

Each thread keeps a patch of the state in registers and walks time in order. Inputs are fetched one
window ahead once, and broadcast from shared memory. The sum over states that belong to
other threads waits for the end of the window.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1.gpu import pooled, split, staging
from mamba_scan.ops.mamba1.gpu.patches import (
    checkpoint_index,
    load_patch,
    load_rate,
    load_skip,
    load_weight,
    store_patch,
)
from mamba_scan.ops.mamba1.gpu.pooled import Edges
from mamba_scan.ops.mamba1.gpu.program import (
    CHUNK,
    Program,
    locate,
)
from mamba_scan.ops.mamba1.gpu.recurrence import advanced, step_size
from mamba_scan.ops.mamba1.gpu.staging import per_channel, per_state
from mamba_scan.ops.mamba1.gpu.sums import dot_own_states, receive, send
from mamba_scan.ops.mamba1.gpu.windows import (
    fetch,
    load_flags,
    masked,
    store_channels,
)
from mamba_scan.targets.gpu.functions import sigmoid


@gluon.jit
def mamba_scan_forward(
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
    aside: Tensor,
    local: Tensor,
    decay: Tensor,
    extent: gl.tuple,
    y: Tensor,
    final_state: Tensor,
    checkpoints: Tensor,
    plan: gl.constexpr,
) -> None:
    steps: gl.constexpr = plan.tiles.steps
    program = locate(extent, plan)
    rate = load_rate(a, program, plan)
    skip = None if d is None else load_skip(d, program, plan)
    bias = None if delta_bias is None else load_weight(delta_bias, "delta_bias", program, plan)
    dts = staging.allocate(1, steps, plan.tiles.channels)
    drives = staging.allocate(1, steps, plan.tiles.channels)
    bs = staging.allocate(1, steps, plan.tiles.states)
    cs = staging.allocate(1, steps, plan.tiles.states)

    inputs = fetch(x, b, plan.b_groups, delta, mask, program, program.begin, plan)
    readout = fetch(None, c, plan.c_groups, z, restarts, program, program.begin, plan)
    beginning = load_flags(loading, program, program.begin, plan)
    ending = load_flags(storing, program, program.begin, plan)
    h = split.entering(initial_state, local, decay, program, plan)
    if plan.in_place and pool is not None:
        entry = gl.load(loads + program.row).to(gl.int64)
        if entry >= 0:
            h = load_patch(pool, entry, program, plan)
    for start in range(program.begin, program.end, steps):
        if checkpoints is not None:
            if (start % CHUNK == 0) & (start > 0):
                store_patch(checkpoints, checkpoint_index(program, start, plan), h, program, plan)

        x_now, b_now, delta_now, live = inputs
        c_now, z_now, restarting = readout[1:]
        x_now = masked(x_now, mask, live, plan)
        dt = masked(step_size(delta_now, bias, program, start, plan)[0], mask, live, plan)
        staging.put(dts, 0, dt)
        staging.put(drives, 0, dt * x_now)
        staging.put(bs, 0, masked(b_now, mask, live, plan))
        staging.put(cs, 0, c_now.to(gl.float32))
        inputs = fetch(x, b, plan.b_groups, delta, mask, program, start + steps, plan)
        readout = fetch(None, c, plan.c_groups, z, restarts, program, start + steps, plan)
        begins_now, ends_now = beginning, ending
        beginning = load_flags(loading, program, start + steps, plan)
        ending = load_flags(storing, program, start + steps, plan)

        staged = dts, drives, bs, cs
        if loading is not None and pooled.any_edge(begins_now | ends_now, plan):
            begins, ends = Edges(loads, begins_now, start), Edges(stores, ends_now, start)
            h, parts = _walk(h, rate, staged, None, 0, program, plan, pool, aside, begins, ends)
        else:
            h, parts = _walk(h, rate, staged, restarts, restarting, program, plan)

        y_now = receive(send(parts, plan), plan)
        if d is not None:
            y_now += skip * x_now
        if z is not None:
            y_now *= z_now.to(gl.float32) * sigmoid(z_now.to(gl.float32))
        store_channels(y, masked(y_now, mask, live, plan), program, start, plan)

    if plan.in_place and pool is not None:
        if entry >= 0:
            store_patch(pool, entry, h, program, plan)
    elif plan.in_place:
        store_patch(initial_state, program.row, h, program, plan)
    elif final_state is not None:
        if program.span == program.spans - 1:
            store_patch(final_state, program.row, h, program, plan)


@gluon.jit
def _walk(
    h: Tensor,
    rate: Tensor,
    staged: gl.tuple,
    restarts: Tensor,
    restarting: Tensor,
    program: Program,
    plan: gl.constexpr,
    pool: Tensor = None,
    aside: Tensor = None,
    begins: gl.tuple = None,
    ends: gl.tuple = None,
) -> tuple[Tensor, gl.tuple]:
    """The state after a window, and each thread's parts of y."""
    dts, drives, bs, cs = staged
    parts = ()
    steps: gl.constexpr = plan.tiles.steps
    for t in gl.static_range(steps):
        h = pooled.loaded(h, pool, aside, begins, t, program, plan)
        kept = gl.exp2(per_channel(dts, 0, t, plan) * rate)
        added = per_state(bs, 0, t, plan) * per_channel(drives, 0, t, plan)
        h = advanced(h, kept, added, restarts, restarting, t)
        parts += (dot_own_states(h, per_state(cs, 0, t, plan), plan),)
        pooled.store(h, pool, ends, t, program, plan)
    return h, parts
