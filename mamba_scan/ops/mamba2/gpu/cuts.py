"""Tells the kernels where documents cut the chunks, and what becomes of the state at each cut.

The table is int32 [B, L, 4]. For each step it holds where its piece begins and ends, and a code for
the state just before the step in time and for the one just after it. A code that is not one of
those below is an entry of the pool.
"""

import jax.numpy as jnp
from jax import Array

ZERO = -1
"""A document starts from zero, or its last state is dropped."""
CARRIED = -2
"""The document goes on."""
DEFERRED = -3
"""The state is for the pool, but another program may still have to read that entry."""


def codes(
    restarts: Array, loads: Array | None, stores: Array | None, reverse: bool
) -> tuple[Array, Array]:
    """Those before and after each step, in time."""
    if reverse:
        loads, stores = (None if v is None else jnp.flip(v, 1) for v in (loads, stores))
        after, before = codes(jnp.flip(restarts, 1), loads, stores, reverse=False)
        return jnp.flip(before, 1), jnp.flip(after, 1)
    if loads is None or stores is None:
        ends = jnp.pad(restarts[:, 1:], ((0, 0), (0, 1)))
        return jnp.where(restarts, ZERO, CARRIED), jnp.where(ends, ZERO, CARRIED)
    inner = restarts[:, 1:] | (loads[:, 1:] >= 0) | (stores[:, :-1] >= 0)
    cut = jnp.pad(inner, ((0, 0), (1, 1)), constant_values=True)
    return jnp.where(cut[:, :-1], loads, CARRIED), jnp.where(cut[:, 1:], stores, CARRIED)


def table(before: Array, after: Array, steps: int) -> Array:
    """For chunks of this many `steps`."""
    batch, length = before.shape
    padding = (0, 0), (0, -length % steps)
    begins = jnp.pad(before != CARRIED, padding, constant_values=True).reshape(batch, -1, 1, steps)
    time = jnp.arange(begins.shape[1] * steps, dtype=jnp.int32).reshape(1, -1, steps, 1)
    other, origin = time.mT, time[:, :, :1]
    begin = jnp.where(begins & (other <= time), other, origin).max(-1)
    end = jnp.where(begins & (other > time), other, origin + steps).min(-1)
    bounds = (v.reshape(batch, -1)[:, :length] for v in (begin, end))
    return jnp.stack([*bounds, before, after], -1, dtype=jnp.int32)


def defer(
    codes: tuple[Array, Array], span_length: int, descending: bool
) -> tuple[tuple[Array, Array], Array]:
    """Defers the first state that each span of a split row leaves, as its document may have begun
    in another span. Returns the new codes, and the [B, spans] entries that those states are for."""
    leaving = codes[0 if descending else 1]
    batch, length = leaving.shape
    spans = jnp.pad(leaving, ((0, 0), (0, -length % span_length)), constant_values=CARRIED)
    spans = spans.reshape(batch, -1, span_length)
    order = jnp.arange(span_length, dtype=jnp.int32)[None, None, :: -1 if descending else 1]
    rank = jnp.where(spans == CARRIED, span_length, order)
    first = (rank == rank.min(-1, keepdims=True)) & (spans >= 0)
    deferred = jnp.where(first, DEFERRED, spans).reshape(batch, -1)[:, :length]
    return (deferred, codes[1]) if descending else (codes[0], deferred), jnp.where(
        first, spans, ZERO
    ).max(-1)
