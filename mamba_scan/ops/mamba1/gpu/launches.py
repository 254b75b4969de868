"""Turns a forward or a backward into kernel launches, and adds up their partial sums."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from mamba_scan._rounding import ceil_div
from mamba_scan.core.arrays import FLAGS, as_gradients, from_gradients, present, sum_by_group
from mamba_scan.core.operator import Results, Upstream
from mamba_scan.ops.mamba1.gpu.backward_kernel import mamba_scan_backward
from mamba_scan.ops.mamba1.gpu.forward_kernel import mamba_scan_forward
from mamba_scan.ops.mamba1.gpu.plan import Plan
from mamba_scan.ops.mamba1.gpu.split import mamba_scan_summary
from mamba_scan.ops.mamba1.gpu.tiles import GpuTiles
from mamba_scan.ops.mamba1.operands import CHUNK, Mode, Operands
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.targets.gpu.launch import Launch, launch
from mamba_scan.tiles import Device


def forward(v: Operands, mode: Mode, tiles: GpuTiles, device: Device) -> Results:
    grid = _Grid(Plan.of("forward", v, mode, tiles), v, device)
    types = MAMBA1.result_types(v, mode)
    inputs = grid.operands | grid.summaries(source=v.x, projection=v.b)
    types["y"] = grid.by_state_block(v.x)
    if mode.step:
        types["initial_state"] = types.pop("final_state")
    outputs = grid.run(mamba_scan_forward, inputs, types)
    if mode.step:
        outputs["final_state"] = outputs.pop("initial_state")
    return Results(**outputs | {"y": outputs["y"].sum(1).astype(v.x.dtype)})


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: GpuTiles, device: Device
) -> Operands:
    grid = _Grid(plan := Plan.of("backward", v, mode, tiles), v, device)
    batch, length, channels = v.x.shape
    gate = {} if v.z is None else {"z": v.z}
    inputs = grid.operands | grid.summaries(source=upstream.grad_y, projection=v.c, **gate)
    inputs |= present(upstream)

    def partial_sums(name: str, kind: ShapeDtypeStruct) -> ShapeDtypeStruct:
        """Axis 1 of each is to be summed."""
        if name in ("x", "delta", "z"):
            return grid.by_state_block(kind)
        if name in ("b", "c"):
            return _float32(batch, plan.channel_blocks, length, plan.states)
        if name in ("d", "delta_bias"):
            return _float32(batch, grid.spans * plan.state_blocks, channels)
        return _float32(batch, grid.spans if name == "a" else 1, plan.states, channels)

    def total(name: str, parts: Array) -> Array:
        if name in ("b", "c"):
            return sum_by_group(parts, types[name].shape[-2])
        return parts.sum(1).astype(types[name].dtype)

    types = MAMBA1.gradient_types(v)
    outputs = {name: partial_sums(name, kind) for name, kind in types.items()}
    parts = from_gradients(grid.run(mamba_scan_backward, inputs, as_gradients(outputs)))
    return Operands(**{name: total(name, value) for name, value in parts.items()})


class _Grid:
    """The programs of one direction."""

    def __init__(self, plan: Plan, v: Operands, device: Device) -> None:
        self.plan, self.device = plan, device
        self.batch, length, _ = v.x.shape
        self.extent = length, plan.span_length(self.batch, length, device.cores)
        self.spans = ceil_div(length, self.extent[1])
        self.operands = {
            name: _pack_bits(value, plan.reverse) if name in FLAGS else value
            for name, value in present(v).items()
        }

    def run(
        self, kernel: Any, inputs: dict[str, Array], outputs: dict[str, ShapeDtypeStruct]
    ) -> dict[str, Array]:
        programs, scalars = self.plan.programs(self.batch, self.spans), {"extent": self.extent}
        call = Launch(kernel, self.plan, programs, self.plan.tiles.warps, scalars, inputs, outputs)
        return launch(call, self.device)

    def summaries(self, **inputs: Array) -> dict[str, Array]:
        if self.spans == 1:
            return {}
        shared = ("a", "delta", "delta_bias", *FLAGS)
        inputs |= {name: self.operands[name] for name in shared if name in self.operands}
        each = _float32(self.batch, self.spans, self.plan.states, self.plan.channels)
        return self.run(mamba_scan_summary, inputs, {"local": each, "decay": each})

    def by_state_block(self, like: Array | ShapeDtypeStruct) -> ShapeDtypeStruct:
        """One block of states writes the result itself; several write parts of it in float32."""
        blocks = self.plan.state_blocks
        shape = (self.batch, blocks, *like.shape[1:])
        return ShapeDtypeStruct(shape, like.dtype if blocks == 1 else jnp.float32)


def _float32(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _pack_bits(flags: Array, reverse: bool) -> Array:
    """[B, L] booleans as one word a chunk, in the order of the scan."""
    padded = jnp.pad(flags, ((0, 0), (0, -flags.shape[1] % CHUNK)))
    chunks = (jnp.flip(padded, 1) if reverse else padded).reshape(len(flags), -1, CHUNK)
    bits = jax.lax.broadcasted_iota(jnp.int32, chunks.shape, 2)
    return (chunks.astype(jnp.int32) << bits).sum(-1, dtype=jnp.int32)
