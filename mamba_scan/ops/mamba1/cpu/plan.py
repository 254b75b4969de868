"""All that a CPU kernel is specialised on. Batch, length and channels are left to run time."""

import math
from dataclasses import dataclass

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.mamba1.cpu.tiles import CpuTiles
from mamba_scan.ops.mamba1.operands import CHUNK, Mode
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.targets.cpu import plan
from mamba_scan.targets.cpu.emit import Int
from mamba_scan.targets.cpu.plan import N, Sizes

_UPDATES_PER_READ = 2  # reading and writing one step of one channel takes about as long as these
_UPDATES_PER_TASK = 64  # and so does starting a task


@dataclass(frozen=True)
class Plan(plan.Plan):
    """Its name is "forward", "backward" or "step"."""

    shared_weights: tuple[str, ...]
    """Weights that have one row for the whole batch."""
    mode: Mode
    tiles: CpuTiles
    states: int
    b_groups: int
    c_groups: int
    ragged: bool
    """Whether a band of channels ends inside a vector."""
    lanes: int

    @property
    def bands(self) -> int:
        return math.lcm(self.b_groups, self.c_groups)

    def blocks_per_band(self, sizes: Sizes[N]) -> N:
        block = self.tiles.task_channels
        return ceil_div(sizes.channels // self.bands, block)

    def tasks(self, sizes: Sizes[N]) -> N:
        return sizes.batch * self.bands * self.blocks_per_band(sizes)

    def accepts(self, sizes: Sizes[Int]) -> Int:
        whole = self.bands * (1 if self.ragged else self.tiles.channels)
        length_fits = sizes.length.equals(1) if self.name == "step" else sizes.length > 0
        return length_fits & (sizes.channels % whole).equals(0)

    def cost(self, sizes: Sizes[Int]) -> Int:
        strips = self.bands * ceil_div(sizes.channels // self.bands, self.tiles.channels)
        per_step = strips * max(self.tiles.channels, self.lanes) * (self.states + _UPDATES_PER_READ)
        updates = sizes.batch * sizes.length * per_step + self.tasks(sizes) * _UPDATES_PER_TASK
        return updates * (2 if self.name == "backward" else 1)

    def shape(self, name: str, sizes: Sizes[N]) -> list[N | int]:
        if name in ("grad_b", "grad_c"):  # partial sums, one for each task
            return [
                sizes.batch,
                self.blocks_per_band(sizes) * self.bands,
                sizes.length,
                self.states,
            ]
        extent: dict[str, N | int] = {
            "b": 1 if name in self.shared_weights else sizes.batch,
            "l": sizes.length,
            "d": sizes.channels,
            "s": self.states,
            "g": self.b_groups,
            "h": self.c_groups,
            "k": (sizes.length - 1) // CHUNK,
            "n": sizes.entries,
        }
        axes = MAMBA1.axes_of(name)
        return [extent[axis] for axis in (axes if "n" in axes else "b" + axes)]
