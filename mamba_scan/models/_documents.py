"""Follows packed documents from one call to the next.

The operators see only one call's ids, so a mixer's state remembers the last one. That memory is
uint32 [B, 3]: whether there has been an id at all, then its low and high 32 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def no_document(rows: int) -> Array:
    return jnp.zeros((rows, 3), jnp.uint32)


def split_ids(ids: Any) -> Array:
    """uint32 [B, L, 2]: the low and high bits, so that ids of 64 bits pass through `jax.jit`."""
    if ids.dtype.itemsize < 4:
        ids = ids.astype(np.int32)
    words = [ids.astype(np.uint32), (ids >> 16 >> 16).astype(np.uint32)]
    return ids.__array_namespace__().stack(words, axis=-1)


def follow(
    before: Array, ids: Array, mask: Array | None, reverse: bool
) -> tuple[Array, Array, Array]:
    """Numbers this call's documents, given the memory of the calls `before`.

    Returns `segment_ids` for the operators, the rows that open with a new document, and the memory
    to carry on.
    """
    live = jnp.ones_like(ids[..., 0], bool) if mask is None else mask
    if reverse:
        numbers, opening, after = follow(before, ids[:, ::-1], live[:, ::-1], False)
        return numbers[:, ::-1], opening, after
    marked = jnp.pad(ids, [(0, 0), (0, 0), (1, 0)], constant_values=np.uint32(1))
    memories = jnp.pad(marked, [(0, 0), (1, 0), (0, 0)])
    is_first = jnp.arange(memories.shape[1]) == 0
    # Selected rather than joined, so that `before` may be sharded in any way.
    memories = jnp.where(is_first[None, :, None], before[:, None], memories)
    if mask is not None:  # padding remembers what the token before it did
        places = jnp.where(mask, jnp.arange(1, mask.shape[1] + 1)[None], 0)
        latest = jax.lax.cummax(jnp.pad(places, [(0, 0), (1, 0)]), 1)
        memories = jnp.take_along_axis(memories, latest[..., None], 1)
    changes = (memories[:, 1:] != memories[:, :-1]).any(-1) & (memories[:, :-1, 0] != 0)
    numbers = changes.cumsum(1, dtype=jnp.int32)
    opening = live.any(1) & ~(live & (numbers == 0)).any(1)
    return numbers, opening, memories[:, -1]
