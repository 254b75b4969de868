"""Is it faster, and is it still right? Interleaved A/B timing, parity audits, and their records."""

from mamba_scan.bench._cases import DTYPES, MODES, OPTIONS, Case
from mamba_scan.bench._check import check
from mamba_scan.bench._clock import device_lock, interleave
from mamba_scan.bench._compare import ROUNDS, compare, regressions
from mamba_scan.bench._records import Interrupted, read_record
from mamba_scan.bench._statistics import FEWEST_SAMPLES
from mamba_scan.bench._tables import markdown, print_record

__all__ = [
    "DTYPES",
    "FEWEST_SAMPLES",
    "MODES",
    "OPTIONS",
    "ROUNDS",
    "Case",
    "Interrupted",
    "check",
    "compare",
    "device_lock",
    "interleave",
    "markdown",
    "print_record",
    "read_record",
    "regressions",
]
