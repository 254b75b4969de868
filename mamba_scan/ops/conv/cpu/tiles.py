"""How the CPU kernels cut up a convolution."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from mamba_scan._rounding import power_of_two_from
from mamba_scan.targets.cpu import LANES
from mamba_scan.tiles import Device, Problem, Tiles

_TASKS_PER_CORE = 4
_NARROWEST = 4  # channels in a vector
_ROWS_OF_A_STEP = 8  # from which the kernels are level with XLA
_SHORTEST_RUN = 64  # channels; with fewer, two tasks would share many of their cache lines


@dataclass(frozen=True)
class ConvCpuTiles(Tiles):
    """Tiles of the convolution on `"numba"`. Both are powers of two."""

    op: ClassVar[str] = "conv"
    implementation: ClassVar[str] = "numba"

    channels: int
    """Channels held in registers at once."""
    task_channels: int
    """The most channels that a thread takes at a time."""

    def __post_init__(self) -> None:
        self.check_power_of_two("channels", _NARROWEST, 64)
        self.check_power_of_two("task_channels", self.channels, 4096)

    @classmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        # Wide tasks read long runs of memory, but their windows must stay in the cache.
        room = 4096 // power_of_two_from(problem.states)
        vectors = 2 if direction == "forward" else 4
        return cls(vectors * LANES[device.family], max(room, _SHORTEST_RUN))

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        widths = (vectors * LANES[device.family] for vectors in (2, 4, 8))
        return itertools.product(widths, (128, 256, 1024, 2048))

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        return [(1, 2048, 1536, 4), (8, 512, 2048, 4), (1, 512, 256, 4)]

    @classmethod
    def too_thin(cls, problem: Problem) -> bool:
        # A task copies its weights before it starts, which one step of a few rows does not repay.
        lone_step = problem.length == 1 and problem.batch < _ROWS_OF_A_STEP
        return lone_step or problem.channels < _NARROWEST

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        width = max(power_of_two_from(problem.channels), _NARROWEST)
        task = min(self.task_channels, width)

        def uneven(tasks: int) -> bool:
            return tasks < _TASKS_PER_CORE * device.cores and tasks % device.cores != 0

        while task > _SHORTEST_RUN and uneven(problem.blocks(task)):
            task //= 2
        return type(self)(min(self.channels, task), task)
