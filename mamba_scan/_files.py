"""Reading and writing the files that users keep, such as tile tables and records."""

import contextlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

if TYPE_CHECKING:
    import filelock

T = TypeVar("T")

MOST_BYTES = 64 << 20
"""Of a text file that we read. A long run's record has a few hundred kilobytes."""

_OPEN_FILES = tuple(map(Path, ("/dev", "/dev/fd", "/proc/self/fd")))


class BadInput(ValueError):
    """Something that the user gave cannot be used. The message says what, and where."""


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise BadInput(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.")
    return data


def read_json(path: Path) -> Any:
    data = read_bytes(path)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None


def convert(data: Any, kind: type[T], path: Path) -> T:
    """`data` as a `kind`, or an error that names the place in the file."""
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"{path}: {error}") from None


def is_stream(path: Path) -> bool:
    """A pipe, a device, or a name like /dev/stdout: written to, but never replaced."""
    named_by_descriptor = path.parent in _OPEN_FILES and path.is_file()
    return path.is_fifo() or path.is_char_device() or named_by_descriptor


def require_writable(path: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """To be asked before the work whose result goes to `path`, which reads `inputs`."""
    try:
        if os.path.realpath(path) in (os.path.realpath(each) for each in inputs if each):
            raise BadInput(f"{path} cannot be written: it is an input too.")
        with contextlib.suppress(FileNotFoundError):
            if not (stat.S_ISREG(path.stat().st_mode) or is_stream(path)):
                raise BadInput(f"{path} cannot be written: it is not a file.")
            if not os.access(path, os.W_OK):
                raise BadInput(f"{path} cannot be written: it is read-only.")
        if not is_stream(path):
            _new_draft(path.resolve()).unlink()
            with contextlib.suppress(FileNotFoundError):
                path.stat()  # a name that is too long shows only once its folder exists
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from None


def write_atomically(path: Path, text: str) -> None:
    """A file that is replaced keeps its permissions and, as far as we may, its owners."""
    # An undecodable byte from a command line becomes an escape that JSON reads back.
    data = text.encode("utf-8", "backslashreplace")
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(data)
        return
    path = path.resolve()
    draft = _new_draft(path)
    try:
        with draft.open("wb") as file:
            if path.exists():
                give_owners(draft, path.stat().st_uid, path.stat().st_gid)
                shutil.copymode(path, draft)
            file.write(data)
        try:
            draft.replace(path)
        except OSError:  # another user's file in a sticky folder, or one that is mounted
            with path.open("r+b") as file:
                file.write(data)
                file.truncate()
    finally:
        draft.unlink(missing_ok=True)


def shared_lock(folder: Path, name: str) -> "filelock.BaseFileLock":
    """A lock that every user of `folder` can take, and its holder can take again."""
    import filelock  # slow to import, and models never come here

    # In a folder of its own, since filelock refuses another user's file in a sticky one.
    locks = folder / ".mamba_scan-locks"
    with contextlib.suppress(FileExistsError):
        locks.mkdir(parents=True)
        locks.chmod(0o777)
    return filelock.FileLock(locks / f"{name}.lock", mode=0o666, is_singleton=True)


def give_owners(path: Path, user: int, group: int) -> None:
    """Whichever of the two this process is allowed to give; -1 changes nothing."""
    for owners in ((-1, group), (user, -1)):
        with contextlib.suppress(OSError, AttributeError):  # Windows has no owners
            os.chown(path, *owners)


def _new_draft(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner can read.
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    draft.touch(exist_ok=False)
    return draft
