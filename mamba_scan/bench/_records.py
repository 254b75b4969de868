"""Records: JSON files with the `device`, the `config` of a run, and its `results`, a row a case."""

import contextlib
import os
import platform
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jax
import msgspec
import rich.console
import rich.progress

import mamba_scan
from mamba_scan._files import BadInput, convert, read_json, write_atomically
from mamba_scan.bench._cases import Case
from mamba_scan.bench._sides import Side, git

SCHEMA_VERSION = 1
Record = dict[str, Any]
Row = dict[str, Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the `record` of the rows that were finished."""

    def __init__(self, record: Record) -> None:
        self.record = record


def new_record(kind: str, **config: Any) -> Record:
    commit = None
    with contextlib.suppress(BadInput):
        package = str(Path(mamba_scan.__file__).parent)
        git("-C", package, "ls-files", "--error-unmatch", "__init__.py")
        commit = git("-C", package, "describe", "--always", "--dirty").decode().strip()
    return {
        "schema_version": SCHEMA_VERSION,
        "kind": kind,
        "device": _describe_device(),
        "config": {"note": "", "commit": commit, "version": mamba_scan.__version__, **config},
        "results": [],
    }


def collect(record: Record, rows: Iterable[Row], out: str | Path | None) -> Record:
    """Adds rows as they come, saving after each, so that an interruption loses none."""
    path = None if out is None else Path(out)
    if path:
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise BadInput(f"{path} cannot be written.")
    try:
        for row in rows:
            record["results"].append(row)
            save(record, path)
    except KeyboardInterrupt:
        record["config"]["interrupted"] = True
        save(record, path)
        raise Interrupted(record) from None
    return record


def save(record: Record, path: str | Path | None) -> None:
    """A number that is not finite becomes null. A record with no rows replaces no file."""
    if path and record["results"]:
        text = msgspec.json.format(msgspec.json.encode(record), indent=1).decode()
        write_atomically(Path(path), text + "\n")


def with_progress(items: Any, description: str, show: bool) -> Iterable[Any]:
    console = rich.console.Console(stderr=True)
    # Drawn only between items: a thread that animated it would disturb the timing.
    return rich.progress.track(
        items, description, console=console, auto_refresh=False, transient=True, disable=not show
    )


def _describe_device() -> dict[str, Any]:
    device = jax.local_devices()[0]
    found = Side("default").explain(Case(1, 1, 1, 1))
    gpu, limit = device.platform == "gpu", (device.memory_stats() or {}).get("bytes_limit")
    driver, memory_gb = None, limit and limit / 2**30
    if gpu:
        with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
            query = ["--query-gpu=driver_version,memory.total", "--format=csv,noheader,nounits"]
            driver, mib = subprocess.check_output(["nvidia-smi", "-i0", *query], text=True).split(
                ","
            )
            memory_gb = float(mib) / 1024
    torch = _version("torch")
    return {
        "jax": jax.__version__,
        "backend": device.platform,
        "devices": [str(each) for each in jax.local_devices()],
        "python": platform.python_version(),
        "device_kind": found.device.kind if found and found.device else device.device_kind,
        "cpus": os.cpu_count(),
        "gpu": device.device_kind if gpu else None,
        "driver": driver,
        "gpu_memory_gb": memory_gb and round(memory_gb, 1),
        "torch": torch,
        "torch_cuda": _version("cuda-toolkit") if torch else None,
        **{package: _version(package) for package in ("triton", "numba")},
    }


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


# What the readers of a record rely on. Anything else in it is kept, and not looked at.
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e300)]
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _Case(TypedDict):
    batch: _Size
    seq: _Size
    dim: _Size
    state: _Size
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


class _CheckRow(_Case):
    status: Literal["pass", "fail"]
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
    kind = convert(record, _Header, path).get("kind", "bench")
    convert(record, {"bench": _Bench, "check": _Check, "gate": _Gate}[kind], path)
    return {"kind": kind} | record
