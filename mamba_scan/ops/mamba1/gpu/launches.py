"""Turns a forward or a backward into kernel launches, and adds up their partial sums."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from mamba_scan._rounding import ceil_div
from mamba_scan.core.arrays import Arrays, as_gradients, from_gradients, present, sum_by_group
from mamba_scan.core.operator import Results, Upstream
from mamba_scan.ops.mamba1.gpu.backward_kernel import mamba_scan_backward
from mamba_scan.ops.mamba1.gpu.forward_kernel import mamba_scan_forward
from mamba_scan.ops.mamba1.gpu.plan import Plan
from mamba_scan.ops.mamba1.gpu.pooled import SET_ASIDE
from mamba_scan.ops.mamba1.gpu.split import mamba_scan_summary
from mamba_scan.ops.mamba1.gpu.tiles import GpuTiles
from mamba_scan.ops.mamba1.operands import CHUNK, Mode, Operands
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.targets.gpu.launch import Launch, launch
from mamba_scan.tiles import Device


def forward(v: Operands, mode: Mode, tiles: GpuTiles, device: Device) -> Results:
    grid = _Grid(Plan.of("forward", v, mode, tiles), v, device)
    types = MAMBA1.result_types(v, mode)
    inputs = grid.inputs(v.pool, source=v.x, projection=v.b)
    types["y"] = grid.by_state_block(v.x)
    if overwrites := mode.step and v.pool is None:
        types["initial_state"] = types.pop("final_state")
    outputs = grid.run(mamba_scan_forward, inputs, types, tiles)
    if overwrites:
        outputs["final_state"] = outputs.pop("initial_state")
    return Results(**outputs | {"y": outputs["y"].sum(1).astype(v.x.dtype)})


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: GpuTiles, device: Device
) -> Operands:
    grid = _Grid(plan := Plan.of("backward", v, mode, tiles), v, device)
    batch, length, channels = v.x.shape
    gate = {} if v.z is None else {"z": v.z}
    inputs = grid.inputs(upstream.grad_pool, source=upstream.grad_y, projection=v.c, **gate)
    inputs |= present(upstream)

    def partial_sums(name: str, kind: ShapeDtypeStruct) -> ShapeDtypeStruct:
        """Axis 1 of each is to be summed, but for the pool's."""
        if name == "pool":
            return kind
        if name in ("x", "delta", "z"):
            return grid.by_state_block(kind)
        if name in ("b", "c"):
            return _float32(batch, plan.channel_blocks, length, plan.states)
        if name in ("d", "delta_bias"):
            return _float32(batch, grid.spans * plan.state_blocks, channels)
        return _float32(batch, grid.spans if name == "a" else 1, plan.states, channels)

    def total(name: str, parts: Array) -> Array:
        if name == "pool":
            return parts
        if name in ("b", "c"):
            return sum_by_group(parts, types[name].shape[-2])
        return parts.sum(1).astype(types[name].dtype)

    types = MAMBA1.gradient_types(v)
    outputs = {name: partial_sums(name, kind) for name, kind in types.items()}
    parts = from_gradients(grid.run(mamba_scan_backward, inputs, as_gradients(outputs), tiles))
    return Operands(**{name: total(name, value) for name, value in parts.items()})


