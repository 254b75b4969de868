"""Turns a forward or a backward into a call of a kernel."""

from dataclasses import dataclass
from typing import Any

from mamba_scan.core.arrays import Arrays, as_gradients, from_gradients, present
from mamba_scan.core.operator import Results, Upstream
from mamba_scan.ops.conv.cpu.backward_kernel import backward_kernel
from mamba_scan.ops.conv.cpu.forward_kernel import forward_kernel
from mamba_scan.ops.conv.cpu.plan import Plan
from mamba_scan.ops.conv.cpu.task import Task
from mamba_scan.ops.conv.cpu.tiles import ConvCpuTiles
from mamba_scan.ops.conv.operands import WEIGHTS, Mode, Operands
from mamba_scan.ops.conv.operator import CONV
from mamba_scan.targets.cpu.emit import Int
from mamba_scan.targets.cpu.launch import buffers, launch
from mamba_scan.targets.cpu.memory import Arena, Buffer
from mamba_scan.targets.cpu.plan import Sizes
from mamba_scan.tiles import Device

_KERNELS = {"conv_forward": forward_kernel, "conv_backward": backward_kernel}


def forward(v: Operands, mode: Mode, tiles: ConvCpuTiles, device: Device) -> Results:
    return Results(**_run("conv_forward", v, {}, CONV.result_types(v, mode), mode, tiles))


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: ConvCpuTiles, device: Device
) -> Operands:
    types = as_gradients(CONV.gradient_types(v))
    found = _run("conv_backward", v, present(upstream), types, mode, tiles)
    return Operands(**from_gradients(found))


@dataclass(frozen=True)
class _Kernel(Plan):
    def trace(self, sizes: Sizes[Int], buffers: dict[str, Buffer], task: Int, arena: Arena) -> None:
        _KERNELS[self.name](Task(self, sizes, buffers, task, arena))


def _run(
    kernel: str, v: Operands, more: Arrays, outputs: dict[str, Any], mode: Mode, tiles: ConvCpuTiles
) -> Arrays:
    inputs = present(v) | more
    plan = _Kernel(
        kernel,
        buffers(inputs),
        buffers(outputs),
        shared_weights=tuple(name for name in WEIGHTS if name in inputs and len(inputs[name]) == 1),
        mode=mode,
        tiles=tiles,
        taps=v.taps,
        ragged=v.x.shape[2] % tiles.channels != 0,
    )
    return launch(plan, inputs, outputs, {"final_state": "initial_state"} if mode.step else None)
