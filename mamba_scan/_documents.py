"""Turns segment ids and a mask into the steps at which the state restarts."""

import jax
import jax.numpy as jnp
from jax import Array


def find_restarts(segment_ids: Array, mask: Array | None, reverse: bool) -> Array:
    """True at each unmasked step whose id differs from that of the last unmasked step."""
    ids = segment_ids
    if reverse:
        flipped_mask = None if mask is None else jnp.flip(mask, -1)
        return jnp.flip(find_restarts(jnp.flip(ids, -1), flipped_mask, False), -1)
    time = ids.ndim - 1
    steps = jax.lax.broadcasted_iota(jnp.int32, ids.shape, time)
    if mask is None:
        return (steps > 0) & (ids != jnp.roll(ids, 1, time))
    previous = previous_steps(mask)
    previous_ids = jnp.take_along_axis(ids, previous, time, mode="clip")
    return mask & (previous >= 0) & (ids != previous_ids)


def previous_steps(mask: Array) -> Array:
    """For each step, the last unmasked one before it, or -1."""
    time = mask.ndim - 1
    steps = jax.lax.broadcasted_iota(jnp.int32, mask.shape, time)
    latest = jax.lax.cummax(jnp.where(mask, steps, -1), time)
    return jnp.where(steps > 0, jnp.roll(latest, 1, time), -1)
