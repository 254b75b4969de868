"""What the backward keeps of its inputs in shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.ops.mamba1.gpu import staging
from mamba_scan.ops.mamba1.gpu.program import (
    Program,
)
from mamba_scan.ops.mamba1.gpu.recurrence import step_size
from mamba_scan.ops.mamba1.gpu.windows import (
    masked,
)
from mamba_scan.targets.gpu.functions import sigmoid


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
def allocate_staged(slots: gl.constexpr, plan: gl.constexpr) -> Staged:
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
def stage_inputs(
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
def stage_readout(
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
