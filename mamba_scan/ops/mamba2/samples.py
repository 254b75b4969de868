"""Inputs from the distribution for which accuracy is stated."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from mamba_scan.core import samples


def draw(shape: Sequence[int], options: Collection[str], dtype: str, seed: int) -> dict[str, Any]:
    """`a` and `dt` are as Mamba-2 initialises them."""
    batch, length, heads, head_size, states = shape
    rng, by_head = np.random.default_rng(seed), (batch, length, heads)
    normal = partial(samples.normal, rng)
    groups, softplus = 2 if "groups" in options else None, "delta_softplus" in options
    dt = 1e-3 * np.exp(rng.random(by_head, np.float32) * math.log(100))
    given = {
        "x": normal(*by_head, head_size, dtype=dtype),
        "a": -rng.uniform(1, 16, by_head if "a_per_step" in options else heads).astype("float32"),
        "b": normal(batch, length, groups, states, dtype=dtype),
        "c": normal(batch, length, groups, states, dtype=dtype),
        "delta": (np.log(np.expm1(dt)) if softplus else dt).astype(jnp.dtype(dtype), copy=False),
        "d": normal(heads),
    }
    optional = {
        "z": lambda: normal(*by_head, head_size, dtype=dtype),
        "delta_bias": lambda: rng.random(heads, np.float32) * (0.5 if softplus else 0.01),
        "initial_state": lambda: normal(batch, states, heads, head_size),
        **samples.flags(rng, batch, length),
        "delta_softplus": lambda: True,
        "delta_limit": lambda: (0.002, 0.08),
    }
    return given | {name: make() for name, make in optional.items() if name in options}
