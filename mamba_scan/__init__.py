"""The Mamba selective scan for JAX."""

from mamba_scan._api import compute_mamba_scan, explain, mamba_step
from mamba_scan.backends import Explanation
from mamba_scan.tiles import CpuTiles, GpuTiles, TileConfig, TpuTiles

__version__ = "0.1.0"
__all__ = [
    "CpuTiles",
    "Explanation",
    "GpuTiles",
    "TileConfig",
    "TpuTiles",
    "compute_mamba_scan",
    "explain",
    "mamba_step",
]
