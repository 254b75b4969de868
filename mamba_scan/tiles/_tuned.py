"""The user's own tables, which `tune` writes. A bad one costs a warning, never a model."""

import contextlib
import functools
import os
import warnings
from dataclasses import replace
from pathlib import Path

import platformdirs

from mamba_scan._files import BadInput, write_atomically
from mamba_scan.tiles._config import Device, Tiles
from mamba_scan.tiles._limits import misfit
from mamba_scan.tiles._table import KERNEL_VERSION, Key, Table, file_name


def tuned_path(device: Device) -> Path:
    folder = os.environ.get("MAMBA_SCAN_TUNING_DIR") or platformdirs.user_data_dir("mamba_scan")
    return Path(folder).expanduser() / file_name(device.kind)


def tuned_table(device: Device) -> Table | None:
    path = tuned_path(device)
    with contextlib.suppress(OSError):
        status = path.stat()
        return _usable(path, device, (status.st_ino, status.st_mtime_ns, status.st_size))
    return None


@functools.lru_cache
def _usable(path: Path, device: Device, _version_on_disk: object) -> Table | None:
    try:
        table = read_for(device, path)
        if table.kernel_version != KERNEL_VERSION:
            raise BadInput(f"{path} was tuned for other kernels. Run: python -m mamba_scan tune")
    except BadInput as error:
        warnings.warn(f"mamba_scan is using its shipped tiles. {error}", stacklevel=2)
        return None
    return replace(table, source="tuned")


def read_for(device: Device, path: Path) -> Table:
    table = Table.read(path)
    if (table.implementation, table.device_kind) != (device.implementation, device.kind):
        raise BadInput(f"{path} is for {table.device_kind!r}, and this is {device.kind!r}.")
    for key, tiles in table.entries.items():
        if fault := misfit(tiles, device, key.direction, key.states):
            raise BadInput(f"{path}: {fault}")
    return table


def store(device: Device, entries: dict[Key, Tiles]) -> None:
    """Adds to the user's table. With no entries, this only finds out whether it could."""
    import filelock  # slow to import, and models never come here

    path = tuned_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock"), mode=0o666):
        table = Table(device.implementation, device.kind, "tuned", {})
        try:
            found = read_for(device, path) if path.exists() else table
        except BadInput as error:
            raise BadInput(f"{error} The file is untouched; mend or remove it to tune.") from None
        if not entries:
            return
        if found.kernel_version == KERNEL_VERSION:
            entries = found.entries | entries
        else:
            write_atomically(
                path.with_suffix(f".kernels-{found.kernel_version}.json"), found.to_json()
            )
        write_atomically(path, replace(table, entries=entries).to_json())
