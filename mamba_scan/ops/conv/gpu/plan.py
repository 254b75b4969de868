"""All that a GPU kernel is specialised on. Batch and length are left to run time."""

from dataclasses import dataclass, replace

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.conv.gpu.tiles import ConvGpuTiles
from mamba_scan.ops.conv.operands import Mode, Operands


@dataclass(frozen=True)
class Plan:
    tiles: ConvGpuTiles
    channels: int
    taps: int
    shared_weight: bool
    """Whether it has one row for the whole batch."""
    shared_bias: bool
    silu: bool
    reverse: bool
    masked: bool
    documents: bool
    pooled: bool
    in_place: bool = False
    """Whether final states overwrite the initial ones."""

    @classmethod
    def of(cls, v: Operands, mode: Mode, tiles: ConvGpuTiles) -> "Plan":
        return cls(
            replace(tiles, warps_per_sm=0),  # which decides only the grid
            channels=v.x.shape[2],
            taps=v.taps,
            shared_weight=len(v.weight) == 1,
            shared_bias=v.bias is None or len(v.bias) == 1,
            silu=mode.activation == "silu",
            reverse=mode.reverse,
            masked=v.mask is not None,
            documents=v.restarts is not None,
            pooled=v.pool is not None,
        )

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.tiles.channels)
