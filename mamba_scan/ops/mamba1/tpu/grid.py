"""The grid, and the block of each array that a grid step sees.

The axes are batch rows, blocks of channels, and blocks of time. The last is sequential, and the
state crosses it in VMEM. Channels lie on lanes and states on sublanes, so `b` and `c` are brought
as [S, 32] columns, a chunk at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mamba_scan.core.arrays import FLAGS
from mamba_scan.ops.mamba1.operands import CHUNK, Mode, Operands
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.ops.mamba1.tpu.tiles import TpuTiles
from mamba_scan.targets.tpu import LANES, vmem_limit
from mamba_scan.tiles import Device

Refs = dict[str, Any]


class Grid:
    def __init__(
        self, v: Operands, mode: Mode, tiles: TpuTiles, device: Device, backward: bool
    ) -> None:
        self.problem = problem = MAMBA1.problem(v)
        self.mode, self.downwards = mode, mode.reverse != backward
        self.channels = min(tiles.channels, problem.band_width)
        while problem.bands > 1 and problem.band_width % self.channels:
            self.channels -= LANES
        self.channel_blocks = pl.cdiv(problem.channels, self.channels)
        self.vmem_limit = vmem_limit(device)
        self.chunks = pl.cdiv(problem.length, CHUNK)
        self.block_chunks = min(tiles.steps // CHUNK, self.chunks)
        self.time_blocks = pl.cdiv(self.chunks, self.block_chunks)

    def time_block(self, step: Any) -> Any:
        return self.time_blocks - 1 - step if self.downwards else step

    def vmem(self, *rows: int) -> Any:
        return pltpu.VMEM((*rows, self.channels), jnp.float32)

    def run(
        self,
        kernel: Callable[["Grid", Refs], None],
        scratch: dict[str, Any],
        inputs: dict[str, Array],
        outputs: dict[str, ShapeDtypeStruct],
        interpret: Any,
    ) -> dict[str, Array]:
        self.unroll = not interpret  # the interpreter would only compile for longer
        given = {name: self._arranged(name, w, inputs) for name, w in inputs.items() if w.size}
        made = {name: self._stored_type(name, kind) for name, kind in outputs.items() if kind.size}
        names = [*given, *made, *scratch]
        in_place = {}
        if self.mode.step:
            in_place[list(given).index("initial_state")] = list(made).index("final_state")
        results = pl.pallas_call(
            lambda *refs: kernel(self, dict(zip(names, refs, strict=True))),
            out_shape=list(made.values()),
            grid=(self.problem.batch, self.channel_blocks, self.time_blocks),
            in_specs=[self._block(name, value.shape) for name, value in given.items()],
            out_specs=[self._block(name, kind.shape) for name, kind in made.items()],
            scratch_shapes=list(scratch.values()),
            input_output_aliases=in_place,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary"),
                vmem_limit_bytes=self.vmem_limit,
            ),
            interpret=interpret,
            name=f"mamba_scan_{kernel.__name__}",
        )(*given.values())
        stored = dict(zip(made, results, strict=True))
        return {
            name: self._restored(name, stored[name], kind) if kind.size else jnp.zeros_like(kind)
            for name, kind in outputs.items()
        }

    def _arranged(self, name: str, value: Array, inputs: dict[str, Array]) -> Array:
        if name in FLAGS:
            return value.astype(jnp.int32)[:, :, None]
        if name in ("b", "c"):
            if "mask" in inputs:
                value = jnp.where(inputs["mask"][:, :, None, None], value, 0)
            batch, length, groups, states = value.shape
            padded = jnp.pad(
                value.astype(jnp.float32), [(0, 0), (0, -length % CHUNK), (0, 0), (0, 0)]
            )
            return padded.reshape(batch, -1, CHUNK, groups, states).transpose(0, 3, 1, 4, 2)
        return value.astype(_held(value.dtype)).reshape(_with_rows(value.shape))

    def _stored_type(self, name: str, kind: ShapeDtypeStruct) -> ShapeDtypeStruct:
        problem = self.problem
        if name in ("grad_b", "grad_c"):  # partial sums, one for each block of channels
            shape = (problem.batch, self.channel_blocks, self.chunks, problem.states, CHUNK)
            return ShapeDtypeStruct(shape, jnp.float32)
        return ShapeDtypeStruct(_with_rows(kind.shape), _held(kind.dtype))

    def _restored(self, name: str, value: Array, kind: ShapeDtypeStruct) -> Array:
        if name in ("grad_b", "grad_c"):
            by_step = value.mT.reshape(*value.shape[:2], -1, self.problem.states)
            return by_step[:, :, : self.problem.length]
        return value.reshape(kind.shape).astype(kind.dtype)

    def _block(self, name: str, shape: tuple[int, ...]) -> pl.BlockSpec:
        states, steps, chunks = self.problem.states, self.block_chunks * CHUNK, self.block_chunks

        def spec(block: tuple[int | None, ...], index: Callable[..., tuple]) -> pl.BlockSpec:
            return pl.BlockSpec(
                (None, *block),
                lambda row, column, step: (
                    row if shape[0] > 1 else 0,
                    *index(column, self.time_block(step)),
                ),
            )

        axes = "" if name == "earlier_checkpoint" else MAMBA1.axes_of(name)
        if name in FLAGS:
            return spec((steps, 1), lambda column, time: (time, 0))
        if axes == "ld":
            return spec((steps, self.channels), lambda column, time: (time, column))
        if axes in ("lgs", "lhs"):
            share = self.channel_blocks // shape[1]
            return spec(
                (None, chunks, states, CHUNK),
                lambda column, time: (jax.lax.div(column, share), time, 0, 0),
            )
        if name == "checkpoints":
            # A last block of one chunk has none, and stays on the block before.
            last = pl.cdiv(shape[1], chunks) - 1
            several = (min(chunks, shape[1]), states, self.channels)
            return spec(several, lambda column, time: (jnp.minimum(time, last), 0, column))
        if name == "earlier_checkpoint":
            block = (None, states, self.channels)
            return spec(block, lambda column, time: (jnp.maximum(time * chunks - 1, 0), 0, column))
        return spec((shape[1], self.channels), lambda column, time: (0, column))


def _with_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A block needs two axes after the batch."""
    return (shape[0], 1, shape[1]) if len(shape) == 2 else shape


def _held(dtype: Any) -> Any:
    """Mosaic cannot load float16 on these chips."""
    return jnp.float32 if dtype == jnp.float16 else dtype
