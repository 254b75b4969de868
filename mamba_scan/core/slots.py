"""Slots: a state for each sequence, kept in a pool. Here they become flags for each step."""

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


def checked(op: Operator, arrays: dict[str, Any], sequence_axis: Any) -> Any:
    """The call's `slots`. If their values are known, invalid ones are refused."""
    slots, mask, step = arrays["slots"], arrays.get("mask"), "state" in arrays
    pool: Any = arrays.get("state" if step else "initial_state")
    check_type("slots", slots)
    if arrays.get("segment_ids") is not None or sequence_axis is not None:
        raise ValueError("slots cannot be combined with segment_ids or sequence_axis.")
    if not getattr(pool, "ndim", 0):
        name = "state" if step else "initial_state"
        raise ValueError(f"slots needs a pool: pass {name}, an array [N, {op.state_axes}].")
    if not _is_known(slots):
        return slots
    values = np.asarray(slots)
    if mask is None or (_is_known(mask) and mask.shape == values.shape):
        live = (values >= 0) & (True if mask is None else np.asarray(mask, bool))
        _refuse_invalid(values, live, pool.shape[0], step)
    if isinstance(slots, Array):
        return slots
    return np.where(values < 0, -1, np.minimum(values, np.int64(pool.shape[0]))).astype("int32")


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


def per_step(slots: Array, mask: Array | None, size: int, mode: Mode) -> tuple[dict, Array]:
    """The flags of `Operands`, and the steps of invalid sequences, which those flags mask."""
    named = slots >= 0 if mask is None else mask & (slots >= 0)
    wide = slots.astype(jnp.int32) if slots.dtype.itemsize < 4 else slots
    entries = jnp.where(named, jnp.minimum(wide, size).astype(jnp.int32), -1)
    if mode.step:
        first = last = named
        # Counting by entry would take time and memory in proportion to the pool.
        uses = (entries[..., None] == entries.ravel()).sum(-1)
    else:
        first, last = (_edges(entries, named, way) for way in (mode.reverse, not mode.reverse))
        counts = jnp.zeros_like(entries, shape=size + 1)
        layout = jax.typeof(entries).sharding
        explicit = {"out_sharding": layout} if layout.mesh.explicit_axes else {}
        whole = {name: value.update(spec=jax.P()) for name, value in explicit.items()}
        counts = counts.at[entries].add(first.astype(jnp.int32), **whole)
        uses = counts.at[entries].get(**explicit)
    live = named & (entries < size) & (uses == 1)
    loads, stores = (jnp.where(live & edge, entries, -1) for edge in (first, last))
    flags: Arrays = {"mask": live, "restarts": live & first, "loads": loads, "stores": stores}
    return flags, named & ~live


def _edges(entries: Array, named: Array, reverse: bool) -> Array:
    """The first step of each sequence, going in this direction."""
    return find_restarts(entries, named, reverse, first_too=True)


def run(
    op: Operator, v: Operands, invalid: Array, mode: Mode, request: Request
) -> tuple[Array, Array]:
    """`y` and the pool."""
    pool, one_row = v.pool, not op.batch_shape(v.x)
    if one_row:
        v = jax.tree.map(lambda value: value[None], v)
    if pool.size == 0:
        bare = v._replace(pool=None, loads=None, stores=None)
        y = primitives.run(op, bare, op.mode(**vars(mode) | {"step": False}), request).y
    else:
        # As a weight does, the pool gets a batch axis of size one.
        y, _, pools, _ = primitives.run(op, v._replace(pool=pool[None]), mode, request)
        pool = jnp.squeeze(pools, 0)  # type: ignore[arg-type]
    y = y.squeeze(0) if one_row else y
    spoil = _spoiled if mode.step else _spoiled_if_any
    return spoil(y, invalid), pool


def _spoiled(y: Array, invalid: Array) -> Array:
    return jnp.where(jnp.expand_dims(invalid, range(invalid.ndim, y.ndim)), jnp.nan, y)


@jax.custom_jvp
def _spoiled_if_any(y: Array, invalid: Array) -> Array:
    """A loop of at most one trip leaves `y` untouched, where a conditional may copy it."""
    spoil = lambda carry: (_spoiled(carry[0], invalid), carry[1] & False)  # noqa: E731
    return lax.while_loop(lambda carry: carry[1], spoil, (y, invalid.any()))[0]


_spoiled_if_any.defjvps(lambda dy, *_: dy, None)
