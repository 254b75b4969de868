"""In plain JAX, moves states between the rows of a batch and a pool. Entry -1 is no entry."""

import jax.numpy as jnp
from jax import Array, lax


def load_entries(pool: Array, entries: Array, states: Array) -> Array:
    """`states`, with each row that names an entry replaced by it.

    The result is a copy. Were XLA to read the pool again for each use, it could not store in place.
    """

    def if_any(pool: Array, entries: Array, states: Array) -> Array:
        return lax.cond((entries >= 0).any(), _gather, lambda *v: v[2], pool, entries, states)

    def behind_barrier(*arrays: Array) -> Array:
        return lax.optimization_barrier(_gather(*arrays))

    # A CPU may fuse across a barrier, and a GPU would stall for a condition.
    return lax.platform_dependent(pool, entries, states, cpu=if_any, default=behind_barrier)


def _gather(pool: Array, entries: Array, states: Array) -> Array:
    named = jnp.expand_dims(entries >= 0, range(1, states.ndim))
    return jnp.where(named, pool.at[entries].get(mode="clip", wrap_negative_indices=False), states)


def store_entries(pool: Array, entries: Array, states: Array) -> Array:
    """`pool`, with each entry that a row names replaced by that row."""
    rows = jnp.arange(entries.shape[0], dtype=entries.dtype)
    # Distinct places past the end, since the gradient of a scatter with repeats is far dearer.
    places = jnp.where(entries >= 0, entries, pool.shape[0] + rows)
    return pool.at[places].set(states, mode="drop", unique_indices=True)
