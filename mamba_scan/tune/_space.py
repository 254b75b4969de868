"""The tiles that are worth trying."""

import contextlib
import math
from dataclasses import astuple

from mamba_scan.tiles import Device, Key, Problem, Tiles


def candidates(
    kind: type[Tiles], device: Device, direction: str, problem: Problem
) -> dict[Tiles, Tiles]:
    """From tiles as they run on this problem to the table entry for them; the likeliest first."""
    typical = Key.of(direction, problem).problem  # an entry must serve every call of its key
    guess = kind.by_rule(device, direction, typical)

    def distance(tiles: Tiles) -> float:
        pairs = zip(astuple(tiles), astuple(guess), strict=True)
        return sum(abs(math.log2(max(p, 0.5) / max(q, 0.5))) for p, q in pairs)

    entries = []
    for fields in kind.candidates(device, direction, typical):
        with contextlib.suppress(ValueError):  # not every combination is a tile
            entries.append(kind(*fields))
    found: dict[Tiles, Tiles] = {}
    for entry in sorted(entries, key=distance):
        if not entry.misfit(device, direction, typical):
            found.setdefault(entry.fit(device, direction, problem), entry)
    return found
