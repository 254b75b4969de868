"""Reads a record back, and checks all that its readers rely on. Anything else is kept unseen."""

from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from mamba_scan._files import BadInput, convert, read_json
from mamba_scan.bench._records import SCHEMA_VERSION, Record

MOST_ROWS = 10_000

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e300)]
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _Case(TypedDict):
    batch: _Size
    seq: _Size
    dim: _Size
    state: _Size
    op: NotRequired[str]
    head_size: NotRequired[_Size | None]
    mode: str
    dtype: NotRequired[str]
    options: NotRequired[list[str]]
    error: NotRequired[str | None]


class _Timed(TypedDict, total=False):
    side: str
    q1: _Positive
    q3: _Positive
    kernel: dict[str, Any] | None


class _Tuning(TypedDict):
    outcome: str


class _BenchRow(_Case):
    before_ms: _Positive | None
    after_ms: _Positive | None
    iqr_overlap: bool | None
    speedup_ci95: NotRequired[tuple[_Positive, _Positive] | None]
    verdict: NotRequired[Literal["faster", "slower"] | None]
    before: NotRequired[_Timed]
    after: NotRequired[_Timed]
    tuning: NotRequired[_Tuning]


class _Difference(TypedDict):
    different_elements: int | None
    relative_error: float | None
    limit: NotRequired[_Positive | None]


class _CheckRow(_Case):
    status: Literal["pass", "fail"]
    implementation: NotRequired[str | None]
    arrays: dict[str, _Difference]


class _Header(TypedDict):
    schema_version: NotRequired[int]
    kind: NotRequired[Literal["bench", "check", "gate"]]
    device: dict[str, Any]
    config: dict[str, Any]


class _Bench(TypedDict):
    results: list[_BenchRow]


class _Check(TypedDict):
    status: Literal["pass", "fail", "incomplete"]
    results: list[_CheckRow]


class _GateRow(TypedDict):
    window: int
    kl: float | None
    top1_agreement: float
    status: Literal["pass", "fail"]


class _Gate(TypedDict):
    status: Literal["pass", "fail", "incomplete"]
    results: list[_GateRow]
    summary: NotRequired[dict[str, dict[str, float | None]]]


def read_record(path: str | Path) -> Record:
    """A record with no `schema_version` or `kind` is taken for an A/B with medians only."""
    path = Path(path)
    record = read_json(path)
    version = convert(record, dict, path).get("schema_version", 0)
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise BadInput(f"{path} has schema version {version}. Upgrade mamba_scan to read it.")
    if isinstance(rows := record.get("results"), list) and len(rows) > MOST_ROWS:
        raise BadInput(f"{path} has {len(rows):,} rows, and the limit is {MOST_ROWS:,}.")
    kind = convert(record, _Header, path).get("kind", "bench")
    convert(record, {"bench": _Bench, "check": _Check, "gate": _Gate}[kind], path)
    return {"kind": kind} | record
