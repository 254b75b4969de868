"""The tiles that are worth trying, and the call that they are tried on."""

import contextlib
import functools
import math
from dataclasses import astuple, replace

from mamba_scan.bench import Case
from mamba_scan.targets import TARGETS
from mamba_scan.tiles import Device, Key, Problem, Tiles

_SHORT_UPDATES = 1 << 24  # a few milliseconds on a CPU


def candidates(
    kind: type[Tiles], device: Device, direction: str, problem: Problem
) -> dict[Tiles, Tiles]:
    """From tiles as they run on this problem to the table entry for them; the likeliest first."""
    typical = Key.of(direction, problem).problem  # an entry must serve every call of its key
    guess = kind.by_rule(device, direction, typical)
    entries = []
    for fields in kind.candidates(device, direction, typical):
        with contextlib.suppress(ValueError):  # not every combination is a tile
            entries.append(kind(*fields))
    found: dict[Tiles, Tiles] = {}
    for entry in sorted(entries, key=functools.partial(distance, guess)):
        if not entry.misfit(device, direction, typical):
            found.setdefault(entry.fit(device, direction, problem), entry)
    return found


def distance(one: Tiles, other: Tiles) -> float:
    """In doublings and halvings of their fields."""
    pairs = zip(astuple(one), astuple(other), strict=True)
    return sum(abs(math.log2(max(p, 0.5) / max(q, 0.5))) for p, q in pairs)


def shortened(case: Case, device: Device) -> Case:
    """With fewer steps, on a device where that ranks tiles as the whole sequence would."""
    if not TARGETS[device.implementation].linear_in_length:
        return case
    steps = _SHORT_UPDATES // (case.batch * case.problem.channels * case.state)
    return replace(case, seq=min(case.seq, max(steps, 2 * (case.operator.chunk or 32))))
