"""Is it faster, and is it still right? Interleaved A/B timing, parity audits, and their records.

The manual covers `Case`, `check`, `compare` and records. The rest serves the tuner and commands.
"""

from mamba_scan.bench._cases import (
    DEFAULT_OP,
    DTYPES,
    FINAL_STATE,
    MODES,
    Case,
    operator_named,
    options_of,
)
from mamba_scan.bench._check import check
from mamba_scan.bench._clock import device_lock, interleave
from mamba_scan.bench._compare import ROUNDS, Run, compare, race, regressions
from mamba_scan.bench._host import Host, Work, describe
from mamba_scan.bench._parity import Truth
from mamba_scan.bench._reading import read_record
from mamba_scan.bench._records import (
    Interrupted,
    Record,
    Row,
    Unsaved,
    collect,
    new_record,
    with_progress,
)
from mamba_scan.bench._rows import shape_name
from mamba_scan.bench._sides import Side, SideLike, spell
from mamba_scan.bench._statistics import FEWEST_SAMPLES
from mamba_scan.bench._tables import markdown, print_record
from mamba_scan.bench._tokens import read_tokens
from mamba_scan.bench._worker import Worker

__all__ = [
    "DEFAULT_OP",
    "DTYPES",
    "FEWEST_SAMPLES",
    "FINAL_STATE",
    "MODES",
    "ROUNDS",
    "Case",
    "Host",
    "Interrupted",
    "Record",
    "Row",
    "Run",
    "Side",
    "SideLike",
    "Truth",
    "Unsaved",
    "Work",
    "Worker",
    "check",
    "collect",
    "compare",
    "describe",
    "device_lock",
    "interleave",
    "markdown",
    "new_record",
    "operator_named",
    "options_of",
    "print_record",
    "race",
    "read_record",
    "read_tokens",
    "regressions",
    "shape_name",
    "spell",
    "with_progress",
]