class _Grid:
    """The programs of one direction."""

    def __init__(self, plan: Plan, v: Operands, device: Device) -> None:
        self.plan, self.device = plan, device
        self.batch, length, _ = v.x.shape
        self.extent = length, plan.span_length(self.batch, length, device.cores)
        self.spans = ceil_div(length, self.extent[1])
        self.operands = present(v) | _flags(v, plan)
        if v.pool is not None:
            del self.operands["restarts"]

    def run(
        self, kernel: Any, inputs: Arrays, outputs: dict[str, ShapeDtypeStruct], tiles: GpuTiles
    ) -> Arrays:
        plan = replace(self.plan, tiles=tiles)
        programs, scalars = plan.programs(self.batch, self.spans), {"extent": self.extent}
        # With a thin patch the assembler saves registers for warps that these calls lack, and so
        # loads too late. Given a budget, it uses it. A tape or a pool needs more than this one.
        light = tiles.is_thin and kernel is not mamba_scan_backward and "pool" not in inputs
        options = {"maxnreg": 128} if light else {}
        call = Launch(kernel, plan, programs, tiles.warps, scalars, inputs, outputs, options)
        return launch(call, self.device)

    def inputs(self, overwritten: Array | None, **summarised: Array) -> Arrays:
        """The operands, and what joins the spans. `overwritten` is the pool or its gradient."""
        operands = dict(self.operands)
        if self.spans == 1:
            return operands
        shared = ("a", "delta", "delta_bias", "mask", "restarts")
        summarised |= {name: operands[name] for name in shared if name in operands}
        if overwritten is not None:
            forward = self.plan.direction == "forward"
            reads, bits = ("loads", "loading") if forward else ("stores", "storing")
            operands[reads], aside = self._set_aside(overwritten, operands[reads], forward)
            operands["aside"] = summarised["aside"] = aside
            summarised |= {"restarts": operands["loading"], "reading": operands[bits]}
        each = _float32(self.batch, self.spans, self.plan.states, self.plan.channels)
        summaries, tiles = {"local": each, "decay": each}, self.plan.tiles.for_summaries()
        return operands | self.run(mamba_scan_summary, summarised, summaries, tiles)

    def _set_aside(self, pool: Array, reads: Array, forward: bool) -> tuple[Array, Array]:
        """Copies the entry that each span reads last, and redirects that read to the copy.

        Its sequence may end in another span, whose program could overwrite the entry too soon.
        """
        span_length, positions = self.extent[1], reads.shape[1]
        edges = (0, 0), (0, self.spans * span_length - positions)
        by_span = jnp.pad(reads, edges, constant_values=-1).reshape(self.batch, -1, span_length)
        in_order = jnp.flip(by_span, 2) if forward else by_span
        last = jnp.take_along_axis(in_order, (in_order >= 0).argmax(2, keepdims=True), 2)
        redirected = jnp.where(by_span == last, SET_ASIDE.value, by_span).reshape(self.batch, -1)
        return redirected[:, :positions], jnp.take(pool, last.squeeze(2), 0, mode="clip")

    def by_state_block(self, like: Array | ShapeDtypeStruct) -> ShapeDtypeStruct:
        """One block of states writes the result itself; several write parts of it in float32."""
        blocks = self.plan.state_blocks
        shape = (self.batch, blocks, *like.shape[1:])
        return ShapeDtypeStruct(shape, like.dtype if blocks == 1 else jnp.float32)


def _float32(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _flags(v: Operands, plan: Plan) -> Arrays:
    """As the kernels read them: bits, and entries by position. One step needs only its entry."""
    bits, entries = {"mask": v.mask, "restarts": v.restarts}, {}
    if v.loads is not None and v.stores is not None and not plan.in_place:
        bits |= {"loading": v.restarts, "storing": v.stores >= 0}
        entries = {"loads": v.loads, "stores": v.stores}
    return {
        **{name: _pack_bits(b, plan.reverse) for name, b in bits.items() if b is not None},
        **{name: _by_position(e, -1, plan.reverse) for name, e in entries.items()},
    }


def _by_position(steps: Array, filler: int, reverse: bool) -> Array:
    """[B, L] as whole chunks, in the order of the scan."""
    padded = jnp.pad(steps, ((0, 0), (0, -steps.shape[1] % CHUNK)), constant_values=filler)
    return jnp.flip(padded, 1) if reverse else padded


def _pack_bits(flags: Array, reverse: bool) -> Array:
    """[B, L] booleans as one word a chunk, in the order of the scan."""
    chunks = _by_position(flags, False, reverse).reshape(len(flags), -1, CHUNK)
    bits = jax.lax.broadcasted_iota(jnp.int32, chunks.shape, 2)
    return (chunks.astype(jnp.int32) << bits).sum(-1, dtype=jnp.int32)
