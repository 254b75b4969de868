"""Turns a forward or a backward into a call of a kernel."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, as_gradients, from_gradients, present, sum_by_group
from mamba_scan.core.operator import Results, Upstream, gradient_types
from mamba_scan.ops.mamba2.cpu.plan import Plan
from mamba_scan.ops.mamba2.cpu.task import Fixed
from mamba_scan.ops.mamba2.cpu.tiles import Mamba2CpuTiles
from mamba_scan.ops.mamba2.operands import AXES, Mode, Operands
from mamba_scan.ops.mamba2.operator import MAMBA2
from mamba_scan.targets.cpu import LANES, machine
from mamba_scan.targets.cpu.launch import buffers, launch
from mamba_scan.tiles import Device


def forward(v: Operands, mode: Mode, tiles: Mamba2CpuTiles, device: Device) -> Results:
    kernel = "step" if mode.step else "forward"
    return Results(**_run(kernel, present(v), MAMBA2.result_types(v, mode), mode, tiles))


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: Mamba2CpuTiles, device: Device
) -> Operands:
    types = as_gradients(gradient_types(AXES, v))
    found = _run("backward", present(v) | present(upstream), types, mode, tiles)
    dv = Operands(**from_gradients(found))
    return dv._replace(b=sum_by_group(dv.b, v.b.shape[-2]), c=sum_by_group(dv.c, v.c.shape[-2]))


def _run(
    kernel: str, inputs: Arrays, outputs: dict[str, Any], mode: Mode, tiles: Mamba2CpuTiles
) -> Arrays:
    """The kernel sees each part of a wide head as a head of its own."""
    *_, heads, head_size = inputs["x"].shape
    parts = tiles.head_parts(head_size)

    def split(name: str, value: Array) -> Array:
        if MAMBA2.axes_of(name).endswith("p"):
            return value.reshape(*value.shape[:-2], heads * parts, head_size // parts)
        return jnp.repeat(value, parts, -1) if MAMBA2.axes_of(name) == "ld" else value

    def join(name: str, value: Array) -> Array:
        if MAMBA2.axes_of(name) == "ld":
            return value.reshape(*value.shape[:-1], heads, parts).sum(-1)
        return value.reshape(outputs[name].shape) if MAMBA2.axes_of(name).endswith("p") else value

    inputs = {name: split(name, value) for name, value in inputs.items()}
    fixed = Fixed(
        tiles,
        states=inputs["b"].shape[-1],
        head_size=head_size // parts,
        b_groups=inputs["b"].shape[-2],
        c_groups=inputs["c"].shape[-2],
        shared_skip="d" in inputs and len(inputs["d"]) == 1,
        reverse=mode.reverse,
        lanes=LANES[machine.host().family],
    )
    plan = Plan(f"mamba2_{kernel}", buffers(inputs), buffers(outputs), fixed)
    results = launch(plan, inputs, outputs, {"final_state": "initial_state"} if mode.step else None)
    return {name: join(name, value) for name, value in results.items()}
