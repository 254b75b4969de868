"""Seeded inputs for any operator, from the distribution for which accuracy is stated."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mamba_scan.core.operator import Operator

OPTIONS = ("initial_state", "segment_ids", "mask", "reverse", "slots")
"""Those that every operator has. "slots" excludes "segment_ids"."""


def draw(
    op: Operator,
    shape: Sequence[int],
    options: Collection[str] = (),
    dtype: str = "float32",
    seed: int = 0,
) -> dict[str, Any]:
    """The keywords of a call with these options on: NumPy arrays, and switches."""
    pooled = "slots" in options
    given = op.draw(tuple(shape), {*options, *["initial_state"] * pooled}, dtype, seed)
    if "reverse" in options:
        given["reverse"] = True
    if pooled:
        rng, state = np.random.default_rng([seed, 2]), given["initial_state"]
        given["slots"] = slots = random_slots(rng, *shape[:2])
        size = (slots.max(initial=0) + 2, *state.shape[1:])
        given["initial_state"] = rng.standard_normal(size, np.float32).astype(state.dtype)
    return given


def random_slots(rng: np.random.Generator, batch: int, length: int) -> np.ndarray:
    """Sequences of about 100 steps, or of a third of a shorter row, in shuffled entries."""
    starts = rng.random((batch, length)) < max(0.01, 3 / max(length, 1))
    starts[:, :1] = True
    entries = rng.permutation(starts.sum() + 1).astype("int32")
    return entries[starts.cumsum().reshape(batch, length)]


def flags(rng: np.random.Generator, batch: int, length: int) -> dict[str, Callable[[], Any]]:
    """For an operator's `draw`: how to make the arrays of flags."""
    return {
        "segment_ids": lambda: (rng.random((batch, length)) < 0.03).cumsum(1, "int32") % 3,
        "mask": lambda: rng.random((batch, length)) < 0.9,
    }


def normal(rng: np.random.Generator, *sizes: int | None, dtype: str = "float32") -> np.ndarray:
    """An axis of size `None` is left out."""
    values = rng.standard_normal([size for size in sizes if size is not None], np.float32)
    return values.astype(jnp.dtype(dtype), copy=False)
