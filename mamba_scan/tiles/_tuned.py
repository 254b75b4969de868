"""The user's own tables, which `tune` writes. A bad one costs a warning, never a model."""

import contextlib
import functools
import os
import stat
import warnings
from dataclasses import replace
from pathlib import Path

import platformdirs

from mamba_scan._files import BadInput, give_owners, require_writable, shared_lock, write_atomically
from mamba_scan.tiles._config import Device, Tiles
from mamba_scan.tiles._table import Key, Size, Table, file_name


def tuned_path(kind: type[Tiles], device: Device) -> Path:
    folder = os.environ.get("MAMBA_SCAN_TUNING_DIR") or platformdirs.user_data_dir("mamba_scan")
    return Path(folder).expanduser() / file_name(kind, device.kind)


def tuned_table(kind: type[Tiles], device: Device) -> Table | None:
    path = tuned_path(kind, device)
    with contextlib.suppress(OSError):
        status = path.stat()
        return _usable(kind, path, device, (status.st_ino, status.st_mtime_ns, status.st_size))
    return None


@functools.lru_cache
def _usable(
    kind: type[Tiles], path: Path, device: Device, _version_on_disk: object
) -> Table | None:
    try:
        table = read_for(kind, device, path)
        if table.kernel_version != kind.kernel_version:
            raise BadInput(f"{path} was tuned for other kernels. Run: python -m mamba_scan tune")
    except BadInput as error:
        warnings.warn(f"mamba_scan is using its shipped tiles. {error}", stacklevel=2)
        return None
    return replace(table, source="tuned")


def read_for(kind: type[Tiles], device: Device, path: Path) -> Table:
    table = Table.read(path, [kind])
    if table.device_kind != device.kind:
        raise BadInput(f"{path} is for {table.device_kind!r}, and this is {device.kind!r}.")
    for key, tiles in table.entries.items():
        if fault := tiles.misfit(device, key.direction, key.problem):
            raise BadInput(f"{path}: {fault}")
    return table


def store(
    kind: type[Tiles],
    device: Device,
    entries: dict[Key, Tiles],
    winners: dict[Size, str] | None = None,
) -> None:
    """Adds to the user's table. With nothing to add, this only finds out whether it could."""
    path = tuned_path(kind, device)
    with shared_lock(path.parent, path.stem):
        table = Table(kind, device.kind, "tuned", {}, kind.kernel_version)
        try:
            found = read_for(kind, device, path) if path.exists() else table
        except BadInput as error:
            raise BadInput(f"{error} The file is untouched; mend or remove it to tune.") from None
        folder, is_new = path.parent.stat(), not path.exists()
        if is_new or folder.st_mode & stat.S_ISVTX:  # elsewhere, anyone's file can be replaced
            require_writable(path)
        elif not os.access(path.parent, os.W_OK):
            raise BadInput(f"{path} cannot be written: its folder is read-only.")
        if not (entries or winners):
            return
        if found.kernel_version == kind.kernel_version:
            table = found
        else:
            write_atomically(
                path.with_suffix(f".kernels-{found.kernel_version}.json"), found.to_json()
            )
        winners = table.winners | (winners or {})
        table = replace(table, source="tuned", entries=table.entries | entries, winners=winners)
        write_atomically(path, table.to_json())
        if is_new:  # whoever may use the folder may use the table
            give_owners(path, -1, folder.st_gid)
            path.chmod(folder.st_mode & 0o666)
