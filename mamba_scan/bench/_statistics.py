"""Summaries of samples, and when a difference between two sides counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

FEWEST_SAMPLES = 10
"""For a verdict. With 3, the quartiles of identical sides come apart a third of the time."""

_PERCENTILES = {
    "min": 0,
    "q1": 25,
    "p50": 50,
    "q3": 75,
    "p90": 90,
    "p95": 95,
    "p99": 99,
    "max": 100,
}


def summarise(samples_ms: Sequence[float]) -> dict[str, Any]:
    values = np.percentile(samples_ms, list(_PERCENTILES.values()))
    return {
        "samples_ms": [round(sample, 6) for sample in samples_ms],
        "count": len(samples_ms),
        "mean": round(float(np.mean(samples_ms)), 6),
        **{name: round(float(value), 6) for name, value in zip(_PERCENTILES, values, strict=True)},
    }


def contrast(before_ms: Sequence[float], after_ms: Sequence[float]) -> dict[str, Any]:
    """The verdict is on `after`: "faster", "slower", or `None` where the samples cannot tell."""
    before, after = summarise(before_ms), summarise(after_ms)
    overlap = before["q1"] <= after["q3"] and after["q1"] <= before["q3"]
    verdict = None
    if not overlap and min(before["count"], after["count"]) >= FEWEST_SAMPLES:
        verdict = "faster" if after["p50"] < before["p50"] else "slower"
    # Whole rounds are resampled, because the two samples of a round share its conditions.
    rounds = np.random.default_rng(0).integers(len(before_ms), size=(2000, len(before_ms)))
    ratios = np.median(np.take(before_ms, rounds), 1) / np.median(np.take(after_ms, rounds), 1)
    return {
        "before_ms": before["p50"],
        "after_ms": after["p50"],
        "iqr_overlap": overlap,
        "speedup": round(before["p50"] / after["p50"], 4),
        "speedup_ci95": np.percentile(ratios, [2.5, 97.5]).round(4).tolist(),
        "verdict": verdict,
    }
