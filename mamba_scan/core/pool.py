"""In plain JAX, moves states between the rows of a batch and a pool. Entry -1 is no entry."""

import jax.numpy as jnp
from jax import Array


def load_entries(pool: Array, entries: Array, states: Array) -> Array:
    """`states`, with each row that names an entry replaced by it."""
    named = jnp.expand_dims(entries >= 0, range(1, states.ndim))
    return jnp.where(named, pool.at[entries].get(mode="clip", wrap_negative_indices=False), states)


def store_entries(pool: Array, entries: Array, states: Array) -> Array:
    """`pool`, with each entry that a row names replaced by that row."""
    rows = jnp.arange(entries.shape[0], dtype=entries.dtype)
    # Distinct places past the end, since the gradient of a scatter with repeats is far dearer.
    places = jnp.where(entries >= 0, entries, pool.shape[0] + rows)
    return pool.at[places].set(states, mode="drop", unique_indices=True)
