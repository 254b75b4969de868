"""Turns a forward or a backward into kernel launches, and adds up their partial sums."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from mamba_scan._rounding import ceil_div, power_of_two_from, round_up
from mamba_scan.core.operator import Results, Upstream
from mamba_scan.ops.mamba2.gpu import cuts, weights
from mamba_scan.ops.mamba2.gpu.backward_kernel import mamba_scan_mamba2_backward
from mamba_scan.ops.mamba2.gpu.forward_kernel import mamba_scan_mamba2_forward
from mamba_scan.ops.mamba2.gpu.plan import Plan
from mamba_scan.ops.mamba2.gpu.step_kernel import mamba_scan_mamba2_step
from mamba_scan.ops.mamba2.gpu.summary_kernel import mamba_scan_mamba2_summary
from mamba_scan.ops.mamba2.gpu.tiles import SWEEP_CHANNELS, SWEEP_STEPS, Mamba2GpuTiles
from mamba_scan.ops.mamba2.operands import CHUNK, Mode, Operands, checkpoint_dtype
from mamba_scan.targets.gpu.chip import lack_of_shared_memory
from mamba_scan.targets.gpu.launch import Launch, launch
from mamba_scan.tiles import Device


def forward(v: Operands, mode: Mode, tiles: Mamba2GpuTiles, device: Device) -> Results:
    call = _Call(v, mode, tiles, device)
    if mode.step and not mode.checkpoints:
        return call.step()
    fused = v.z is None or call.has_room(tiles.sweep_bytes(v.x.dtype.name, v.z.dtype.itemsize))
    made = call.sweep(
        {"source": v.x, "z": v.z if fused else None, "initial_state": v.initial_state},
        v.pool,
        v.x.dtype if fused else jnp.float32,
        final_state=mode.final_state and v.pool is None,
        checkpoints=mode.checkpoints,
    )
    y = made.pop("result")
    return Results(y if fused else _gated(y, v.z, v.mask).astype(v.x.dtype), **made)


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: Mamba2GpuTiles, device: Device
) -> Operands:
    call, grad_z = _Call(v, mode, tiles, device), None
    if v.z is not None:
        ungated = {"source": v.x, "initial_state": v.initial_state}
        y = call.sweep(ungated, v.pool, call.saved_type)["result"].astype(jnp.float32)
        pull_back = jax.vjp(lambda y, z: _gated(y, z, v.mask), y, v.z)[1]
        grad_y, grad_z = pull_back(upstream.grad_y.astype(jnp.float32))
        upstream = upstream._replace(grad_y=grad_y.astype(v.x.dtype))
    made = call.sweep(
        {"source": upstream.grad_y, "initial_state": upstream.grad_final_state},
        upstream.grad_pool,
        v.x.dtype,
        adjoint=True,
        final_state=v.initial_state is not None,
        checkpoints=True,
    )
    return Operands(
        x=made["result"],
        z=grad_z,
        initial_state=made.get("final_state"),
        pool=made.get("pool"),
        **call.other_gradients(upstream, made["checkpoints"]),
    )


def _gated(y: Array, z: Any, mask: Array | None) -> Array:
    z = z if mask is None else jnp.where(mask[:, :, None, None], z, 0)
    return y * jax.nn.silu(z.astype(jnp.float32))


class _Call:
    """What the launches of one direction share."""

    def __init__(self, v: Operands, mode: Mode, tiles: Mamba2GpuTiles, device: Device) -> None:
        self.v, self.tiles, self.device = v, tiles, device
        self.batch, self.length = v.x.shape[:2]
        self.plan = Plan.of(v, mode, device)
        self.saved_type, narrow = checkpoint_dtype(v), v.x.dtype == jnp.bfloat16
        common = v.b.dtype if v.b.dtype == v.c.dtype and not narrow else self.saved_type
        self.b, self.c = v.b.astype(common), v.c.astype(common)
        self.codes = None
        if v.restarts is not None:
            self.codes = cuts.codes(v.restarts, v.loads, v.stores, mode.reverse)

    def has_room(self, shared_bytes: int) -> bool:
        return not lack_of_shared_memory(shared_bytes, self.device, "")

    def run(
        self, kernel: Any, plan: Plan, programs: int, inputs: dict, outputs: dict, **scalars: int
    ) -> dict[str, Array]:
        inputs, outputs = (
            {name: value for name, value in arrays.items() if value is not None}
            for arrays in (inputs, outputs)
        )
        call = Launch(kernel, plan, programs, plan.warps, scalars, inputs, outputs)
        return launch(call, self.device)

    def step(self) -> Results:
        # In a smaller tile, warps would share elements that one of them overwrites.
        v, states = self.v, min(max(power_of_two_from(self.plan.states), 16), 128)
        plan = replace(self.plan, tile_channels=32, tile_states=states)
        state: Any = v.initial_state if v.pool is None else v.pool
        inputs = {name: getattr(v, name) for name in ("x", "b", "c", "dt", "log_decay", "d", "z")}
        made = self.run(
            mamba_scan_mamba2_step,
            plan,
            self.batch * plan.heads * plan.channel_blocks,
            inputs | {"entries": v.loads, "state": state},
            {"state": _like(state), "y": _like(v.x)},
        )
        return Results(made["y"], **{"final_state" if v.pool is None else "pool": made["state"]})

    def along_time(self, kernel: Any, steps: int, inputs: dict, outputs: dict) -> dict[str, Array]:
        """Runs one of the two small kernels."""
        blocks = ceil_div(self.length, steps) * ceil_div(self.plan.heads, weights.HEADS.value)
        plan = replace(self.plan, steps=steps, leave_with_dt=steps == SWEEP_STEPS)
        inputs = inputs | {"dt": self.v.dt, "log_decay": self.v.log_decay}
        return self.run(kernel, plan, self.batch * blocks, inputs, outputs, length=self.length)

    def pieces(self, steps: int, codes: tuple[Array, Array] | None) -> dict[str, Array | None]:
        """The inputs that describe the pieces of chunks of so many `steps`."""
        table = None if codes is None else cuts.table(*codes, steps)
        shape = _float32(self.batch, self.plan.heads, weights.rows(self.plan), self.length)
        inputs = {"cuts": table}
        made = self.along_time(weights.mamba_scan_mamba2_weights, steps, inputs, {"weights": shape})
        return {**made, "cuts": table, "mask": self.v.mask}

    def sweep(
        self,
        given: dict[str, Array | None],
        pool: Array | None,
        dtype: Any,
        *,
        adjoint: bool = False,
        final_state: bool = False,
        checkpoints: bool = False,
    ) -> dict[str, Array]:
        batch, length, tiles = self.batch, self.length, self.tiles
        plan = replace(self.plan, steps=SWEEP_STEPS, stages=tiles.stages, adjoint=adjoint)
        plan = replace(plan, tile_channels=SWEEP_CHANNELS, tile_states=tiles.states)
        per_span = batch * plan.heads * plan.state_blocks * plan.channel_blocks
        span_length = _span_length(length, tiles.programs_per_sm * self.device.cores // per_span)
        spans, state = ceil_div(length, span_length), (plan.states, plan.heads, plan.channels)
        scalars = {"length": length, "span_length": span_length}

        codes, entries = self.codes, None
        if codes and pool is not None and spans > 1:
            codes, entries = cuts.defer(codes, span_length, plan.descending)
        writer, reader = (self.c, self.b) if adjoint else (self.b, self.c)
        inputs = self.pieces(plan.steps, codes)
        inputs |= {"source": given["source"], "writer": writer, "pool": pool}
        if spans > 1:
            summaries = {
                "summaries": _float32(batch, spans - 1, *state),
                "decays": _float32(batch, spans - 1, plan.heads),
            }
            deeper, programs = replace(plan, stages=plan.stages + 1), per_span * (spans - 1)
            kernel = mamba_scan_mamba2_summary
            inputs |= self.run(kernel, deeper, programs, inputs, summaries, **scalars)

        inputs |= given | {"reader": reader, "d": self.v.d}
        by_block = _float32(batch, length, plan.state_blocks, *state[1:])
        saved = ShapeDtypeStruct((batch, (length - 1) // CHUNK, *state), self.saved_type)
        outputs = {
            "pool": None if pool is None else _like(pool),
            "result": by_block if plan.state_blocks > 1 else by_block.update(dtype=dtype),
            "final_state": _float32(batch, *state) if final_state else None,
            "checkpoints": saved if checkpoints else None,
            "deferred": None if entries is None else _float32(batch, spans, *state),
        }
        programs = per_span * spans
        made = self.run(mamba_scan_mamba2_forward, plan, programs, inputs, outputs, **scalars)
        if entries is not None:
            late = made["pool"].at[entries]
            made["pool"] = late.set(made.pop("deferred"), mode="drop", wrap_negative_indices=False)
        return made | {"result": _sum(made["result"], 2).astype(dtype)}

    def other_gradients(self, upstream: Upstream, grad_states: Array) -> dict[str, Array]:
        """Of `b`, `c`, `d`, `dt` and `log_decay`."""
        v, batch, length, tiles = self.v, self.batch, self.length, self.tiles
        plan = replace(
            self.plan,
            steps=CHUNK,
            tile_channels=tiles.gradient_channels,
            tile_states=tiles.gradient_states,
            warps=CHUNK // 16,
            shared_scores=self.has_room(tiles.gradient_bytes(v.x.dtype.name, shared_scores=True)),
        )
        chunks = ceil_div(length, CHUNK)
        per_run = 2 * batch * chunks * plan.state_blocks
        plan = replace(plan, run_heads=_run_heads(plan, per_run, self.device.cores))
        runs, patches = plan.heads // plan.run_heads, plan.state_blocks * plan.channel_blocks

        ends = (v.initial_state, upstream.grad_final_state)
        ends = ends if v.pool is None else (v.pool, upstream.grad_pool)
        first, grad_last = (None if end is None else end.astype(self.saved_type) for end in ends)
        inputs = self.pieces(CHUNK, self.codes)
        inputs |= {"x": v.x, "grad_y": upstream.grad_y, "b": self.b, "c": self.c}
        inputs |= {"states": upstream.checkpoints, "first_states": first}
        inputs |= {"grad_states": grad_states, "grad_last_states": grad_last}
        outputs = {
            "grad_b": _float32(batch, length, runs, plan.states),
            "grad_c": _float32(batch, length, runs, plan.states),
            "sums": _float32(batch, plan.heads, patches, 2, 3, length),
            "grad_d": None if v.d is None else _float32(batch, chunks, *v.d.shape[1:]),
        }
        kernel = mamba_scan_mamba2_backward
        made = self.run(kernel, plan, per_run * runs, inputs, outputs, length=length)
        made |= self.along_time(
            weights.mamba_scan_mamba2_weight_gradients,
            CHUNK,
            {"sums": _sum(made.pop("sums"), 2), "cuts": inputs["cuts"]},
            {"grad_dt": _like(v.dt), "grad_log_decay": _like(v.dt)},
        )
        for name, groups in (("grad_b", plan.b_groups), ("grad_c", plan.c_groups)):
            made[name] = _sum(made[name].reshape(batch, length, groups, -1, plan.states), 3)
        if v.d is not None:
            made["grad_d"] = made["grad_d"].sum(1)
        return {name.removeprefix("grad_"): value for name, value in made.items()}


def _span_length(length: int, wanted_spans: int) -> int:
    # A program first folds the summaries of the spans before its own, one after another.
    spans = max(min(wanted_spans, math.isqrt(length) // 8), 1)
    return round_up(ceil_div(length, spans), CHUNK)


def _run_heads(plan: Plan, programs_per_run: int, cores: int) -> int:
    """The run that ends soonest, if a program's start and end cost as much as four turns."""
    band = plan.heads // math.lcm(plan.b_groups, plan.c_groups)
    fewest = min(ceil_div(128, plan.channels), band)  # or the partial sums outgrow the inputs

    def time(heads: int) -> int:
        waves = ceil_div(programs_per_run * plan.heads // heads, cores)
        return waves * (heads * plan.channel_blocks + 4)

    return min((heads for heads in range(fewest, band + 1) if band % heads == 0), key=time)


def _sum(terms: Array, axis: int) -> Array:
    return terms.squeeze(axis) if terms.shape[axis] == 1 else terms.sum(axis)


def _float32(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _like(array: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(array.shape, array.dtype)
