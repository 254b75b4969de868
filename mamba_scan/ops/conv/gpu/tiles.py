"""How the GPU kernels cut up a convolution."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import jax.numpy as jnp

from mamba_scan._rounding import ceil_div, power_of_two_from, round_up
from mamba_scan.targets.gpu.chip import WARP
from mamba_scan.tiles import Device, Problem, Tiles

_WIDEST_ACCESS = 16  # bytes
_THREAD_TAPS = 32  # with more taps times channels, a thread's backward runs out of registers
_SHORTEST_SPAN = 16  # steps; or the weights and the steps at its edges would be most of its work
_LONGEST_SPAN = 2048  # or the weights' gradients would lose accuracy, summed step by step


@dataclass(frozen=True)
class ConvGpuTiles(Tiles):
    """Tiles of the convolution on `"triton"`. The first three are powers of two."""

    op: ClassVar[str] = "conv"
    implementation: ClassVar[str] = "triton"

    thread_channels: int
    """Channels in one thread's registers."""
    warps: int
    """Of one program, side by side along the channels."""
    steps: int
    """Steps that are loaded together, while the ones before are worked on."""
    warps_per_sm: int
    """The sequence is split across programs until each multiprocessor has about this many warps."""
    ahead: int = 0
    """Steps between a load and the request that brings its data into the cache. Zero for none."""

    def __post_init__(self) -> None:
        self.check_power_of_two("thread_channels", 1, 8)
        self.check_power_of_two("warps", 1, 8)
        self.check_power_of_two("steps", 1, 16)
        self.check_range("warps_per_sm", 0, 1024)
        self.check_range("ahead", 0, 64)

    @property
    def channels(self) -> int:
        return self.thread_channels * WARP * self.warps

    def span_length(self, device: Device, problem: Problem, overlap: int = 0) -> int:
        """Steps that one program owns. With the `overlap` that it walks too, whole loads."""
        spans = device.cores * self.warps_per_sm // (problem.blocks(self.channels) * self.warps)
        steps = min(max(ceil_div(problem.length, max(spans, 1)), _SHORTEST_SPAN), _LONGEST_SPAN)
        return round_up(steps + overlap, self.steps) - overlap

    @classmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        widest = _WIDEST_ACCESS // jnp.dtype(problem.dtype).itemsize
        # The backward's registers leave room for few loads in flight, so it asks the cache ahead.
        return cls(widest, 4, 4, 64) if direction == "forward" else cls(widest, 4, 2, 16, 4)

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        waves = (16, 64, 256) if direction == "forward" else (8, 16, 48)
        return itertools.product((4, 8), (4,), (2, 4), waves, (0, 4))

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        return [(8, 2048, 4096, 4), (1, 2048, 4096, 4), (1, 2048, 1536, 4)]

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        taps = power_of_two_from(problem.states)
        # A thread's channels are moved as one, so they must start at a multiple of their number.
        held = math.gcd(self.thread_channels, problem.channels, max(_THREAD_TAPS // taps, 1))
        held = min(held, power_of_two_from(ceil_div(problem.channels, WARP)))
        warps = math.gcd(self.warps, ceil_div(problem.channels, held * WARP))
        steps = min(self.steps, power_of_two_from(problem.length), max(2 * _THREAD_TAPS // taps, 1))
        ahead = self.ahead if problem.length > steps + self.ahead else 0
        return type(self)(held, warps, steps, self.warps_per_sm, ahead)
