"""Sample calls of any operator, seeded, from the distribution for which accuracy is stated."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mamba_scan.core.operator import Operator

OPTIONS = ("initial_state", "segment_ids", "mask", "reverse", "slots")
"""Those that every operator has. "slots" excludes "segment_ids"."""


def every_option(op: Operator, slots: bool = False) -> set[str]:
    """As many as one call can have: `slots`, or else `segment_ids`, and all the others."""
    return {*op.options, *OPTIONS} - {"segment_ids" if slots else "slots"}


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


def arrays_and_switches(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    return arrays, {name: value for name, value in given.items() if name not in arrays}


def has_steps(op: Operator, name: str, value: Any) -> bool:
    """Whether this argument of a call over a sequence has the axis L."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return True
    return value.ndim > 1 and name not in (*op.weights, "initial_state")


def at(op: Operator, arrays: dict[str, Any], time: int | slice) -> dict[str, Any]:
    """The arrays of a call with a batch axis, at one step or at some."""
    return {name: v[:, time] if has_steps(op, name, v) else v for name, v in arrays.items()}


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
