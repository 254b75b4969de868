"""The backward kernel.

Chunks are taken last first. Each is replayed from its checkpoint onto a tape in VMEM, and the
state's gradient `g` then walks back along that tape.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.ops.mamba1.tpu.chunk import Chunk, column, for_each_chunk, row, set_row
from mamba_scan.ops.mamba1.tpu.grid import Grid, Refs
from mamba_scan.targets.numerics import finite

_BY_STEP = ("dts", "drives", "dys", "ys", "ddrives", "ddts")


def backward_scratch(grid: Grid) -> dict[str, Any]:
    states = grid.problem.states
    by_step = dict.fromkeys((*_BY_STEP, "restarting"), grid.vmem(CHUNK))
    return {"carry": grid.vmem(states), "tape": grid.vmem(CHUNK, states), **by_step}


def backward_kernel(grid: Grid, refs: Refs) -> None:
    carry, tape = refs["carry"], refs["tape"]
    dts, drives, dys, ys, ddrives, ddts = (refs[name] for name in _BY_STEP)

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        carry[...] = (
            refs["grad_final_state"][...] if "grad_final_state" in refs else jnp.zeros_like(carry)
        )
        for name in ("grad_a", "grad_d", "grad_delta_bias"):
            if name in refs:
                refs[name][...] = jnp.zeros_like(refs[name])

    def unscan_chunk(chunk: Chunk) -> None:
        def replay(t: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            h, dc = carried
            tape[t] = remain = chunk.restarted(jnp.exp(row(dts, t) * a) * h, t)
            h = remain + column(chunk.b, t) * row(drives, t)
            if "z" in refs:
                set_row(ys, t, column(chunk.c, t) * h)
            return h, chunk.with_column(dc, t, h * row(dys, t))

        def retreat(t: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            g, da, db = carried
            g += column(chunk.c, t) * row(dys, t)
            dexponent = g * tape[t]
            set_row(ddrives, t, g * column(chunk.b, t))
            set_row(ddts, t, dexponent * a)
            db = chunk.with_column(db, t, g * row(drives, t))
            g = chunk.restarted(g * jnp.exp(row(dts, t) * a), t)
            return g, da + dexponent * row(dts, t), db

        a, x, (dt, slope) = finite(refs["a"][...]), chunk.read("x"), chunk.read_dt()
        dy = upstream = chunk.read("grad_y")
        if "z" in refs:
            z = chunk.read("z")
            opening = jax.nn.sigmoid(z)
            dy = upstream * z * opening
        dts[...], drives[...], dys[...] = dt, dt * x, dy

        blank = jnp.zeros_like(chunk.b)
        _, refs["grad_c"][chunk.index] = chunk.walk(replay, (_entering(chunk), blank))
        carry[...], da, refs["grad_b"][chunk.index] = chunk.walk(
            retreat, (carry[...], jnp.zeros_like(a), blank), back=True
        )

        ddelta = chunk.masked((ddrives[...] * x + ddts[...]) * slope)
        chunk.write("grad_x", chunk.with_skip(ddrives[...] * dt, dy))
        chunk.write("grad_delta", ddelta)
        refs["grad_a"][...] += da
        if "d" in refs:
            refs["grad_d"][...] += (dy * x).sum(0, keepdims=True)
        if "delta_bias" in refs:
            refs["grad_delta_bias"][...] += ddelta.sum(0, keepdims=True)
        if "z" in refs:
            dgate = opening * (1 + z * (1 - opening))
            chunk.write("grad_z", upstream * chunk.with_skip(ys[...], x) * dgate)

    for_each_chunk(grid, refs, unscan_chunk)
    if "initial_state" in refs:
        refs["grad_initial_state"][...] = carry[...]


def _entering(chunk: Chunk) -> Array:
    refs, grid = chunk.refs, chunk.grid
    first = refs["initial_state"][...] if "initial_state" in refs else jnp.zeros_like(refs["a"])
    if "checkpoints" not in refs:
        return first
    if grid.mode.reverse:
        saved = refs["checkpoints"][jnp.minimum(chunk.index, refs["checkpoints"].shape[0] - 1)]
        return jnp.where(chunk.place == grid.chunks - 1, first, saved)
    in_block = refs["checkpoints"][jnp.maximum(chunk.index - 1, 0)]
    saved = jnp.where(chunk.index == 0, refs["earlier_checkpoint"][...], in_block)
    return jnp.where(chunk.place == 0, first, saved)
