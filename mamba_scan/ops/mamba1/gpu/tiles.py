"""How the GPU kernels cut up a scan."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mamba_scan._rounding import ceil_div, power_of_two_from
from mamba_scan.ops.mamba1.operands import CHUNK
from mamba_scan.targets.gpu.chip import SCHEDULERS, WARP, lack_of_shared_memory
from mamba_scan.tiles import Device, Problem, Tiles

_FEWEST_SUMMED = 32  # channels that db and dc are summed over; or the sums outgrow the inputs


@dataclass(frozen=True)
class GpuTiles(Tiles):
    """Tiles of the selective scan on `"triton"`. All but `warps_per_sm` are powers of two."""

    op: ClassVar[str] = "mamba1"
    implementation: ClassVar[str] = "triton"

    states: int
    """States that one program owns."""
    channels: int
    """Channels that one program owns."""
    thread_states: int
    """States in one thread's registers."""
    thread_channels: int
    """Channels in one thread's registers."""
    steps: int
    """Steps unrolled between two exchanges with memory."""
    warps_per_sm: int = 8
    """The sequence is split across programs until each multiprocessor has about this many warps."""

    def __post_init__(self) -> None:
        self.check_power_of_two("states", 1, 256)
        self.check_power_of_two("channels", 1, 512)
        self.check_power_of_two("thread_states", 1, min(self.states, 16))
        self.check_power_of_two("thread_channels", 1, min(self.channels, 8))
        self.check_power_of_two("steps", 2, CHUNK)
        self.check_range("warps_per_sm", 0, 64)
        if not WARP <= self.threads <= 16 * WARP:
            raise ValueError(f"{self} has {self.threads} threads a program; expected 32 to 512.")
        if self.steps < self.fewest_steps:
            raise ValueError(f"{self} needs {self.fewest_steps} steps to give each warp a share.")
        if self.thread_updates > 512:
            raise ValueError(
                f"{self} unrolls {self.thread_updates} updates a thread; expected at most 512."
            )

    @property
    def threads(self) -> int:
        return self.states // self.thread_states * (self.channels // self.thread_channels)

    @property
    def warps(self) -> int:
        return self.threads // WARP

    @property
    def fewest_steps(self) -> int:
        """With fewer, several warps would stage the same inputs at the same address."""
        return 2 if self.warps == 1 else max(2, self.threads // min(self.states, self.channels))

    @property
    def thread_updates(self) -> int:
        """State updates that a thread makes in one trip of the unrolled loop."""
        return self.thread_states * self.thread_channels * self.steps

    @property
    def exchanges_at_once(self) -> bool:
        """Whether the backward's sums have room side by side in any chip's shared memory."""
        return self.steps * self.states * self.channels <= 8192

    @property
    def is_thin(self) -> bool:
        """Whether a thread's patch is smaller than the usual 4 by 2."""
        return self.thread_states * self.thread_channels < 8

    def for_summaries(self) -> Self:
        """One span of each row has no summary, so thinner patches keep the chip as full."""
        states = min(self.states, 32)
        return type(self)(states, WARP, min(states, 4), thread_channels=1, steps=CHUNK)

    @classmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        """A thread's work is the same at every state size: more states mean more threads."""
        forward = direction == "forward"
        states = min(power_of_two_from(problem.states), 64 if forward else 32)
        thread_states = min(states, 4)
        one_warp = WARP * 2 * thread_states // states
        channels = max(one_warp, 16 if forward else _FEWEST_SUMMED)
        return cls(states, channels, thread_states, thread_channels=2, steps=16 if forward else 8)

    @classmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        # Narrower backward tiles would write partial sums of more than a fifth of [B, L, S, D].
        forward, states = direction == "forward", power_of_two_from(problem.states)
        return itertools.product(
            sorted({min(states, size) for size in ((32, 64, 128) if forward else (32, 64))}),
            (8, 16, 32, 64) if forward else (32, 64, 128),
            sorted({min(states, size) for size in (2, 4, 8)}),
            (1, 2, 4),
            (8, 16) if forward else (4, 8),
            (4, 8, 16),
        )

    @classmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        sizes = 16, 64, 128, 32, 8, 256, 4
        return [(batch, 2048, 1536, states) for states in sizes for batch in (8, 1)]

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        width = power_of_two_from(problem.band_width)
        tiles = replace(self, channels=min(self.channels, max(width, self.channels // self.warps)))
        single_step = problem.length == 1 and direction == "forward"
        return replace(tiles, steps=tiles.fewest_steps) if single_step else tiles

    def balanced(self, device: Device, direction: str, problem: Problem) -> Self:
        """Finer, where a call would load the chip unevenly yet is too large to split in time."""

        def programs(tiles: GpuTiles) -> int:
            return problem.blocks(tiles.channels) * ceil_div(problem.states, tiles.states)

        def busiest(tiles: GpuTiles) -> int:
            return ceil_div(programs(tiles), device.cores) * tiles.warps

        if direction == "forward":
            # Below this range of warps a scheduler, the sequence is split. Within it, half warps
            # would share the work out evenly, or at least hide each other's waits.
            uneven = 2 / 3 < programs(self) * self.warps / (SCHEDULERS * device.cores) <= 3 / 2
            if uneven and 2 * self.fewest_steps <= self.steps:
                # Twice the warps with half the work each, for 8% more instructions.
                return replace(self, thread_channels=1)
        else:
            uneven = programs(self) >= device.cores and self.channels > _FEWEST_SUMMED
        if not uneven or self.warps == 1:
            return self
        half = replace(self, channels=self.channels // 2)
        return half if busiest(half) <= 0.8 * busiest(self) else self

    def shared_bytes(self, direction: str) -> int:
        """An upper bound, with every option on."""
        states, channels, steps = self.states, self.channels, self.steps
        patch = states * channels
        if direction == "forward":
            return 4 * (steps * 2 * (channels + states) + steps * patch // self.thread_states)
        staged = CHUNK * (4 * channels + states) + steps * (2 * channels + states)
        sums = steps * patch // self.thread_channels, 2 * steps * patch // self.thread_states
        exchanged = sum(sums) if self.exchanges_at_once else max(sums)
        return 4 * (staged + CHUNK // steps * patch + exchanged)

    def misfit(self, device: Device, direction: str, problem: Problem) -> str | None:
        what = f"the {direction} with {self}"
        return lack_of_shared_memory(self.shared_bytes(direction), device, what)

    def waste(self, device: Device, direction: str, problem: Problem) -> str | None:
        from mamba_scan.ops.mamba1.gpu.counts import count  # it needs Triton

        # The bare scan is judged: options add a few registers to any tiles.
        shape = problem.batch, problem.length, problem.channels, problem.states
        found = count(device, direction, self, shape, problem.dtype)
        if not found.warps_per_scheduler:
            return "does not fit on a multiprocessor"
        return f"spills {found.spills:.2f} values an update" if found.spills else None
