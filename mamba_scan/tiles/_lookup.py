"""Finds the tiles for a call: tuned ones first, then measured, then modelled, then the rule."""

import functools

from mamba_scan._operands import Problem
from mamba_scan.tiles._config import DIRECTIONS, Device, TileConfig, Tiles
from mamba_scan.tiles._fit import balanced, fit
from mamba_scan.tiles._rule import by_rule
from mamba_scan.tiles._table import SHIPPED, Key, Table, file_name
from mamba_scan.tiles._tuned import tuned_table

_SOURCES = ("tuned", "measured", "modelled")


def look_up(device: Device, problem: Problem, own: Table | None = None) -> tuple[TileConfig, str]:
    """The tiles, and the first source that had any of them. `own` replaces the user's table."""
    candidates = own or tuned_table(device), _shipped(device.kind), _shipped(device.family)
    tables = [table for table in candidates if table]

    def find(direction: str) -> tuple[Tiles, str]:
        entries = ((table.find(Key.of(direction, problem)), table.source) for table in tables)
        ruled = by_rule(device, direction, problem.states), "modelled"
        tiles, source = next(((tiles, source) for tiles, source in entries if tiles), ruled)
        if source == "modelled":  # a timing knows better
            tiles = balanced(tiles, device, direction, problem)
        return fit(tiles, device, direction, problem), source

    (forward, backward), sources = zip(*map(find, DIRECTIONS), strict=True)
    return TileConfig(device.implementation, forward, backward), min(sources, key=_SOURCES.index)


@functools.cache
def _shipped(device_kind: str) -> Table | None:
    path = SHIPPED / file_name(device_kind)
    return Table.read(path) if path.exists() else None
