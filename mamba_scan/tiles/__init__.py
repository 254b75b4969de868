"""How a scan is cut into tiles, and which tiles each device gets."""

from mamba_scan.tiles._config import (
    DIRECTIONS,
    TILE_TYPES,
    CpuTiles,
    Device,
    GpuTiles,
    TileConfig,
    Tiles,
)
from mamba_scan.tiles._lookup import look_up
from mamba_scan.tiles._rule import CPU_LANES

__all__ = [
    "CPU_LANES",
    "DIRECTIONS",
    "TILE_TYPES",
    "CpuTiles",
    "Device",
    "GpuTiles",
    "TileConfig",
    "Tiles",
    "look_up",
]
