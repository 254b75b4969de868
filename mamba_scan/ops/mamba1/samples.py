"""Inputs from the distribution for which accuracy is stated."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from mamba_scan.core import samples


def draw(shape: Sequence[int], options: Collection[str], dtype: str, seed: int) -> dict[str, Any]:
    groups, softplus = 2 if "groups" in options else None, "delta_softplus" in options
    arrays = random_arrays(
        shape, ("d", *options), dtype=dtype, groups=(groups, groups), softplus=softplus, seed=seed
    )
    return {**arrays, "delta_softplus": True} if softplus else arrays


def random_arrays(
    shape: Sequence[int],
    extras: Collection[str] = ("d",),
    *,
    dtype: str = "float32",
    groups: tuple[int | None, int | None] = (None, None),
    softplus: bool = False,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """The five required arrays, and the optional `extras`."""
    batch, length, channels, states = shape
    rng, wide = np.random.default_rng(seed), (batch, length, channels)
    normal = partial(samples.normal, rng)
    dt = 1e-3 * np.exp(rng.random(wide, np.float32) * math.log(100))
    rates = np.arange(1, states + 1)[:, None] * rng.uniform(0.5, 1.5, (states, channels))
    arrays = {
        "x": normal(*wide, dtype=dtype),
        "a": -rates.astype("float32"),
        "b": normal(batch, length, groups[0], states, dtype=dtype),
        "c": normal(batch, length, groups[1], states, dtype=dtype),
        "delta": (np.log(np.expm1(dt)) if softplus else dt).astype(jnp.dtype(dtype), copy=False),
    }
    optional = {
        "d": lambda: normal(channels),
        "z": lambda: normal(*wide, dtype=dtype),
        "delta_bias": lambda: rng.random(channels, np.float32) * (0.5 if softplus else 0.01),
        "initial_state": lambda: normal(batch, states, channels),
        **samples.flags(rng, batch, length),
    }
    return arrays | {name: make() for name, make in optional.items() if name in extras}
