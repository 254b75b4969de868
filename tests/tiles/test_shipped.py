import pytest

from mamba_scan import GpuTiles
from mamba_scan.core.proof import CHECKED
from mamba_scan.targets.gpu.chip import LIMITS, RESERVED_SHARED_BYTES
from mamba_scan.tiles import Device, Table
from mamba_scan.tiles._table import SHIPPED, file_name
from tuning import build


def test_the_tables_are_what_the_records_give():
    built = {file_name(table.kind, table.device_kind): table for table in build.tables()}
    assert {
        path.name: Table.read(path, build.KINDS.values()) for path in SHIPPED.iterdir()
    } == built
    assert all(table.kernel_version == table.kind.kernel_version for table in built.values())
    measured = {table.kind.implementation for table in built.values() if table.source == "measured"}
    assert "numba" in measured


def test_only_devices_with_a_passing_record_skip_the_proof():
    assert CHECKED.read_text() == build.checked()


def distinct_entries():
    for family in LIMITS:
        entries = Table.read(SHIPPED / file_name(GpuTiles, family), [GpuTiles]).entries
        # Of the entries with the same tiles, one with the widest type and the most states.
        ordered = sorted(entries, key=lambda key: (key.dtype == "float32", key.states))
        for (direction, tiles), key in {(k.direction, entries[k]): k for k in ordered}.items():
            quick = family == "sm_86" and tiles.states == 16
            name = f"{family}-{direction}-{key.dtype}-{key.states}"
            yield pytest.param(family, key, tiles, id=name, marks=() if quick else pytest.mark.slow)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "key", "tiles"), list(distinct_entries()))
def test_every_entry_assembles_within_shared_memory(family, key, tiles):
    counts = pytest.importorskip("mamba_scan.ops.mamba1.gpu.counts")
    device, shape = Device("triton", family, family, 1), (8, 2048, 1536, key.states)
    found = counts.count(device, key.direction, tiles, shape, key.dtype, gated=True)
    room = LIMITS[family].shared_bytes - RESERVED_SHARED_BYTES
    assert found.shared_bytes <= tiles.shared_bytes(key.direction) <= room
    assert found.warps_per_scheduler > 0, "no program fits on a multiprocessor"
    assert found.opcodes["MUFU"] >= (1 if key.direction == "forward" else 1.75), (
        "missed the hot loop"
    )
