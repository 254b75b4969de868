"""All that a GPU kernel is specialised on. Batch and length are left to run time."""

import math
from dataclasses import dataclass

from mamba_scan._rounding import ceil_div, round_up
from mamba_scan.core.arrays import present
from mamba_scan.ops.mamba1.gpu.tiles import GpuTiles
from mamba_scan.ops.mamba1.operands import CHUNK, WEIGHTS, Mode, Operands

# Splitting takes every exponential twice. The forward does little else, so two parts gain nothing.
_FEWEST_SPANS = {"forward": 3, "backward": 2}


@dataclass(frozen=True)
class Plan:
    direction: str
    tiles: GpuTiles
    channels: int
    states: int
    b_groups: int
    c_groups: int
    shared_weights: tuple[str, ...]
    """Weights that have one row for the whole batch."""
    softplus: bool
    reverse: bool
    in_place: bool
    """Whether the final state is written over the initial one."""
    long_rows: bool
    """Whether offsets within one batch row need 64 bits."""

    @classmethod
    def of(cls, direction: str, v: Operands, mode: Mode, tiles: GpuTiles) -> "Plan":
        _, states, channels = v.a.shape
        shared = tuple(name for name, w in present(v).items() if name in WEIGHTS and len(w) == 1)
        groups = v.b.shape[-2], v.c.shape[-2]
        switches = mode.delta_softplus, mode.reverse, mode.step
        long_rows = v.x.shape[1] * max(channels, max(groups) * states) >= 2**31
        return cls(direction, tiles, channels, states, *groups, shared, *switches, long_rows)

    @property
    def bands(self) -> int:
        return math.lcm(self.b_groups, self.c_groups)

    @property
    def band_width(self) -> int:
        return self.channels // self.bands

    @property
    def blocks_per_band(self) -> int:
        return ceil_div(self.band_width, self.tiles.channels)

    @property
    def channel_blocks(self) -> int:
        return self.bands * self.blocks_per_band

    @property
    def state_blocks(self) -> int:
        return ceil_div(self.states, self.tiles.states)

    def programs(self, batch: int, spans: int) -> int:
        return batch * spans * self.state_blocks * self.channel_blocks

    def span_length(self, batch: int, length: int, multiprocessors: int) -> int:
        """How many steps one program takes: a whole number of chunks."""
        warps = self.programs(batch, 1) * self.tiles.warps
        wanted = self.tiles.warps_per_sm * multiprocessors // warps
        # A program first folds the summaries of the spans before it, one after another.
        spans = min(wanted, math.isqrt(length) // 2)
        if spans < _FEWEST_SPANS[self.direction]:
            spans = 1
        return round_up(ceil_div(length, spans), CHUNK)
