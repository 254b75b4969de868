"""Records: JSON files with the `device`, the `config` of a run, and its `results`, a row a case."""

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import rich.console
import rich.progress

import mamba_scan
from mamba_scan._files import BadInput, is_stream, require_writable, write_atomically
from mamba_scan.bench._device import describe_device
from mamba_scan.bench._sides import git

SCHEMA_VERSION = 2
Record = dict[str, Any]
Row = dict[str, Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the `record` of the rows that were finished."""

    def __init__(self, record: Record) -> None:
        self.record = record


class Unsaved(OSError):
    """The `record` could not be written after all, as when the disk fills up."""

    def __init__(self, message: str, record: Record) -> None:
        super().__init__(message)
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
        "device": describe_device(),
        "config": {"note": "", "commit": commit, "version": mamba_scan.__version__, **config},
        "results": [],
    }


def collect(
    record: Record,
    rows: Iterable[Row],
    out: str | Path | None,
    inputs: Iterable[str | Path | None] = (),
) -> Record:
    """Adds rows as they come, saving after each, so that an interruption loses none.

    A pipe or a device gets the record once, at the end. `out` may not be one of the `inputs`.
    """
    path = None if out is None else Path(out)
    if path:
        require_writable(path, inputs)
        _as_json(record)
    try:
        for row in rows:
            record["results"].append(row)
            if path and not is_stream(path):
                _save(record, path)
    except KeyboardInterrupt:
        record["config"]["interrupted"] = True
        raise Interrupted(record) from None
    finally:
        if path and (record["results"] or record.get("contests")):  # an empty one replaces no file
            _save(record, path)
    return record


def _save(record: Record, path: Path) -> None:
    try:
        write_atomically(path, _as_json(record))
    except OSError as error:
        raise Unsaved(f"{path} could not be written: {error.strerror}.", record) from None


def _as_json(record: Record) -> str:
    """A number that is not finite becomes null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [finite(each) for each in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(record), indent=1, ensure_ascii=False) + "\n"


def with_progress(items: Any, description: str, show: bool) -> Iterator[Any]:
    """A bar in a terminal, and a line for each item in a log."""
    console = rich.console.Console(stderr=True)
    # Drawn only between items: a thread that animated it would disturb the timing.
    bar: Any = {
        "auto_refresh": False,
        "transient": True,
        "disable": not (show and console.is_terminal),
    }
    for number, item in enumerate(
        rich.progress.track(items, description, console=console, **bar), 1
    ):
        if show and not console.is_terminal:
            print(f"{description} {number} of {len(items)}", file=sys.stderr, flush=True)
        yield item
