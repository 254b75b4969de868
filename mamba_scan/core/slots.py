"""Slots: a state for each sequence, kept in a pool. Here they become flags for each step."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mamba_scan.core import primitives
from mamba_scan.core.arrays import Arrays
from mamba_scan.core.checks import check_type
from mamba_scan.core.choice import Request
from mamba_scan.core.documents import find_restarts
from mamba_scan.core.operator import Mode, Operands, Operator

# Comparing every pair of so few takes one small kernel, whatever the size of the pool.
_FEW_STEPS = 256


def check_slots(slots: Any, mask: Any, size: int, step: bool) -> Any:
    """Refuses slots that are known to be invalid in a pool of `size` entries.

    Returns them in a type that JAX will not cut short. Call this outside `jax.jit`.
    """
    check_type("slots", slots)
    if not _is_known(slots) or jax.export.is_symbolic_dim(size):
        return slots
    values = np.asarray(slots)
    if mask is None:
        _refuse_invalid(values, values >= 0, size, step)
    elif _is_known(mask) and mask.shape == values.shape:
        _refuse_invalid(values, (values >= 0) & np.asarray(mask, bool), size, step)
    if isinstance(slots, Array):
        return slots
    return np.where(values < 0, -1, np.minimum(values, np.int64(size))).astype("int32")


def _is_known(value: Any) -> bool:
    if isinstance(value, Array):
        return not isinstance(value, jax.core.Tracer) and value.is_fully_addressable
    return isinstance(value, np.ndarray | np.generic)


def _refuse_invalid(slots: np.ndarray, live: np.ndarray, size: int, step: bool) -> None:
    named, rows = slots[live], np.atleast_2d(live).nonzero()[0]
    if named.size and named.max() >= size:
        raise ValueError(f"slots names entry {named.max()}, and the pool has {size} entries.")
    starts = np.ones(len(named), bool)
    starts[1:] = step | (named[1:] != named[:-1]) | (rows[1:] != rows[:-1])
    entries, counts = np.unique(named[starts], return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"slots names entry {entries[counts > 1][0]} in two sequences; expected each entry in "
            "one run of steps, in one row."
        )


def as_flags(slots: Array, mask: Array | None, size: int, reverse: bool) -> tuple[Arrays, Array]:
    """The flags of `Operands`, and the steps of invalid sequences, which those flags mask."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        slots, mask = jax.sharding.reshard((slots, mask), jax.P())
    named = slots >= 0 if mask is None else mask & (slots >= 0)
    wide = slots.astype(jnp.int32) if slots.dtype.itemsize < 4 else slots
    entries = jnp.where(named, jnp.minimum(wide, size).astype(jnp.int32), -1)
    one_step = slots.shape[-1] == 1
    first, last = (
        named if one_step else find_restarts(entries, named, way, first_too=True)
        for way in (reverse, not reverse)
    )
    live = named & (entries < size) & (_sequences_naming(entries, first, size) == 1)
    first, last = (live if one_step else live & edge for edge in (first, last))
    loads, stores = (jnp.where(edge, entries, -1) for edge in (first, last))
    return {"mask": live, "restarts": first, "loads": loads, "stores": stores}, named & ~live


def _sequences_naming(entries: Array, first: Array, size: int) -> Array:
    """For each step, how many sequences name its entry."""
    starts = jnp.where(first, entries, size + 1).ravel()
    if not jax.export.is_symbolic_dim(starts.size) and starts.size <= _FEW_STEPS:
        return (entries[..., None] == starts).sum(-1)
    # Other steps fall past the end, or a GPU's threads would queue to add zeros to one count.
    return jnp.zeros_like(starts, shape=size + 1).at[starts].add(1, mode="drop")[entries]


def run(
    op: Operator, v: Operands, invalid: Array, mode: Mode, request: Request
) -> tuple[Array, Array]:
    """`y` and the pool."""
    pool, one_row, layout = v.pool, not op.batch_shape(v.x), jax.typeof(v.x).sharding
    v = v._replace(pool=None)
    if one_row:
        v = jax.tree.map(lambda value: value[None], v)
    if pool.size == 0:
        bare = v._replace(loads=None, stores=None)
        y = primitives.run(op, bare, replace(mode, step=False), request).y
    else:
        # As a weight does, the pool gets a batch axis of size one.
        y, _, pools, _ = primitives.run(op, v._replace(pool=pool[None]), mode, request)
        pool = jnp.squeeze(pools, 0)  # type: ignore[arg-type]
    y = _spoiled(y.squeeze(0) if one_row else y, invalid)
    # Rows that share a pool were brought together, and go back to where `x` has them.
    return jax.sharding.reshard(y, layout) if layout.mesh.explicit_axes else y, pool


@jax.custom_jvp
def _spoiled(y: Array, invalid: Array) -> Array:
    """NaN at invalid steps. A GPU fuses this into what reads `y`, and would stall for a loop."""
    return lax.platform_dependent(y, invalid, cpu=_fill_if_any, default=_fill)


_spoiled.defjvps(lambda dy, *_: dy, None)


def _fill(y: Array, invalid: Array) -> Array:
    return jnp.where(jnp.expand_dims(invalid, range(invalid.ndim, y.ndim)), jnp.nan, y)


def _fill_if_any(y: Array, invalid: Array) -> Array:
    """A loop of at most one trip leaves `y` untouched, where a conditional may copy it."""

    def fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return _fill(carry[0], invalid), jnp.zeros_like(carry[1])

    return lax.while_loop(lambda carry: carry[1], fill, (y, invalid.any()))[0]
