"""What the assembler makes of a kernel. These counts need no GPU, and are only a proxy for time."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

from mamba_scan._rounding import round_up
from mamba_scan.targets.gpu.chip import RESERVED_SHARED_BYTES, SCHEDULERS, limits
from mamba_scan.targets.gpu.runtime import Compiled

_REGISTERS_PER_LANE = 512  # of one scheduler
_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_SASS_LINE = r"^(\.L\w+):|/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);.*\n.*0x(\w+)"
_CONTROL_BITS = 41  # where they start, in the second word of an instruction


@dataclass(frozen=True)
class Assembly:
    registers: int
    """Of one thread."""
    shared_bytes: int
    warps_per_scheduler: float
    """That registers and shared memory leave room for. Zero if a program does not fit."""
    opcodes: list[str]
    """Of each instruction, with its modifiers, such as "LDG.E.128"."""
    loops: list[range]
    """The instructions that each loop spans."""
    controls: list[int]
    """Each instruction's bits for the scheduler: its stall count and scoreboards."""


@functools.lru_cache(4)
def assemble(kernel: Compiled, ptxas: str | Path | None = None) -> Assembly:
    ptxas = ptxas or triton.backends.nvidia.compiler.get_ptxas(kernel.capability).path
    target = re.findall(r"\.target (\w+)", kernel.ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(kernel.ptx)
        log = _run(ptxas, "-v", f"-arch={target}", source, "-o", cubin).stderr
        sass = _run(_TOOLS / "nvdisasm", "--print-code", "--no-dataflow", "-hex", cubin).stdout
    registers = int(re.findall(r"Used (\d+) registers", log)[0])
    room = limits(f"sm_{kernel.capability}")
    by_registers = SCHEDULERS * (_REGISTERS_PER_LANE // round_up(registers, 8))
    programs = min(
        room.programs,
        min(room.warps, by_registers) // kernel.warps,
        room.shared_bytes // (kernel.shared_bytes + RESERVED_SHARED_BYTES),
    )
    warps = programs * kernel.warps / SCHEDULERS
    return Assembly(registers, kernel.shared_bytes, warps, *_parse(sass))


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True)


def _parse(sass: str) -> tuple[list[str], list[range], list[int]]:
    opcodes: list[str] = []
    controls: list[int] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    for label, opcode, operands, word in re.findall(_SASS_LINE, sass, re.MULTILINE):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        controls.append(int(word, 16) >> _CONTROL_BITS)
        if opcode.startswith("BRA") and (target := re.findall(r"\.L\w+", operands)[0]) in labels:
            loops.append(range(labels[target], len(opcodes)))
    return opcodes, loops, controls
