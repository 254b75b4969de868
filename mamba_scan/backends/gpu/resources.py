"""What the assembler makes of a kernel: registers, spills, and instructions for each state update.

These are counts from the compiler's output. They need no GPU, and are only a proxy for time.
"""

import collections
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import triton

from mamba_scan._operands import CHUNK, Mode, Operands, Results, Shape, result_types
from mamba_scan._rounding import round_up
from mamba_scan.backends import gpu
from mamba_scan.backends.gpu import launches
from mamba_scan.backends.gpu.launches import Launch
from mamba_scan.backends.gpu.ptx import compile_launch
from mamba_scan.tiles import RESERVED_SHARED_BYTES, SCHEDULERS, Device, GpuTiles, gpu_limits

_REGISTERS_PER_LANE = 512  # of one scheduler
_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


@dataclass(frozen=True)
class Resources:
    registers: int
    shared_bytes: int
    opcodes: dict[str, float]
    """Instructions issued for each state update, in the steady state, with all recomputation."""
    warps_per_scheduler: float
    """That registers and shared memory leave room for. Zero if a program does not fit."""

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
) -> list[Launch]:
    """The launches that a call would make, the main kernel last. `v` may be abstract."""
    found = []

    def record(launch: Launch) -> list[jax.Array]:
        found.append(launch)
        return [jax.numpy.zeros(kind.shape, kind.dtype) for kind in launch.outputs.values()]

    if direction == "forward":
        jax.eval_shape(lambda v: launches.forward(record, v, mode, tiles, device), v)
    else:
        jax.eval_shape(
            lambda v, upstream: launches.backward(
                record, v, Results(**upstream), mode, tiles, device
            ),
            v,
            result_types(v, mode),
        )
    return found


def count(
    device: Device, direction: str, tiles: GpuTiles, shape: Shape, dtype: str, gated: bool = False
) -> Resources:
    """Of the main kernel of a differentiated call; if `gated`, with gate, bias and softplus."""
    v, mode = abstract_operands(shape, dtype, gated), Mode(softplus=gated, checkpoints=True)
    return measure(launches_of(direction, v, mode, tiles, device)[-1], gpu.capability(device))


def measure(launch: Launch, capability: int) -> Resources:
    compiled, tiles = compile_launch(launch, capability), launch.plan.tiles
    registers, sass = assemble(compiled.ptx, capability)
    limits = gpu_limits(f"sm_{capability}")
    by_registers = SCHEDULERS * (_REGISTERS_PER_LANE // round_up(registers, 8))
    programs = min(
        limits.programs,
        min(limits.warps, by_registers) // tiles.warps,
        limits.shared_bytes // (compiled.shared_bytes + RESERVED_SHARED_BYTES),
    )
    updates = tiles.thread_states * tiles.thread_channels * CHUNK
    issued = _issued_in_a_chunk(sass, CHUNK // tiles.steps, "backward" in launch.kernel.__name__)
    opcodes = {opcode: times / updates for opcode, times in issued.most_common()}
    return Resources(registers, compiled.shared_bytes, opcodes, programs * tiles.warps / SCHEDULERS)


def assemble(ptx: str, capability: int) -> tuple[int, str]:
    """The registers that a thread uses, and the SASS."""
    ptxas = triton.backends.nvidia.compiler.get_ptxas(capability).path
    target = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _run(ptxas, "-v", f"-arch={target}", source, "-o", cubin).stderr
        sass = _run(_TOOLS / "nvdisasm", "--print-code", "--no-dataflow", cubin).stdout
    return int(re.findall(r"Used (\d+) registers", log)[0]), sass


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True)


def _issued_in_a_chunk(sass: str, windows: int, backward: bool) -> collections.Counter[str]:
    """Counts each instruction as often as its loop goes round in a chunk. Branches count as taken
    both ways, so this is an upper bound."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    for label, opcode, operands in re.findall(
        r"^(\.L\w+):|/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(\w+)([^;]*);", sass, re.MULTILINE
    ):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if opcode == "BRA" and (target := re.findall(r"\.L\w+", operands)[0]) in labels:
            loops.append(range(labels[target], len(opcodes)))

    def exponentials(loop: range) -> int:
        return opcodes[loop.start : loop.stop].count("MUFU")

    outer = max(loops, key=lambda loop: (exponentials(loop), len(loop)))
    trips = dict.fromkeys(outer, 1 if backward else windows)
    if backward:
        inner = [loop for loop in loops if loop != outer and loop.start in outer]
        *first_sweep, main = sorted(inner, key=len) or [outer]
        for loop in first_sweep:
            trips |= dict.fromkeys(loop, windows - 1)
        trips |= dict.fromkeys(main, windows)
    issued: collections.Counter[str] = collections.Counter()
    for index, times in trips.items():
        issued[opcodes[index]] += times
    return issued
