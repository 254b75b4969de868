"""What the kernels cost for each state update, counted in the assembler's output."""

import collections
from dataclasses import dataclass
from typing import Any

import jax

from mamba_scan.core.operator import Shape, Upstream
from mamba_scan.ops.mamba1.gpu import launches
from mamba_scan.ops.mamba1.gpu.tiles import GpuTiles
from mamba_scan.ops.mamba1.operands import CHUNK, Mode, Operands
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.targets.gpu import launch
from mamba_scan.targets.gpu.chip import capability
from mamba_scan.targets.gpu.resources import Assembly, assemble
from mamba_scan.tiles import Device


@dataclass(frozen=True)
class Counts:
    registers: int
    shared_bytes: int
    warps_per_scheduler: float
    opcodes: dict[str, float]
    """Instructions issued for each state update, in the steady state, with all recomputation."""

    @property
    def instructions(self) -> float:
        return sum(self.opcodes.values())

    @property
    def spills(self) -> float:
        return self.opcodes.get("LDL", 0) + self.opcodes.get("STL", 0)


def abstract_operands(shape: Shape, dtype: str, gated: bool = False) -> Any:
    """The six arrays of a B, L, D, S call as types; if `gated`, with `z` and `delta_bias` too."""
    batch, length, channels, states = shape
    x = jax.ShapeDtypeStruct((batch, length, channels), dtype)
    b = jax.ShapeDtypeStruct((batch, length, 1, states), dtype)
    a, d = (jax.ShapeDtypeStruct((1, *rows, channels), "float32") for rows in ([states], []))
    types: list[Any] = [x, a, b, b, x, d, *([x, d] if gated else [])]
    return Operands(*types)


def launches_of(
    direction: str, v: Operands, mode: Mode, tiles: GpuTiles, device: Device
) -> list[launch.Launch]:
    """The launches that a call would make, the main kernel last. `v` may be abstract."""
    if direction == "forward":
        return launch.launches_of(lambda v: launches.forward(v, mode, tiles, device), v)
    results: Any = MAMBA1.result_types(v, mode)
    upstream = Upstream(results["y"], checkpoints=results["checkpoints"])
    return launch.launches_of(
        lambda v, upstream: launches.backward(v, upstream, mode, tiles, device), v, upstream
    )


def count(
    device: Device, direction: str, tiles: GpuTiles, shape: Shape, dtype: str, gated: bool = False
) -> Counts:
    """Of the main kernel of a differentiated call; if `gated`, with gate, bias and softplus."""
    v, mode = abstract_operands(shape, dtype, gated), Mode(delta_softplus=gated, checkpoints=True)
    code = assemble(launches_of(direction, v, mode, tiles, device)[-1].compile(capability(device)))
    updates = tiles.thread_states * tiles.thread_channels * CHUNK
    issued = collections.Counter(
        code.opcodes[i].partition(".")[0] for i in one_chunk(code, tiles, direction == "backward")
    )
    opcodes = {opcode: times / updates for opcode, times in issued.most_common()}
    return Counts(code.registers, code.shared_bytes, code.warps_per_scheduler, opcodes)


def one_chunk(code: Assembly, tiles: GpuTiles, backward: bool) -> list[int]:
    """The instructions that a warp issues for a chunk, in order.

    Branches count as taken both ways, so this is an upper bound.
    """

    def exponentials(loop: range) -> int:
        return sum(code.opcodes[i].startswith("MUFU") for i in loop)

    windows = CHUNK // tiles.steps
    outer = max(code.loops, key=lambda loop: (exponentials(loop), len(loop)))
    if not backward:
        return [*outer] * windows
    inner = [loop for loop in code.loops if loop != outer and loop.start in outer]
    issued, start = [], outer.start
    for loop in sorted(inner, key=lambda loop: loop.start):
        # The longest loop walks back through each window; the first sweep skips the last.
        trips = windows if loop == max(inner, key=len) else windows - 1
        issued += [*range(start, loop.start), *[*loop] * trips]
        start = loop.stop
    return [*issued, *range(start, outer.stop)]
