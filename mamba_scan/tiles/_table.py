"""The tile table: one JSON file for each device kind or family."""

import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from mamba_scan._files import BadInput, convert, read_json
from mamba_scan._operands import Problem
from mamba_scan._rounding import power_of_two_from
from mamba_scan.tiles._config import TILE_TYPES, Tiles

SCHEMA_VERSION = 1
KERNEL_VERSION = 1
"""Raised when the kernels change so much that earlier timings no longer rank their tiles."""

SHIPPED = Path(__file__).with_name("tables")

_FILLS = 64, 16384  # fewer rows leave any chip nearly empty, and more fill the largest


class Key(NamedTuple):
    """The calls that one entry holds for."""

    direction: str
    dtype: str
    states: int
    """S, rounded up to a power of two."""
    fill: int | None = None
    """B·D, rounded to a power of four within `_FILLS`; `None` holds for any."""

    @classmethod
    def of(cls, direction: str, problem: Problem) -> "Key":
        rows = min(max(problem.batch * problem.channels, _FILLS[0]), _FILLS[1])
        fill = 4 ** int(math.log2(rows) / 2 + 0.5)
        return cls(direction, problem.dtype, power_of_two_from(problem.states), fill)


@dataclass(frozen=True)
class Table:
    implementation: str
    device_kind: str
    source: str
    """Where the entries come from: "tuned", "measured" or "modelled"."""
    entries: dict[Key, Tiles]
    kernel_version: int = KERNEL_VERSION

    def find(self, key: Key) -> Tiles | None:
        """The entry for this fill, or else for one next to it, or else for any."""
        fills = (key.fill, 4 * key.fill, key.fill // 4) if key.fill else ()
        nearby = (self.entries.get(key._replace(fill=fill)) for fill in (*fills, None))
        return next(filter(None, nearby), None)

    @classmethod
    def read(cls, path: Path) -> "Table":
        """Raises `BadInput`, naming the place, unless the whole file is sound."""
        data = read_json(path)
        if (version := convert(data, dict, path).get("schema_version")) != SCHEMA_VERSION:
            raise BadInput(f"{path} has schema version {version!r}; expected {SCHEMA_VERSION}.")
        stored, entries = convert(data, _StoredTable, path), {}
        for i, entry in enumerate(stored.entries):
            try:
                tiles = TILE_TYPES[stored.implementation](**entry.tiles)
            except (TypeError, ValueError) as error:
                raise BadInput(f"{path}: {error} - at `$.entries[{i}].tiles`") from None
            entries[Key(entry.direction, entry.dtype, entry.states, entry.fill)] = tiles
        head = stored.implementation, stored.device_kind, stored.source
        return cls(*head, entries, stored.kernel_version)

    def to_json(self) -> str:
        head = {
            "schema_version": SCHEMA_VERSION,
            "kernel_version": self.kernel_version,
            "implementation": self.implementation,
            "device_kind": self.device_kind,
            "source": self.source,
        }
        keys = sorted(self.entries, key=lambda key: key._replace(fill=key.fill or 0))
        lines = [json.dumps(key._asdict() | {"tiles": asdict(self.entries[key])}) for key in keys]
        # An entry to a line, so that a table reads and diffs as one.
        return json.dumps(head)[:-1] + ', "entries": [\n  ' + ",\n  ".join(lines) + "\n]}\n"


class _StoredEntry(msgspec.Struct):
    direction: Literal["forward", "backward"]
    dtype: Literal["float32", "bfloat16", "float16"]
    states: int
    fill: int | None
    tiles: dict[str, int]


class _StoredTable(msgspec.Struct):
    kernel_version: int
    implementation: Literal["triton", "numba", "pallas"]
    device_kind: str
    source: Literal["tuned", "measured", "modelled"]
    entries: list[_StoredEntry]


def file_name(device_kind: str) -> str:
    return re.sub(r"\W+", "-", device_kind.lower()).strip("-") + ".json"
