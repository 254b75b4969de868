"""How the TPU kernels cut up a scan."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from mamba_scan._rounding import power_of_two_from, round_up
from mamba_scan.ops.mamba1.gpu.tiles import GpuTiles
from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.targets.tpu import LANES, vmem_limit
from mamba_scan.tiles import Device, Problem, Tiles


@dataclass(frozen=True)
class TpuTiles(Tiles):
    """Tiles of the selective scan on `"pallas"`: the block of `x` that is in VMEM at a time."""

    op: ClassVar[str] = "mamba1"
    implementation: ClassVar[str] = "pallas"

    steps: int
    """A multiple of 32."""
    channels: int
    """A multiple of 128."""

    def __post_init__(self) -> None:
        for name, unit in (("steps", CHUNK), ("channels", LANES)):
            self.check_range(name, unit, 1 << 16)
            if getattr(self, name) % unit:
                raise ValueError(f"{name} is {getattr(self, name)}; expected a multiple of {unit}.")

    @classmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        # The state stays in about 16 vector registers, and the rest in VMEM.
        channels = min(max(16 * 1024 // power_of_two_from(problem.states), LANES), 1024)
        roomy = (cls(steps, channels) for steps in (512, 256, 128, 64))
        fitting = (tiles for tiles in roomy if not tiles.misfit(device, direction, problem))
        return next(fitting, cls(CHUNK, channels))

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        return itertools.product((32, 64, 128, 256, 512, 1024), (128, 256, 512, 1024, 2048))

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        return GpuTiles.tuning_shapes()

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        steps = max(power_of_two_from(problem.length), CHUNK)
        channels = max(power_of_two_from(problem.band_width), LANES)
        return type(self)(min(self.steps, steps), min(self.channels, channels))

    def resized(self, steps: int | None, channels: int | None) -> Self:
        steps, channels = int(steps or self.steps), int(channels or self.channels)
        return type(self)(round_up(steps, CHUNK), round_up(channels, LANES))

    def misfit(self, device: Device, direction: str, problem: Problem) -> str | None:
        needed, room = self._vmem_bytes(direction, problem.states), vmem_limit(device)
        if needed <= room:
            return None
        return (
            f"at S = {problem.states}, the {direction} with {self} may need {needed:,} bytes of "
            f"VMEM, and the {device.kind} has {room:,}."
        )

    def _vmem_bytes(self, direction: str, states: int) -> int:
        """With every option on. Blocks are double-buffered, and padded to 8 by 128."""
        chunks, rows = self.steps // CHUNK, round_up(states, 8)
        state, by_step = rows * self.channels, self.steps * self.channels
        columns, flags = chunks * rows * LANES, self.steps * LANES
        if direction == "forward":
            blocks, scratch = 4 * by_step + (chunks + 3) * state + 2 * columns + flags, state
        else:
            blocks = 7 * by_step + (chunks + 6) * state + 4 * columns + flags
            scratch = CHUNK * state
        spilled = 24 * CHUNK * self.channels + 8 * state + 4 * rows * LANES
        return 4 * (2 * blocks + scratch + spilled)
