"""Finds the tiles for a call: tuned ones first, then measured, then modelled, then the rule."""

import functools

from mamba_scan._operands import Problem
from mamba_scan.tiles._config import DIRECTIONS, Device, TileConfig, Tiles
from mamba_scan.tiles._rule import by_rule, fit
from mamba_scan.tiles._table import SHIPPED, Key, Table, file_name
from mamba_scan.tiles._tuned import tuned_table

_SOURCES = ("tuned", "measured", "modelled")


def look_up(device: Device, problem: Problem, own: Table | None = None) -> tuple[TileConfig, str]:
    """The tiles, and the first source that had any of them. `own` replaces the user's table."""
    candidates = own or tuned_table(device), _shipped(device.kind), _shipped(device.family)
    tables = [table for table in candidates if table]

    def find(direction: str) -> tuple[Tiles, str]:
        for table in tables:
            if tiles := table.find(Key.of(direction, problem)):
                return tiles, table.source
        return by_rule(device, direction, problem.states), "modelled"

    found = {direction: find(direction) for direction in DIRECTIONS}
    parts = [fit(tiles, device, direction, problem) for direction, (tiles, _) in found.items()]
    source = min((source for _, source in found.values()), key=_SOURCES.index)
    return TileConfig(device.implementation, *parts), source


@functools.cache
def _shipped(device_kind: str) -> Table | None:
    path = SHIPPED / file_name(device_kind)
    return Table.read(path) if path.exists() else None
