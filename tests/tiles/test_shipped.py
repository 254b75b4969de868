import pytest

from mamba_scan.tiles import Device, Table
from mamba_scan.tiles._limits import GPU_LIMITS, RESERVED_SHARED_BYTES, shared_bytes
from mamba_scan.tiles._table import KERNEL_VERSION, SHIPPED, file_name
from tuning import build


def test_the_tables_are_what_the_records_give():
    built = {file_name(table.device_kind): table for table in build.tables()}
    assert {path.name: Table.read(path) for path in SHIPPED.iterdir()} == built
    assert {table.kernel_version for table in built.values()} == {KERNEL_VERSION}
    measured = {table.implementation for table in built.values() if table.source == "measured"}
    assert "numba" in measured


def distinct_entries():
    for family in GPU_LIMITS:
        entries = Table.read(SHIPPED / file_name(family)).entries
        # Of the entries with the same tiles, one with the widest type and the most states.
        ordered = sorted(entries, key=lambda key: (key.dtype == "float32", key.states))
        for (direction, tiles), key in {(k.direction, entries[k]): k for k in ordered}.items():
            quick = family == "sm_86" and tiles.states == 16
            name = f"{family}-{direction}-{key.dtype}-{key.states}"
            yield pytest.param(family, key, tiles, id=name, marks=() if quick else pytest.mark.slow)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "key", "tiles"), list(distinct_entries()))
def test_every_entry_assembles_within_shared_memory(family, key, tiles):
    resources = pytest.importorskip("mamba_scan.backends.gpu.resources")
    device, shape = Device("triton", family, family, 1), (8, 2048, 1536, key.states)
    found = resources.count(device, key.direction, tiles, shape, key.dtype, gated=True)
    room = GPU_LIMITS[family].shared_bytes - RESERVED_SHARED_BYTES
    assert found.shared_bytes <= shared_bytes(tiles, key.direction) <= room
    assert found.warps_per_scheduler > 0, "no program fits on a multiprocessor"
    assert found.opcodes["MUFU"] >= (1 if key.direction == "forward" else 1.75), (
        "missed the hot loop"
    )
