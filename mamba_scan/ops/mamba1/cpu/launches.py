"""Turns a forward or a backward into a call of a kernel."""

from dataclasses import dataclass
from typing import Any

from mamba_scan.core.arrays import Arrays, as_gradients, from_gradients, present, sum_by_group
from mamba_scan.core.operator import Results, Upstream
from mamba_scan.ops.mamba1.cpu.backward_kernel import backward_kernel
from mamba_scan.ops.mamba1.cpu.forward_kernel import forward_kernel
from mamba_scan.ops.mamba1.cpu.plan import Plan
from mamba_scan.ops.mamba1.cpu.step_kernel import step_kernel
from mamba_scan.ops.mamba1.cpu.task import Task
from mamba_scan.ops.mamba1.cpu.tiles import CpuTiles
from mamba_scan.ops.mamba1.operands import WEIGHTS, Mode, Operands
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.targets.cpu import LANES, machine
from mamba_scan.targets.cpu.emit import Int
from mamba_scan.targets.cpu.launch import buffers, launch
from mamba_scan.targets.cpu.memory import Arena, Buffer
from mamba_scan.targets.cpu.plan import Sizes
from mamba_scan.tiles import Device

_KERNELS = {"forward": forward_kernel, "backward": backward_kernel, "step": step_kernel}


def forward(v: Operands, mode: Mode, tiles: CpuTiles, device: Device) -> Results:
    kernel = "step" if v.x.shape[1] == 1 else "forward"
    return Results(**_run(kernel, v, {}, MAMBA1.result_types(v, mode), mode, tiles))


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: CpuTiles, device: Device
) -> Operands:
    types = as_gradients(MAMBA1.gradient_types(v))
    dv = Operands(**from_gradients(_run("backward", v, present(upstream), types, mode, tiles)))
    return dv._replace(b=sum_by_group(dv.b, v.b.shape[-2]), c=sum_by_group(dv.c, v.c.shape[-2]))


@dataclass(frozen=True)
class _Kernel(Plan):
    def trace(self, sizes: Sizes[Int], buffers: dict[str, Buffer], task: Int, arena: Arena) -> None:
        _KERNELS[self.name](Task(self, sizes, buffers, task, arena))


def _run(
    kernel: str, v: Operands, more: Arrays, outputs: dict[str, Any], mode: Mode, tiles: CpuTiles
) -> Arrays:
    inputs, problem = present(v) | more, MAMBA1.problem(v)
    plan = _Kernel(
        kernel,
        buffers(inputs),
        buffers(outputs),
        shared_weights=tuple(name for name in WEIGHTS if name in inputs and len(inputs[name]) == 1),
        mode=mode,
        tiles=tiles,
        states=problem.states,
        b_groups=v.b.shape[-2],
        c_groups=v.c.shape[-2],
        ragged=problem.band_width % tiles.channels != 0,
        lanes=LANES[machine.host().family],
    )
    return launch(plan, inputs, outputs, {"final_state": "initial_state"} if mode.step else None)
