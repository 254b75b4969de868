"""The tile table: one JSON file for each device kind or family."""

import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from mamba_scan._operands import Problem
from mamba_scan.tiles._config import TILE_TYPES, Tiles
from mamba_scan.tiles._rule import power_of_two_from

SCHEMA_VERSION = 1
KERNEL_VERSION = 1
"""Raised when the kernels change so much that earlier timings no longer rank their tiles."""

SHIPPED = Path(__file__).with_name("tables")


class Key(NamedTuple):
    """The calls that one entry holds for."""

    direction: str
    dtype: str
    states: int
    """S, rounded up to a power of two."""
    fill: int | None = None
    """B·D, rounded to a power of four; `None` holds for any."""

    @classmethod
    def of(cls, direction: str, problem: Problem) -> "Key":
        fill = 4 ** round(math.log(max(problem.batch * problem.channels, 1), 4) + 1e-9)
        return cls(direction, problem.dtype, power_of_two_from(problem.states), fill)


@dataclass(frozen=True)
class Table:
    implementation: str
    device_kind: str
    source: str
    """Where the entries come from: "tuned", "measured" or "modelled"."""
    entries: dict[Key, Tiles]

    def find(self, key: Key) -> Tiles | None:
        return self.entries.get(key) or self.entries.get(key._replace(fill=None))

    @classmethod
    def read(cls, path: Path) -> "Table":
        data = json.loads(path.read_bytes())
        tile_type = TILE_TYPES[data["implementation"]]
        entries = {
            Key(*(entry[field] for field in Key._fields)): tile_type(**entry["tiles"])
            for entry in data["entries"]
        }
        return cls(data["implementation"], data["device_kind"], data["source"], entries)

    def to_json(self) -> str:
        head = {
            "schema_version": SCHEMA_VERSION,
            "kernel_version": KERNEL_VERSION,
            "implementation": self.implementation,
            "device_kind": self.device_kind,
            "source": self.source,
        }
        keys = sorted(self.entries, key=lambda key: key._replace(fill=key.fill or 0))
        lines = [json.dumps(key._asdict() | {"tiles": asdict(self.entries[key])}) for key in keys]
        # An entry to a line, so that a table reads and diffs as one.
        return json.dumps(head)[:-1] + ', "entries": [\n  ' + ",\n  ".join(lines) + "\n]}\n"


def file_name(device_kind: str) -> str:
    return re.sub(r"\W+", "-", device_kind.lower()).strip("-") + ".json"
