"""All that a CPU kernel is specialised on. Batch, length and channels are left to run time."""

from dataclasses import dataclass

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.conv.cpu.tiles import ConvCpuTiles
from mamba_scan.ops.conv.operands import Mode
from mamba_scan.ops.conv.operator import CONV
from mamba_scan.targets.cpu import plan
from mamba_scan.targets.cpu.emit import Int
from mamba_scan.targets.cpu.plan import N, Sizes


@dataclass(frozen=True)
class Plan(plan.Plan):
    """Its name is "conv_forward" or "conv_backward"."""

    shared_weights: tuple[str, ...]
    """Weights that have one row for the whole batch."""
    mode: Mode
    tiles: ConvCpuTiles
    taps: int
    ragged: bool
    """Whether the channels end inside a vector."""

    def blocks(self, sizes: Sizes[N]) -> N:
        return ceil_div(sizes.channels, self.tiles.task_channels)

    def tasks(self, sizes: Sizes[N]) -> N:
        return sizes.batch * self.blocks(sizes)

    def accepts(self, sizes: Sizes[Int]) -> Int:
        return (sizes.channels % (1 if self.ragged else self.tiles.channels)).equals(0)

    def cost(self, sizes: Sizes[Int]) -> Int:
        return sizes.batch * (sizes.length + self.taps) * sizes.channels * (1 + self.taps // 4)

    def shape(self, name: str, sizes: Sizes[N]) -> list[N | int]:
        extent: dict[str, N | int] = {
            "b": 1 if name in self.shared_weights else sizes.batch,
            "l": sizes.length,
            "d": sizes.channels,
            "s": self.taps,
            "w": self.taps - 1,
            "n": sizes.entries,
        }
        axes = CONV.axes_of(name)
        return [extent[axis] for axis in (axes if "n" in axes else "b" + axes)]
