"""Inputs from the distribution for which accuracy is stated."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from mamba_scan.core import samples


def draw(shape: Sequence[int], options: Collection[str], dtype: str, seed: int) -> dict[str, Any]:
    batch, length, channels, taps = shape
    rng = np.random.default_rng(seed)
    normal = partial(samples.normal, rng)
    given = {
        "x": normal(batch, length, channels, dtype=dtype),
        "weight": normal(taps, channels) / np.sqrt(taps, dtype="float32"),
    }
    optional = {
        "bias": lambda: normal(channels),
        "activation": lambda: "silu",
        "initial_state": lambda: normal(batch, taps - 1, channels, dtype=dtype),
        **samples.flags(rng, batch, length),
    }
    return given | {name: make() for name, make in optional.items() if name in options}
