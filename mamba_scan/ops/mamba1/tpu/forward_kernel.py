"""The forward kernel. A grid step owns all states of a block of channels, for a block of time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.ops.mamba1.tpu.chunk import Chunk, column, for_each_chunk, row, set_row
from mamba_scan.ops.mamba1.tpu.grid import Grid, Refs
from mamba_scan.targets.numerics import finite


def forward_scratch(grid: Grid) -> dict[str, Any]:
    by_step = dict.fromkeys(("dts", "drives", "ys", "restarting"), grid.vmem(CHUNK))
    return {"state": grid.vmem(grid.problem.states), **by_step}


def forward_kernel(grid: Grid, refs: Refs) -> None:
    state, dts, drives, ys = (refs[name] for name in ("state", "dts", "drives", "ys"))

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        state[...] = (
            refs["initial_state"][...] if "initial_state" in refs else jnp.zeros_like(state)
        )

    def scan_chunk(chunk: Chunk) -> None:
        def advance(t: Array, h: Array) -> Array:
            decay = jnp.exp(row(dts, t) * a)
            h = decay * chunk.restarted(h, t) + column(chunk.b, t) * row(drives, t)
            set_row(ys, t, column(chunk.c, t) * h)
            return h

        a, x, (dt, _) = finite(refs["a"][...]), chunk.read("x"), chunk.read_dt()
        dts[...], drives[...] = dt, dt * x
        before = state[...]
        state[...] = after = chunk.walk(advance, before)

        y = chunk.with_skip(ys[...], x)
        chunk.write("y", y * jax.nn.silu(chunk.read("z")) if "z" in refs else y)
        if "checkpoints" in refs:

            @pl.when(chunk.place < grid.chunks - 1)
            def _() -> None:
                refs["checkpoints"][chunk.index] = before if grid.mode.reverse else after

    for_each_chunk(grid, refs, scan_chunk)
    if "final_state" in refs:
        refs["final_state"][...] = state[...]
