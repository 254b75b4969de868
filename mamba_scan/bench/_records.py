"""Records: JSON files with the `device`, the `config` of a run, and its `results`, a row a case."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import rich.console
import rich.progress

import mamba_scan
from mamba_scan._files import BadInput, write_atomically
from mamba_scan.bench._device import describe_device
from mamba_scan.bench._sides import git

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
        "device": describe_device(),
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
