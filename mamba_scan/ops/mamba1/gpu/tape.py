"""The backward's three passes through a window, all of them in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1.gpu import pooled
from mamba_scan.ops.mamba1.gpu.backward_staging import Staged
from mamba_scan.ops.mamba1.gpu.program import (
    Program,
)
from mamba_scan.ops.mamba1.gpu.recurrence import advanced, restarted
from mamba_scan.ops.mamba1.gpu.staging import per_channel, per_state
from mamba_scan.ops.mamba1.gpu.sums import dot_own_channels, dot_own_states


@gluon.jit
def sweep(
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
def replay(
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
def walk_back(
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
