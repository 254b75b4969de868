"""Documents: turns segment ids and a mask into the steps at which the state restarts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def narrowed_ids(ids: np.ndarray) -> np.ndarray:
    """The same documents in 32 bits. JAX would keep only the low bits, and so merge some."""
    if ids.dtype not in (np.int64, np.uint64):
        return ids
    return np.unique(ids, return_inverse=True)[1].reshape(ids.shape).astype(np.int32)


def find_restarts(ids: Array, mask: Array | None, reverse: bool, first_too: bool = False) -> Array:
    """True at each unmasked step whose id differs from that of the last unmasked step."""
    if reverse:
        flipped_mask = None if mask is None else jnp.flip(mask, -1)
        return jnp.flip(find_restarts(jnp.flip(ids, -1), flipped_mask, False, first_too), -1)
    time = ids.ndim - 1
    if mask is None:
        steps = jax.lax.broadcasted_iota(jnp.int32, ids.shape, time)
        return jnp.where(steps > 0, ids != jnp.roll(ids, 1, time), first_too)
    previous = previous_steps(mask)
    previous_ids = jnp.take_along_axis(ids, previous, time, mode="clip")
    return mask & jnp.where(previous >= 0, ids != previous_ids, first_too)


def previous_steps(mask: Array) -> Array:
    """For each step, the last unmasked one before it, or -1."""
    time = mask.ndim - 1
    steps = jax.lax.broadcasted_iota(jnp.int32, mask.shape, time)
    latest = jax.lax.cummax(jnp.where(mask, steps, -1), time)
    return jnp.where(steps > 0, jnp.roll(latest, 1, time), -1)
