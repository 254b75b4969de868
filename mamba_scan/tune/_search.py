"""A local search: from the best tiles so far, it tries one field a size larger or smaller."""

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from typing import Protocol

from mamba_scan.tiles import Tiles
from mamba_scan.tune._space import distance

Move = tuple[int, int]
"""The index of a field, and 1 for larger or -1 for smaller."""

_TIE = 0.99  # times the leader's time; a smaller gain is not worth the compiles that would follow
_LOST = 1.1  # times the leader's time; a move that does worse is not tried from other tiles
_DETOURS = 2  # past tiles that failed, for each move
_SLACK = 0.25  # behind the best, over the number of samples so far, before tiles drop out
_MOST_SAMPLES = 10


class Timer(Protocol):
    """Both methods leave out the tiles that fail."""

    width: int
    """How many tiles it compiles at once."""

    def compile(self, wave: list[Tiles]) -> list[Tiles]: ...

    def race(self, wave: list[Tiles], rounds: int) -> Mapping[Tiles, list[float]]: ...


def search(
    candidates: Sequence[Tiles], starts: Sequence[Tiles], timer: Timer, has_time: Callable[[], bool]
) -> list[Tiles]:
    """The tiles that it timed, the fastest first. It compiles no others."""
    ranking: list[Tiles] = []
    tried: set[Tiles] = set()
    # The move that has waited longest comes first, so that each field gets its turn.
    moves = list(itertools.product(range(len(astuple(starts[0]))), (-1, 1)))

    while not tried or has_time():
        leader = ranking[0] if ranking else starts[-1]
        nearest = sorted(candidates, key=functools.partial(distance, leader))
        failed = tried.difference(ranking)
        steps = {move: _step(leader, move, nearest, failed) for move in moves}
        wanted = [each for each in (*starts, *steps.values()) if each and each not in tried]
        # Workers that would stand idle compile whatever is nearest.
        wave = [each for each in dict.fromkeys([*wanted, *nearest]) if each not in tried]
        if not (wanted if ranking else wave):
            break
        wave = wave[: timer.width]
        tried.update(wave)
        times = _times(timer, ranking[:1] + timer.compile(wave))
        if leader in times:
            times[leader] *= _TIE
        others = [each for each in ranking[1:] if each not in times]
        ranking = sorted(times, key=times.__getitem__) + others
        for move, tiles in steps.items():
            if tiles in wave and tiles in times and leader in times:
                moves.remove(move)
                if times[tiles] < _LOST * times[leader]:
                    moves.append(move)
    return ranking


def _step(start: Tiles, move: Move, nearest: list[Tiles], failed: set[Tiles]) -> Tiles | None:
    """The nearest tiles that lie this way. Other fields change only where they must."""
    field, sign = move
    value = astuple(start)[field]
    ahead = (tiles for tiles in nearest if sign * (astuple(tiles)[field] - value) > 0)
    return next(
        (each for each in itertools.islice(ahead, 1 + _DETOURS) if each not in failed), None
    )


def _times(timer: Timer, wave: list[Tiles]) -> dict[Tiles, float]:
    """A clear loser gets two samples. The closer a rival is to the best, the more it gets."""
    samples: dict[Tiles, list[float]] = {tiles: [] for tiles in wave}
    times: dict[Tiles, float] = {}
    for count in range(2, _MOST_SAMPLES + 1, 2):
        results = timer.race(wave, 2)
        for tiles in wave:
            times.pop(tiles, None)
        for tiles, values in results.items():
            samples[tiles] += values
            # Noise only ever adds time, so the low samples rank best.
            times[tiles] = statistics.fmean(sorted(samples[tiles])[: count // 2])
        limit = min(times.values(), default=0) * (1 + _SLACK / count)
        wave = [tiles for tiles in results if times[tiles] <= limit]
        if len(wave) < 2:
            break
    return times
