"""How the GPU kernels cut up Mamba-2's scan."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mamba_scan._rounding import power_of_two_from
from mamba_scan.ops.mamba2.operands import CHUNK
from mamba_scan.targets.gpu.chip import lack_of_shared_memory
from mamba_scan.tiles import Device, Problem, Tiles

SWEEP_STEPS = SWEEP_CHANNELS = 64
"""The side of the square that four warps multiply at once."""
_SIZES = 128, 64, 32, 16


@dataclass(frozen=True)
class Mamba2GpuTiles(Tiles):
    """Tiles of Mamba-2's scan on `"triton"`. Counts of states and channels are powers of two."""

    op: ClassVar[str] = "mamba2"
    implementation: ClassVar[str] = "triton"

    states: int
    """States that one program carries along time."""
    stages: int = 2
    """Chunks that such a program holds in shared memory, the one at hand included."""
    programs_per_sm: int = 2
    """The sequence is split until each multiprocessor has about this many programs."""
    gradient_states: int = 16
    """States of `b` or `c` whose gradient one program makes. The forward ignores this."""
    gradient_channels: int = 16
    """Channels that such a program takes at a time. The forward ignores this too."""

    def __post_init__(self) -> None:
        self.check_power_of_two("states", 16, 256)
        self.check_range("stages", 2, 4)
        self.check_range("programs_per_sm", 0, 8)
        self.check_power_of_two("gradient_states", 16, 128)
        self.check_power_of_two("gradient_channels", 16, 64)

    @classmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        """The largest that shared memory has room for."""
        # Float32 operands leave fewer registers for sums.
        gradients = _SIZES if problem.dtype == "bfloat16" else _SIZES[1:]
        options = (
            cls(states, 2, 2, *gradient).fit(device, direction, problem)
            for states, *gradient in itertools.product(_SIZES, gradients, _SIZES[1:])
            if gradient != [128, 16]  # it spills, and 64 by 32 takes fewer instructions
        )
        return next(tiles for tiles in options if not tiles.misfit(device, direction, problem))

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        gradients = ((128, 64, 32), (64, 32, 16)) if direction == "backward" else ((16,), (16,))
        return itertools.product((128, 64, 32), (2, 3), (1, 2, 4), *gradients)

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        sizes = (24, 64, 128), (128, 80, 128), (48, 32, 128), (24, 128, 256), (32, 64, 64)
        return [(batch, 4096, *size) for size in sizes for batch in (4, 1)]

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        states, channels = (
            max(power_of_two_from(n), 16) for n in (problem.states, problem.head_size)
        )
        tiles = replace(self, states=min(self.states, states))
        if direction == "forward":
            return replace(tiles, gradient_states=16, gradient_channels=16)
        return replace(
            tiles,
            gradient_states=min(self.gradient_states, states),
            gradient_channels=min(self.gradient_channels, channels),
        )

    def sweep_bytes(self, dtype: str, gate_size: int = 0) -> int:
        """An upper bound on shared memory, for this type of `x` and size of an element of `z`."""
        x, operand = _sizes(dtype)
        step = SWEEP_CHANNELS * (x + gate_size) + 2 * self.states * operand + 8 * operand
        stored = SWEEP_CHANNELS * max(4 * SWEEP_STEPS, 2 * self.states)
        return self.stages * SWEEP_STEPS * step + stored

    def gradient_bytes(self, dtype: str, shared_scores: bool = False) -> int:
        x, operand = _sizes(dtype)
        projection = CHUNK * self.gradient_states * operand
        turns = self.gradient_channels * (4 * CHUNK * x + 3 * self.gradient_states * operand)
        turns += 2 * CHUNK * 8 * operand + 2048  # the weights, and sums across warps
        stored = CHUNK * min(self.gradient_states, 64) * 4
        return 2 * projection + max(turns, stored) + shared_scores * CHUNK * CHUNK * operand

    def misfit(self, device: Device, direction: str, problem: Problem) -> str | None:
        needed = self.sweep_bytes(problem.dtype)
        if direction == "backward":
            needed = max(needed, self.gradient_bytes(problem.dtype))
        return lack_of_shared_memory(needed, device, f"the {direction} with {self}")


def _sizes(dtype: str) -> tuple[int, int]:
    """The bytes of an element of `x`, and at most of any other operand of a product."""
    return {"bfloat16": (2, 2), "float16": (2, 4)}.get(dtype, (4, 4))
