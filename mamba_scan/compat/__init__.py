"""The functions of mamba_ssm and causal-conv1d, with their argument names, order and layouts.

There B and C are arrays; the axes are written batch, dim, dstate, L and groups.
"""

from mamba_scan.compat._chunk_scan import mamba_chunk_scan_combined
from mamba_scan.compat._conv import causal_conv1d_fn, causal_conv1d_update
from mamba_scan.compat._selective_scan import selective_scan_fn
from mamba_scan.compat._state_update import selective_state_update

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
