"""The `"pallas"` back end: kernels for TPUs."""

import jax
import jax.numpy as jnp

from mamba_scan._operands import (
    Mode,
    Operands,
    Results,
    as_gradients,
    from_gradients,
    gradient_types,
    present,
    result_types,
)
from mamba_scan.backends._shared import sum_by_group
from mamba_scan.backends._unavailable import Unavailable
from mamba_scan.backends.tpu import bands
from mamba_scan.backends.tpu.backward_kernel import backward_kernel, backward_scratch
from mamba_scan.backends.tpu.forward_kernel import forward_kernel, forward_scratch
from mamba_scan.backends.tpu.grid import Grid
from mamba_scan.tiles import Device, TpuTiles

PLATFORM = "tpu"
INTERPRET: object = False
"""For `pallas_call`."""


def probe() -> Device:
    device = jax.sharding.get_abstract_mesh().abstract_device
    try:
        device = device or jax.local_devices(backend="tpu")[0]
    except RuntimeError:
        raise Unavailable("JAX finds no TPU to compile for.") from None
    return Device("pallas", device.device_kind, "tpu", device.num_cores)


def forward(v: Operands, mode: Mode, tiles: TpuTiles, device: Device) -> Results:
    if count := bands.to_fold(v):
        folded = forward(bands.fold_operands(v, count), mode, tiles, device)
        return jax.tree.map(lambda value: bands.unfold(value, count), folded)
    grid, types = Grid(v, mode, tiles, device, backward=False), result_types(v, mode)
    outputs = grid.run(forward_kernel, forward_scratch(grid), present(v), types, INTERPRET)
    return Results(**outputs)


def backward(
    v: Operands, upstream: Results, mode: Mode, tiles: TpuTiles, device: Device
) -> Operands:
    if count := bands.to_fold(v):
        folded = jax.tree.map(lambda value: bands.fold(value, count), upstream)
        dv = backward(bands.fold_operands(v, count), folded, mode, tiles, device)
        return bands.unfold_gradients(dv, v, count)
    grid = Grid(v, mode, tiles, device, backward=True)
    types = as_gradients(gradient_types(v))
    inputs = present(v) | present(upstream)
    if not mode.reverse:
        inputs["earlier_checkpoint"] = jnp.asarray(upstream.checkpoints)
    outputs = grid.run(backward_kernel, backward_scratch(grid), inputs, types, INTERPRET)
    dv = from_gradients(outputs)
    live = True if v.mask is None else v.mask[:, :, None, None]
    return dv._replace(
        b=jnp.where(live, sum_by_group(dv.b, v.b.shape[-2]), 0),
        c=jnp.where(live, sum_by_group(dv.c, v.c.shape[-2]), 0),
    )
