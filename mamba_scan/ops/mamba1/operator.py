"""The record that describes this operator to the rest of the package."""

from jax import Array

from mamba_scan.core.operator import Kernels, Operator, Splitting
from mamba_scan.ops.mamba1 import reference, samples, xla
from mamba_scan.ops.mamba1.checks import canonical
from mamba_scan.ops.mamba1.cpu.tiles import CpuTiles
from mamba_scan.ops.mamba1.gpu.tiles import GpuTiles
from mamba_scan.ops.mamba1.operands import AXES, CHUNK, Mode, Operands, state_type, step_size
from mamba_scan.ops.mamba1.tpu.tiles import TpuTiles
from mamba_scan.targets.numerics import decayed, finite


def _elapsed(v: Operands, mode: Mode) -> Array:
    return step_size(v, mode).sum(-2)


def _decayed(v: Operands, state: Array, elapsed: Array) -> Array:
    return decayed(state, elapsed[..., None, :] * finite(v.a))


MAMBA1 = Operator(
    name="mamba1",
    functions=("compute_mamba_scan", "mamba_step"),
    shape="BLDS",
    axes=AXES,
    operands=Operands,
    mode=Mode,
    canonical=canonical,
    state_type=state_type,
    state_axes="S, D",
    chunk=CHUNK,
    reference=reference.forward,
    xla_forward=xla.forward,
    xla_backward=xla.backward,
    kernels=(
        Kernels(GpuTiles, "mamba_scan.ops.mamba1.gpu.launches"),
        Kernels(TpuTiles, "mamba_scan.ops.mamba1.tpu.launches", takes_slots=False),
        Kernels(CpuTiles, "mamba_scan.ops.mamba1.cpu.launches"),
    ),
    splitting=Splitting(_elapsed, _decayed),
    options=("z", "delta_bias", "groups", "delta_softplus"),
    draw=samples.draw,
    usual_shape=(1, 2048, 1536, 16),
    ragged_shape=(2, 45, 76, 12),
)
