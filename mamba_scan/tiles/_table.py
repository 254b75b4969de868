"""Tile tables: one JSON file for each operator on each device kind or family."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from mamba_scan._files import BadInput, convert, read_json
from mamba_scan._rounding import power_of_two_from
from mamba_scan.tiles._config import Problem, Tiles

SCHEMA_VERSION = 2
_FIRST_OP = "mamba1"
"""What every table of schema 1 is for. Its files keep the names that they had then."""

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
    head_size: int = 1
    """P, rounded up to a power of two."""

    @classmethod
    def of(cls, direction: str, problem: Problem) -> "Key":
        rows = min(max(problem.batch * problem.channels, _FILLS[0]), _FILLS[1])
        fill = 4 ** int(math.log2(rows) / 2 + 0.5)
        states, head_size = map(power_of_two_from, (problem.states, problem.head_size))
        return cls(direction, problem.dtype, states, fill, head_size)

    @property
    def problem(self) -> Problem:
        """A call that stands for them all."""
        channels = max(self.fill or _FILLS[1], self.head_size)
        return Problem(1, 4096, channels, self.states, self.dtype, head_size=self.head_size)


class Size(NamedTuple):
    """A call at which the kernels raced `xla`. Which wins depends on more than a `Key` holds."""

    dtype: str
    states: int
    head_size: int
    batch: int
    length: int
    channels: int

    @classmethod
    def of(cls, problem: Problem) -> "Size":
        return cls(*(getattr(problem, name) for name in cls._fields))

    def distance(self, other: "Size") -> float:
        """The largest ratio between a size of one and that of the other."""
        if self.dtype != other.dtype or 0 in other:
            return math.inf
        pairs = zip(self[1:], other[1:], strict=True)
        return max(max(mine / theirs, theirs / mine) for mine, theirs in pairs)


@dataclass(frozen=True)
class Table:
    kind: type[Tiles]
    """The type of its tiles, which names their operator and back end."""
    device_kind: str
    source: str
    """Where the entries come from: "tuned", "measured" or "modelled"."""
    entries: dict[Key, Tiles]
    kernel_version: int
    winners: dict[Size, str] = field(default_factory=dict)
    """The implementation that should be the default."""

    def winner(self, problem: Problem) -> str | None:
        """That of the nearest race, unless one of the sizes differs by more than twice."""
        size = Size.of(problem)
        nearest = min(self.winners, key=lambda raced: raced.distance(size), default=None)
        return self.winners[nearest] if nearest and nearest.distance(size) <= 2 else None

    def find(self, key: Key) -> Tiles | None:
        """The entry for this fill, or else for one next to it, or else for any."""
        fills = (key.fill, 4 * key.fill, key.fill // 4) if key.fill else ()
        nearby = (self.entries.get(key._replace(fill=fill)) for fill in (*fills, None))
        return next(filter(None, nearby), None)

    @classmethod
    def read(cls, path: Path, kinds: Iterable[type[Tiles]]) -> "Table":
        """Raises `BadInput`, naming the place, unless it is a sound table of one of `kinds`."""
        data = read_json(path)
        if (version := convert(data, dict, path).get("schema_version")) not in (1, 2):
            raise BadInput(f"{path} has schema version {version!r}; expected 1 or 2.")
        stored, entries = convert(data, _StoredTable, path), {}
        known = {(kind.op, kind.implementation): kind for kind in kinds}
        if not (kind := known.get((stored.op, stored.implementation))):
            raise BadInput(f"{path} is for {stored.op!r} on {stored.implementation!r}.")
        for i, entry in enumerate(stored.entries):
            try:
                tiles = kind(**entry.tiles)
            except (TypeError, ValueError) as error:
                raise BadInput(f"{path}: {error} - at `$.entries[{i}].tiles`") from None
            entries[Key(*(getattr(entry, name) for name in Key._fields))] = tiles
        winners = {}
        for i, race in enumerate(stored.winners):
            if race.implementation not in ("xla", kind.implementation):
                raise BadInput(
                    f"{path}: expected 'xla' or {kind.implementation!r} - at "
                    f"`$.winners[{i}].implementation`"
                )
            winners[Size(*(getattr(race, name) for name in Size._fields))] = race.implementation
        return cls(kind, stored.device_kind, stored.source, entries, stored.kernel_version, winners)

    def to_json(self) -> str:
        head = {
            "schema_version": SCHEMA_VERSION,
            "kernel_version": self.kernel_version,
            "op": self.kind.op,
            "implementation": self.kind.implementation,
            "device_kind": self.device_kind,
            "source": self.source,
        }
        keys = sorted(self.entries, key=lambda key: key._replace(fill=key.fill or 0))
        entries = [key._asdict() | {"tiles": asdict(self.entries[key])} for key in keys]
        winners = [size._asdict() | {"implementation": name} for size, name in self.winners.items()]
        lists = {"entries": entries, "winners": winners} if winners else {"entries": entries}
        text = json.dumps(head).removesuffix("}")
        for name, rows in lists.items():  # a row to a line, so that it reads and diffs as a table
            text += f', "{name}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n]"
        return text + "}\n"


class _StoredEntry(msgspec.Struct):
    direction: Literal["forward", "backward"]
    dtype: Literal["float32", "bfloat16", "float16"]
    states: int
    fill: int | None
    tiles: dict[str, int]
    head_size: int = 1


_Positive = Annotated[int, msgspec.Meta(gt=0, lt=1 << 62)]


class _StoredWinner(msgspec.Struct):
    dtype: str
    states: _Positive
    head_size: _Positive
    batch: _Positive
    length: _Positive
    channels: _Positive
    implementation: str


class _StoredTable(msgspec.Struct):
    kernel_version: int
    implementation: str
    device_kind: str
    source: Literal["tuned", "measured", "modelled"]
    entries: list[_StoredEntry]
    op: str = _FIRST_OP
    winners: list[_StoredWinner] = []


def file_name(kind: type[Tiles], device_kind: str) -> str:
    device = re.sub(r"\W+", "-", device_kind.lower()).strip("-")
    return f"{device}.json" if kind.op == _FIRST_OP else f"{device}.{kind.op}.json"
