"""How the CPU kernels cut up Mamba-2's scan."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mamba_scan._rounding import ceil_div, power_of_two_from
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.cpu import LANES
from mamba_scan.tiles import Device, Problem, Tiles

_REGISTERS = {"avx512": (8, 32), "avx2": (6, 16), "neon": (6, 16), "sse": (4, 8)}
"""Rows and channels of a tile of sums that keeps the multipliers busy and does not spill."""
_TASK_STATE = 48 << 10  # values: with the rest, a task's states stay in the second-level cache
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
        steps = 32 if problem.states >= 32 else 16
        task_channels = min(max(_TASK_STATE // max(problem.states, 1), 128), 1024)
        return cls(steps, *_REGISTERS[device.family], task_channels)

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        return (
            (steps, rows, vectors * LANES[device.family], task_channels)
            for steps in (16, 32, 64)
            for rows, vectors in ((4, 2), (6, 2), (8, 2), (6, 4))
            for task_channels in (128, 256, 384, 768)
        )

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        sizes = (24, 64, 128), (48, 32, 128), (24, 128, 256), (24, 64, 64), (24, 64, 16)
        return [(1, 512, *size) for size in sizes]

    def balanced(self, device: Device, direction: str, problem: Problem) -> Self:
        """With the task size that lets the last core finish first."""
        size, heads = problem.head_size, problem.band_width // problem.head_size

        def time(task_channels: int) -> int:
            parts = replace(self, task_channels=task_channels).head_parts(size)
            tasks = ceil_div(heads * parts, max(task_channels // (size // parts), 1))
            widest = ceil_div(heads * parts, tasks) * (size // parts)
            turns = ceil_div(problem.batch * problem.bands * tasks, device.cores)
            return turns * (widest + _SHARED_WORK)

        if problem.length == 1 and direction == "forward":
            # A single step streams through the state, which goes fastest in long runs.
            self = replace(self, task_channels=2048)
        fewest = _FEWEST_SUMMED if direction == "backward" else self.channels
        sizes = range(self.task_channels, min(fewest, self.task_channels) - 1, -16)
        return replace(self, task_channels=min(sizes, key=time)) if problem.channels else self

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        narrowest = max(power_of_two_from(problem.head_size), LANES[device.family])
        task_channels = min(self.task_channels, max(problem.band_width, 1))
        return replace(self, channels=min(self.channels, narrowest), task_channels=task_channels)
