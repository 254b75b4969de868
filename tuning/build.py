"""Rebuilds the shipped tables from the records: python -m tuning.build"""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from mamba_scan import GpuTiles
from mamba_scan._files import write_atomically
from mamba_scan.bench import DTYPES, read_record
from mamba_scan.core.proof import CHECKED
from mamba_scan.ops import OPERATORS
from mamba_scan.targets.gpu.chip import LIMITS
from mamba_scan.tiles import DIRECTIONS, Key, Table, Tiles
from mamba_scan.tiles._table import SHIPPED, file_name
from tuning import RECORDS

KINDS = {
    (op.name, k.tiles.implementation): k.tiles for op in OPERATORS.values() for k in op.kernels
}
STATES = (4, 8, 16, 32, 64, 128, 256)

# Instructions that a chip can issue while it moves one byte, rounded from data sheets.
_INSTRUCTIONS_A_BYTE = {
    "sm_80": 10,
    "sm_90": 10,
    "sm_100": 5,
    "sm_86": 20,
    "sm_89": 40,
    "sm_120": 30,
}
_FEWEST_STATES = 32  # in a program; or the partial sums would pass a fifth of [B, L, S, D]


def tables() -> Iterator[Table]:
    counts = json.loads((RECORDS / "gpu-counts.json").read_bytes())["results"]
    for family in LIMITS:
        yield modelled(family, [row for row in counts if row["family"] == family])
    for path in sorted(RECORDS.glob("tune-*.json")):
        yield measured(path)


def checked() -> str:
    """The operators whose kernels have passed `check`, by device kind, as `core/checked.json`."""
    passed: dict[str, set[str]] = {}
    for record in map(read_record, sorted(RECORDS.glob("check-*.json"))):
        if record["status"] == "pass":
            ops = (row["op"] for row in record["results"])
            passed.setdefault(record["device"]["device_kind"], set()).update(ops)
    return json.dumps({kind: sorted(ops) for kind, ops in passed.items()}) + "\n"


def measured(path: Path) -> Table:
    """From the record of `python -m mamba_scan tune`, for the kind of device that it ran on."""
    record = read_record(path)
    first = record["results"][0]
    kind = KINDS[first.get("op", "mamba1"), first["after"]["implementation"]]
    entries = {
        Key(**found["key"]): kind(**found["entry"])
        for row in record["results"]
        if (found := row["tuning"])["entry"]
    }
    return Table(kind, record["device"]["device_kind"], "measured", entries, kind.kernel_version)


def modelled(family: str, counts: list[dict[str, Any]]) -> Table:
    entries: dict[Key, Tiles] = {}
    for direction, dtype, states in product(DIRECTIONS, DTYPES, STATES):
        rows = [
            row
            for row in counts
            if row["direction"] == direction
            and min(states, _FEWEST_STATES) <= row["tiles"]["states"] <= states
        ]
        _, best = min((cost(row, states), i) for i, row in enumerate(rows))
        entries[Key(direction, dtype, states)] = GpuTiles(**rows[best]["tiles"])
    return Table(GpuTiles, family, "modelled", entries, GpuTiles.kernel_version)


def cost(row: dict[str, Any], states: int) -> float:
    """Cycles for one update: the kernel's by the model, and those to move its partial sums."""
    tiles, backward = GpuTiles(**row["tiles"]), row["direction"] == "backward"
    sums = 2 / tiles.channels if backward else 0
    if tiles.states < states:
        sums += (2 if backward else 1) / tiles.states
    return row["cycles"] + 2 * 4 * sums * _INSTRUCTIONS_A_BYTE[row["family"]]


def main() -> None:
    write_atomically(CHECKED, checked())
    for table in tables():
        write_atomically(SHIPPED / file_name(table.kind, table.device_kind), table.to_json())


if __name__ == "__main__":
    main()
