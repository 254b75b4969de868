"""What is tuned by default, and the tiles that are worth trying."""

import contextlib
import itertools
import math
from collections.abc import Iterable
from dataclasses import astuple

from mamba_scan._operands import Problem, Shape
from mamba_scan.tiles import (
    CPU_LANES,
    TILE_TYPES,
    Device,
    Key,
    Tiles,
    by_rule,
    fit,
    misfit,
)


def default_shapes(device: Device) -> list[Shape]:
    """A large and a small B·D at each state size, the most used first."""
    rows = [(4, 1024), (1, 256)] if device.implementation == "numba" else [(8, 1536), (1, 1536)]
    return [
        (batch, 512 if device.implementation == "numba" else 2048, channels, states)
        for states in (16, 64, 128, 32, 8, 256, 4)
        for batch, channels in rows
    ]


def candidates(device: Device, direction: str, problem: Problem) -> dict[Tiles, Tiles]:
    """From tiles as they run on this problem to the table entry for them; the likeliest first."""
    states = Key.of(direction, problem).states
    guess = by_rule(device, direction, states)

    def distance(tiles: Tiles) -> float:
        pairs = zip(astuple(tiles), astuple(guess), strict=True)
        return sum(abs(math.log2(p / q)) for p, q in pairs)

    entries = []
    for fields in _grid(device, direction, states):
        with contextlib.suppress(ValueError):  # not every combination is a tile
            entries.append(TILE_TYPES[device.implementation](*fields))
    found: dict[Tiles, Tiles] = {}
    for entry in sorted(entries, key=distance):
        if not misfit(entry, device, direction, states):
            found.setdefault(fit(entry, device, direction, problem), entry)
    return found


def _grid(device: Device, direction: str, states: int) -> Iterable[tuple[int, ...]]:
    if device.implementation == "pallas":
        return itertools.product((32, 64, 128, 256, 512, 1024), (128, 256, 512, 1024, 2048))
    if device.implementation == "numba":
        lanes = CPU_LANES[device.family]
        return (
            (rows, vectors * lanes, task_channels)
            for rows, vectors in itertools.product((1, 2, 4), repeat=2)
            if rows <= states and 2 <= rows * vectors <= 8
            for task_channels in (64, 128, 512, 1024)
        )
    # Narrower backward tiles would write partial sums of more than a fifth of [B, L, S, D].
    forward = direction == "forward"
    return itertools.product(
        sorted({min(states, size) for size in ((32, 64, 128) if forward else (32, 64))}),
        (8, 16, 32, 64) if forward else (32, 64, 128),
        sorted({min(states, size) for size in (2, 4, 8)}),
        (1, 2, 4),
        (8, 16) if forward else (4, 8),
        (4, 8, 16),
    )
