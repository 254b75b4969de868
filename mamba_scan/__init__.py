"""Mamba's kernels for JAX."""

from mamba_scan._explain import explain
from mamba_scan.core.choice import Explanation
from mamba_scan.ops.conv.api import causal_conv1d, causal_conv1d_step
from mamba_scan.ops.conv.cpu.tiles import ConvCpuTiles
from mamba_scan.ops.conv.gpu.tiles import ConvGpuTiles
from mamba_scan.ops.mamba1.api import compute_mamba_scan, mamba_step
from mamba_scan.ops.mamba1.cpu.tiles import CpuTiles
from mamba_scan.ops.mamba1.gpu.tiles import GpuTiles
from mamba_scan.ops.mamba1.tpu.tiles import TpuTiles
from mamba_scan.ops.mamba2.api import compute_mamba2_scan, mamba2_step
from mamba_scan.ops.mamba2.cpu.tiles import Mamba2CpuTiles
from mamba_scan.ops.mamba2.gpu.tiles import Mamba2GpuTiles
from mamba_scan.tiles import TileConfig

__version__ = "0.1.0"
__all__ = [
    "ConvCpuTiles",
    "ConvGpuTiles",
    "CpuTiles",
    "Explanation",
    "GpuTiles",
    "Mamba2CpuTiles",
    "Mamba2GpuTiles",
    "TileConfig",
    "TpuTiles",
    "causal_conv1d",
    "causal_conv1d_step",
    "compute_mamba2_scan",
    "compute_mamba_scan",
    "explain",
    "mamba2_step",
    "mamba_step",
]
