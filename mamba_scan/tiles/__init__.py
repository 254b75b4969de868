"""How a scan is cut into tiles, and which tiles each device gets."""

from mamba_scan.tiles._config import (
    DIRECTIONS,
    TILE_TYPES,
    CpuTiles,
    Device,
    GpuTiles,
    TileConfig,
    Tiles,
    TpuTiles,
)
from mamba_scan.tiles._limits import misfit
from mamba_scan.tiles._lookup import look_up
from mamba_scan.tiles._rule import CPU_LANES, by_rule, fit, resized_for_tpu
from mamba_scan.tiles._table import Key, Table

__all__ = [
    "CPU_LANES",
    "DIRECTIONS",
    "TILE_TYPES",
    "CpuTiles",
    "Device",
    "GpuTiles",
    "Key",
    "Table",
    "TileConfig",
    "Tiles",
    "TpuTiles",
    "by_rule",
    "fit",
    "look_up",
    "misfit",
    "resized_for_tpu",
]
