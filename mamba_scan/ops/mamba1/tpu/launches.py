"""Turns a forward or a backward into a call of a kernel."""

import jax
import jax.numpy as jnp

from mamba_scan.core.arrays import as_gradients, from_gradients, present, sum_by_group
from mamba_scan.core.operator import Results, Upstream
from mamba_scan.ops.mamba1.operands import Mode, Operands
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.ops.mamba1.tpu import bands
from mamba_scan.ops.mamba1.tpu.backward_kernel import backward_kernel, backward_scratch
from mamba_scan.ops.mamba1.tpu.forward_kernel import forward_kernel, forward_scratch
from mamba_scan.ops.mamba1.tpu.grid import Grid
from mamba_scan.ops.mamba1.tpu.tiles import TpuTiles
from mamba_scan.targets import tpu
from mamba_scan.tiles import Device


def forward(v: Operands, mode: Mode, tiles: TpuTiles, device: Device) -> Results:
    if count := bands.to_fold(v):
        folded = forward(bands.fold_operands(v, count), mode, tiles, device)
        return jax.tree.map(lambda value: bands.unfold(value, count), folded)
    grid, types = Grid(v, mode, tiles, device, backward=False), MAMBA1.result_types(v, mode)
    outputs = grid.run(forward_kernel, forward_scratch(grid), present(v), types, tpu.INTERPRET)
    return Results(**outputs)


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: TpuTiles, device: Device
) -> Operands:
    if count := bands.to_fold(v):
        folded = jax.tree.map(lambda value: bands.fold(value, count), upstream)
        dv = backward(bands.fold_operands(v, count), folded, mode, tiles, device)
        return bands.unfold_gradients(dv, v, count)
    grid = Grid(v, mode, tiles, device, backward=True)
    types = as_gradients(MAMBA1.gradient_types(v))
    inputs = present(v) | present(upstream)
    if not mode.reverse:
        inputs["earlier_checkpoint"] = jnp.asarray(upstream.checkpoints)
    outputs = grid.run(backward_kernel, backward_scratch(grid), inputs, types, tpu.INTERPRET)
    dv = Operands(**from_gradients(outputs))
    live = True if v.mask is None else v.mask[:, :, None, None]
    return dv._replace(
        b=jnp.where(live, sum_by_group(dv.b, v.b.shape[-2]), 0),
        c=jnp.where(live, sum_by_group(dv.c, v.c.shape[-2]), 0),
    )
