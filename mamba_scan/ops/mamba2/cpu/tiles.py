"""How the CPU kernels cut up Mamba-2's scan."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mamba_scan._rounding import ceil_div, power_of_two_from
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.cpu import LANES
from mamba_scan.tiles import Device, Problem, Tiles

_REGISTERS = {"avx512": (8, 32), "avx2": (6, 16), "neon": (6, 16), "sse": (4, 8)}
"""Rows and channels of a tile of sums that keeps the multipliers busy and does not spill."""
_SHARED_WORK = 24  # what a task does once for all its heads takes as long as so many channels
_FEWEST_SUMMED = 64  # channels that db and dc are summed over; or the sums outgrow the inputs


@dataclass(frozen=True)
class Mamba2CpuTiles(Tiles):
    """Tiles of Mamba-2's scan on `"numba"`."""

    op: ClassVar[str] = "mamba2"
    implementation: ClassVar[str] = "numba"

    steps: int
    """Steps in a chunk, a power of two."""
    rows: int
    """Rows of a matrix product that are held in registers at once."""
    channels: int
    """Its columns, a power of two."""
    task_channels: int
    """Channels that a thread takes at a time: whole heads, or an equal part of a wider head."""

    def __post_init__(self) -> None:
        self.check_power_of_two("steps", 8, CHUNK // 2)
        self.check_range("rows", 1, 12)
        self.check_power_of_two("channels", 4, 64)
        self.check_range("task_channels", 1, 8192)

    def head_parts(self, head_size: int) -> int:
        """Into how many equal parts a head is cut. None is narrower than a tile."""
        counts = range(1, max(head_size // self.channels, 1) + 1)
        exact = [count for count in counts if head_size % count == 0]
        return next((n for n in exact if head_size // n <= self.task_channels), exact[-1])

    @classmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        # A longer chunk passes over the state less often, but has more pairs of steps.
        return cls(32 if problem.states > 64 else 16, *_REGISTERS[device.family], 1024)

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        most, channels = _REGISTERS[device.family]
        return itertools.product((16, 32, 64), (most - 2, most), [channels], (384, 1024))

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        sizes = (24, 64, 128), (48, 32, 128), (24, 128, 256), (24, 64, 64), (24, 64, 16)
        return [(1, 512, *size) for size in sizes]

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        """With the task size, up to its own, that lets the last core finish first."""
        if problem.channels == 0:
            return self
        size, heads = problem.head_size, problem.band_width // problem.head_size
        channels = min(self.channels, max(power_of_two_from(size), LANES[device.family]))

        def time(tiles: Self) -> int:
            parts = tiles.head_parts(size)
            tasks = ceil_div(heads * parts, max(tiles.task_channels // (size // parts), 1))
            widest = ceil_div(heads * parts, tasks) * (size // parts)
            turns = ceil_div(problem.batch * problem.bands * tasks, device.cores)
            return turns * (widest + _SHARED_WORK)

        most = min(self.task_channels, problem.band_width)
        fewest = min(_FEWEST_SUMMED if direction == "backward" else channels, most)
        sizes = range(most, fewest - 1, -16)
        return min((replace(self, channels=channels, task_channels=n) for n in sizes), key=time)
