"""All that a CPU kernel is specialised on. Batch, length and heads are left to run time."""

from dataclasses import dataclass

from mamba_scan.core.arrays import GRADIENT
from mamba_scan.ops.mamba2.cpu.backward_kernel import backward_kernel
from mamba_scan.ops.mamba2.cpu.forward_kernel import forward_kernel
from mamba_scan.ops.mamba2.cpu.step_kernel import step_kernel
from mamba_scan.ops.mamba2.cpu.task import Fixed, Task
from mamba_scan.ops.mamba2.operands import AXES, CHUNK
from mamba_scan.targets.cpu import plan
from mamba_scan.targets.cpu.emit import Int
from mamba_scan.targets.cpu.memory import Arena, Buffer
from mamba_scan.targets.cpu.plan import N, Sizes

_KERNELS = {
    "mamba2_forward": forward_kernel,
    "mamba2_backward": backward_kernel,
    "mamba2_step": step_kernel,
}
_AXES = AXES | {"y": "ldp", "final_state": "sdp", "pool": "sdp", "checkpoints": "ksdp"}
_UPDATES_PER_COST = 4
_UPDATES_PER_READ = 16  # reading and writing one step of one channel takes about as long as these


@dataclass(frozen=True)
class Plan(plan.Plan):
    fixed: Fixed

    def shape(self, name: str, sizes: Sizes[N]) -> list[N | int]:
        fixed = self.fixed
        if name in ("grad_b", "grad_c"):  # partial sums, one for each task
            return [sizes.batch, fixed.tasks_per_row(sizes), sizes.length, fixed.states]
        extent: dict[str, N | int] = {
            "l": sizes.length,
            "d": sizes.channels,
            "p": fixed.head_size,
            "s": fixed.states,
            "g": fixed.b_groups,
            "h": fixed.c_groups,
            "k": (sizes.length - 1) // CHUNK,
        }
        rows = sizes.entries if name.endswith("pool") else sizes.batch
        extent["b"] = 1 if name == "d" and fixed.shared_skip else rows
        return [extent[axis] for axis in "b" + _AXES.get(name.removeprefix(GRADIENT), "l")]

    def accepts(self, sizes: Sizes[Int]) -> Int:
        length_fits = sizes.length.equals(1) if self.name == "mamba2_step" else sizes.length > 0
        return length_fits & (sizes.channels % self.fixed.bands).equals(0) & (sizes.channels > 0)

    def tasks(self, sizes: Sizes[Int]) -> Int:
        return sizes.batch * self.fixed.tasks_per_row(sizes)

    def cost(self, sizes: Sizes[Int]) -> Int:
        per_head = self.fixed.head_size * (self.fixed.states + _UPDATES_PER_READ)
        return sizes.batch * sizes.length * sizes.channels * per_head // _UPDATES_PER_COST

    def trace(self, sizes: Sizes[Int], buffers: dict[str, Buffer], task: Int, arena: Arena) -> None:
        _KERNELS[self.name](Task(self.fixed, sizes, buffers, task, arena))
