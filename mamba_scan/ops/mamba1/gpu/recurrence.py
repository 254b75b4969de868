"""The arithmetic that all three kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1.gpu.program import Program
from mamba_scan.ops.mamba1.gpu.windows import (
    within_sequence,
)
from mamba_scan.targets.gpu.functions import softplus, softplus_slope


@gluon.jit
def step_size(
    delta: Tensor, bias: Tensor, program: Program, start: Tensor, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    """dt, which is zero past the sequence's end, and its slope with respect to `delta`."""
    dt = delta.to(gl.float32)
    if bias is not None:
        dt += bias
    slope = softplus_slope(dt) if plan.softplus else 1.0
    if plan.softplus:
        dt = softplus(dt)
    if plan.softplus or bias is not None:
        dt = within_sequence(dt, program, start, plan)
    return dt, slope


@gluon.jit
def advanced(
    state: Tensor,
    decay: Tensor,
    added: Tensor,
    restarts: Tensor,
    restarting: Tensor,
    t: gl.constexpr,
) -> Tensor:
    """decay * state + added, or just the latter at a restart, which costs only a predicate."""
    state = gl.fma(decay, state, added)
    if restarts is not None:
        state = gl.where((restarting >> t) & 1 != 0, added, state)
    return state


@gluon.jit
def restarted(state: Tensor, restarts: Tensor, restarting: Tensor, t: gl.constexpr) -> Tensor:
    """Selected, not multiplied, so that a NaN stays in its document."""
    if restarts is not None:
        state = gl.where((restarting >> t) & 1 != 0, 0.0, state)
    return state
