"""Reading and writing the JSON files that users keep: tile tables and records."""

import json
import uuid
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class BadInput(ValueError):
    """Something that the user gave cannot be used. The message says what, and where."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None


def convert(data: Any, kind: type[T], path: Path) -> T:
    """`data` as a `kind`, or an error that names the place in the file."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: {error}") from None


def write_atomically(path: Path, text: str) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner can read; tables are shared.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
