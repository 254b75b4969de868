"""How the CPU kernels cut up a scan."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from mamba_scan._rounding import power_of_two_from
from mamba_scan.targets.cpu import LANES
from mamba_scan.tiles import Device, Problem, Tiles

_TASKS_PER_CORE = {"forward": 4, "backward": 2}  # each backward task has sums of its own to write
_CHAINS = 4  # states that a narrow strip advances together, so that none waits on itself
_MANY_ROWS = 512  # whose tasks take as long to start as the call does
_FEWEST_SUMMED = 32  # channels that db and dc are summed over; or the sums outgrow the inputs


@dataclass(frozen=True)
class CpuTiles(Tiles):
    """Tiles of the selective scan on `"numba"`. All are powers of two."""

    op: ClassVar[str] = "mamba1"
    implementation: ClassVar[str] = "numba"

    states: int
    """States held in registers at once."""
    channels: int
    """Channels held in registers at once."""
    task_channels: int
    """Channels that a thread takes at a time."""

    def __post_init__(self) -> None:
        self.check_power_of_two("states", 1, 8)
        self.check_power_of_two("channels", 1, 64)
        self.check_power_of_two("task_channels", self.channels, 4096)

    @classmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        # Wide tasks share their reading of b and c, but each thread has scratch for all its states.
        task_channels = min(max(2**17 // power_of_two_from(problem.states), 128), 512)
        return cls(2, 2 * LANES[device.family], task_channels)

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        return (
            (rows, vectors * LANES[device.family], task_channels)
            for rows, vectors in itertools.product((1, 2, 4), repeat=2)
            if rows <= power_of_two_from(problem.states) and 2 <= rows * vectors <= 8
            for task_channels in (64, 128, 512, 1024)
        )

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        sizes, rows = (16, 64, 128, 32, 8, 256, 4), ((4, 1024), (1, 256))
        return [(batch, 512, channels, states) for states in sizes for batch, channels in rows]

    @classmethod
    def too_thin(cls, problem: Problem) -> bool:
        # A task has one row. With no states to sum over, XLA lays many rows along its lanes.
        thin = problem.states == 1 and problem.length * problem.channels < LANES["avx2"]
        return thin and problem.batch >= _MANY_ROWS

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        width = power_of_two_from(problem.band_width)
        channels = min(self.channels, width)
        states = max(self.states, min(self.states * self.channels // channels, _CHAINS))
        # A single step streams through the state, which goes fastest in long runs.
        single_step = problem.length == 1 and direction == "forward"
        task = min(4096 if single_step else self.task_channels, width)
        narrowest = channels if direction == "forward" else max(channels, _FEWEST_SUMMED)
        while task > narrowest and problem.blocks(task) < _TASKS_PER_CORE[direction] * device.cores:
            task //= 2
        return type(self)(states, channels, task)
