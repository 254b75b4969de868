"""Turns the flags into a table, with which the kernels see each row as if it had no padding.

A position counts the unmasked steps of a row, in the order in which they are taken. The masked
steps get the positions after those.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.ops.conv.operands import Operands

COLUMNS = range(5)
TIME, AGE, SOURCE, TARGET, COUNT = COLUMNS
"""For each position:

TIME    its step
AGE     how many positions of its sequence precede it; past W - 1, any such number
SOURCE  the state that its sequence starts from, or -1 for zeros; right while its age is below W
TARGET  the entry of the pool that its sequence ends in, if it ends here; else -1
COUNT   the unmasked steps of its row
"""


def tabulate(v: Operands, reverse: bool) -> Array | None:
    """int32 [B, columns, L], or `None` for a call without flags."""
    if v.mask is None and v.restarts is None:
        return None
    shape = v.x.shape[:2]
    rows, positions = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    times, count = shape[1] - 1 - positions if reverse else positions, jnp.int32(shape[1])

    def by_position(flags: Array) -> Array:
        if v.mask is None or shape[1] == 1:
            return flags[:, ::-1] if reverse else flags
        return jnp.take_along_axis(flags, times, 1, mode="promise_in_bounds")

    if v.mask is not None:
        live = v.mask[:, ::-1] if reverse else v.mask
        taken = live.cumsum(1, dtype=jnp.int32)
        count = taken[:, -1:]
        if shape[1] > 1:
            places = jnp.where(live, taken - 1, count + positions - taken)
            times = times.at[rows, places].set(times, unique_indices=True)

    ages, sources, targets = positions, rows, jnp.int32(-1)
    if v.restarts is not None:
        starts = _recent_maximum(jnp.where(by_position(v.restarts), positions, -1), v.taps)
        ages, sources = positions - jnp.maximum(starts, 0), jnp.where(starts < 0, rows, -1)
    if v.loads is not None and v.stores is not None:
        sources = jnp.take_along_axis(by_position(v.loads), positions - ages, 1, mode="clip")
        targets = by_position(v.stores)
    return jnp.stack(jnp.broadcast_arrays(times, ages, sources, targets, count), 1)


def _recent_maximum(values: Array, window: int) -> Array:
    window = min(window, values.shape[1])
    padding, least = ((0, 0), (window - 1, 0)), jnp.iinfo(jnp.int32).min
    return jax.lax.reduce_window(values, least, jax.lax.max, (1, window), (1, 1), padding)
