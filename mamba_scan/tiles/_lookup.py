"""Finds the tiles for a call: tuned ones first, then measured, then modelled, then the rule."""

import functools

from mamba_scan.tiles._config import DIRECTIONS, Device, Problem, TileConfig, Tiles
from mamba_scan.tiles._table import SHIPPED, Key, Table, file_name
from mamba_scan.tiles._tuned import tuned_table

_SOURCES = ("tuned", "measured", "modelled")


def look_up(
    kind: type[Tiles], device: Device, problem: Problem, own: Table | None = None
) -> tuple[TileConfig, str]:
    """The tiles, and the first source that had any of them. `own` replaces the user's table."""
    shipped = _shipped(kind, device.kind), _shipped(kind, device.family)
    tables = [table for table in (own or tuned_table(kind, device), *shipped) if table]

    def find(direction: str) -> tuple[Tiles, str]:
        entries = ((table.find(Key.of(direction, problem)), table.source) for table in tables)
        ruled = kind.by_rule(device, direction, problem), "modelled"
        tiles, source = next(((tiles, source) for tiles, source in entries if tiles), ruled)
        if source == "modelled":  # a timing knows better
            tiles = tiles.balanced(device, direction, problem)
        return tiles.fit(device, direction, problem), source

    (forward, backward), sources = zip(*map(find, DIRECTIONS), strict=True)
    return TileConfig(device.implementation, forward, backward), min(sources, key=_SOURCES.index)


@functools.cache
def _shipped(kind: type[Tiles], device_kind: str) -> Table | None:
    path = SHIPPED / file_name(kind, device_kind)
    return Table.read(path, [kind]) if path.exists() else None
