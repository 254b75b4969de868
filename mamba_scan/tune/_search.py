"""Successive halving: the slower half drops out, and the rest are timed for longer."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

K = TypeVar("K")
Race = Callable[[list[K], int], Mapping[K, list[float]]]
"""Samples from so many interleaved rounds, for those of the candidates that do not fail."""


def halve(
    candidates: list[K], race: Race[K], keep: int, rounds: int, has_time: Callable[[], bool]
) -> list[K]:
    """The best `keep`, the fastest first. Out of time, it goes by the samples that it has."""
    samples: dict[K, list[float]] = defaultdict(list)
    alive = candidates
    while len(alive) > keep:
        results = race(alive, rounds)
        for candidate, values in results.items():
            samples[candidate] += values
        # Noise only ever adds time, so the low samples rank best.
        ranked = sorted(results, key=lambda each: _lower_half_mean(samples[each]))
        alive = ranked[: max(keep, len(ranked) // 2) if has_time() else keep]
        rounds += 1
    return alive


def _lower_half_mean(samples: list[float]) -> float:
    return statistics.fmean(sorted(samples)[: (len(samples) + 1) // 2])
