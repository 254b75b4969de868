"""How a scan is cut into tiles, and which tiles each device gets."""

from mamba_scan.tiles._config import (
    DIRECTIONS,
    TILE_TYPES,
    TPU_LANES,
    CpuTiles,
    Device,
    GpuTiles,
    TileConfig,
    Tiles,
    TpuTiles,
)
from mamba_scan.tiles._fit import fit, resized_for_tpu
from mamba_scan.tiles._limits import (
    RESERVED_SHARED_BYTES,
    SCHEDULERS,
    gpu_limits,
    misfit,
    vmem_limit,
)
from mamba_scan.tiles._lookup import look_up
from mamba_scan.tiles._rule import CPU_LANES, by_rule
from mamba_scan.tiles._table import Key, Table
from mamba_scan.tiles._tuned import store, tuned_path, tuned_table

__all__ = [
    "CPU_LANES",
    "DIRECTIONS",
    "RESERVED_SHARED_BYTES",
    "SCHEDULERS",
    "TILE_TYPES",
    "TPU_LANES",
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
    "gpu_limits",
    "look_up",
    "misfit",
    "resized_for_tpu",
    "store",
    "tuned_path",
    "tuned_table",
    "vmem_limit",
]
