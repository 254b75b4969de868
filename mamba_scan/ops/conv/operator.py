"""The record that describes this operator to the rest of the package."""

import jax.numpy as jnp
from jax import Array

from mamba_scan.core.operator import Kernels, Operator, Splitting
from mamba_scan.ops.conv import reference, samples, xla
from mamba_scan.ops.conv.checks import canonical
from mamba_scan.ops.conv.cpu.tiles import ConvCpuTiles
from mamba_scan.ops.conv.gpu.tiles import ConvGpuTiles
from mamba_scan.ops.conv.operands import AXES, Mode, Operands, state_type


def _live_steps(v: Operands, mode: Mode) -> Array:
    live = jnp.ones_like(v.x, bool, v.x.shape[:-1]) if v.mask is None else v.mask
    return live.sum(-1, dtype=jnp.int32)


def _pushed_back(v: Operands, state: Array, steps: Array) -> Array:
    rows = steps[..., None, None] + jnp.arange(v.taps - 1)[:, None]
    return jnp.take_along_axis(state, rows, -2, mode="fill", fill_value=0)


CONV = Operator(
    name="conv",
    functions=("causal_conv1d", "causal_conv1d_step"),
    shape="BLDW",
    axes=AXES,
    operands=Operands,
    mode=Mode,
    canonical=canonical,
    state_type=state_type,
    state_axes="W - 1, D",
    chunk=None,
    reference=reference.forward,
    xla_forward=xla.forward,
    xla_backward=xla.backward,
    kernels=(
        Kernels(ConvGpuTiles, "mamba_scan.ops.conv.gpu.launches"),
        Kernels(ConvCpuTiles, "mamba_scan.ops.conv.cpu.launches"),
    ),
    splitting=Splitting(_live_steps, _pushed_back),
    options=("bias", "activation"),
    draw=samples.draw,
    usual_shape=(1, 2048, 1536, 4),
    ragged_shape=(2, 45, 76, 4),
)
