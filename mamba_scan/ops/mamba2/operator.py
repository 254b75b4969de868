"""The record that describes this operator to the rest of the package."""

from jax import Array

from mamba_scan.core.operator import Kernels, Operator, Splitting
from mamba_scan.ops.mamba2 import reference, samples, xla
from mamba_scan.ops.mamba2.checks import canonical
from mamba_scan.ops.mamba2.cpu.tiles import Mamba2CpuTiles
from mamba_scan.ops.mamba2.gpu.tiles import Mamba2GpuTiles
from mamba_scan.ops.mamba2.operands import (
    AXES,
    CHUNK,
    Mode,
    Operands,
    checkpoint_dtype,
    state_type,
)
from mamba_scan.targets.numerics import decayed


def _log_decay(v: Operands, mode: Mode) -> Array:
    return v.log_decay.sum(-2)


def _decayed(v: Operands, state: Array, log_decay: Array) -> Array:
    return decayed(state, log_decay[..., None, :, None])


MAMBA2 = Operator(
    name="mamba2",
    functions=("compute_mamba2_scan", "mamba2_step"),
    shape="BLHPS",
    axes=AXES,
    operands=Operands,
    also_optional=("delta_bias",),
    mode=Mode,
    canonical=canonical,
    state_type=state_type,
    state_axes="S, H, P",
    chunk=CHUNK,
    checkpoint_dtype=checkpoint_dtype,
    reference=reference.forward,
    xla_forward=xla.forward,
    xla_backward=xla.backward,
    kernels=(
        Kernels(Mamba2GpuTiles, "mamba_scan.ops.mamba2.gpu.launches"),
        Kernels(Mamba2CpuTiles, "mamba_scan.ops.mamba2.cpu.launches"),
    ),
    splitting=Splitting(_log_decay, _decayed),
    options=("z", "delta_bias", "groups", "delta_softplus", "delta_limit", "a_per_step"),
    draw=samples.draw,
    usual_shape=(1, 2048, 24, 64, 128),
    ragged_shape=(2, 141, 6, 10, 12),
    extra_epsilons=(2, 4),
)
