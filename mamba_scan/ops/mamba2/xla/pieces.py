"""A chunk with slots: taken in pieces, each the steps of one sequence in every row."""

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays
from mamba_scan.core.chunks import repeat
from mamba_scan.core.pool import load_entries, store_entries
from mamba_scan.ops.mamba2.xla.chunk import Chunk


def forward(
    steps: Arrays, d: Array | None, state: Array, pool: Array
) -> tuple[Array, Array, Array]:
    """The state and the pool after the chunk, and `y`."""

    def take(rank: Array, carry: tuple, steps: Arrays, d: Array | None) -> tuple:
        (state, pool, y), (chunk, load, store) = carry, _piece(steps, d, rank)
        before = load_entries(pool, load, state)
        after = chunk.advance(before)
        return after, store_entries(pool, store, after), y + chunk.read_out(before)

    first = state, pool, jnp.zeros_like(steps["x"])
    return repeat(take, *_counts(steps), first, steps, d)


def advance(steps: Arrays, state: Array, pool: Array) -> Array:
    """The state after the chunk, which only its last piece bears on."""
    chunk, load, _ = _piece(steps, None, _ranks(steps)[:, -1:])
    return chunk.advance(load_entries(pool, load, state))


def gradients(
    steps: Arrays, d: Array | None, state: Array, pool: Array, dstate: Array, dpool: Array
) -> tuple[Array, Array, Arrays]:
    """Of the state and the pool before the chunk, and of the operands."""

    def take(
        done: Array, carry: tuple, steps: Arrays, d: Array, state: Array, pool: Array
    ) -> tuple:
        dstate, dpool, sums = carry
        chunk, load, store = _piece(steps, d, _counts(steps)[0] - 1 - done)
        # A row whose pieces have yet to begin keeps its gradient, and adds nothing.
        dstate = load_entries(dpool, store, dstate)
        dstate, found = chunk.gradients(load_entries(pool, load, state), dstate)
        return dstate, store_entries(dpool, load, dstate), jax.tree.map(jnp.add, sums, found)

    kinds = jax.eval_shape(lambda: Chunk(steps, d).gradients(state, dstate)[1])
    sums = {name: jnp.zeros_like(dstate, shape=kind.shape) for name, kind in kinds.items()}
    return repeat(take, *_counts(steps), (dstate, dpool, sums), steps, d, state, pool)


def _ranks(steps: Arrays) -> Array:
    """Which piece of its row each unmasked step is in."""
    begun = jnp.cumsum(steps["mask"], -1, dtype=jnp.int32) > steps["mask"]
    return jnp.cumsum(steps["restarts"] & begun, -1, dtype=jnp.int32)


def _counts(steps: Arrays) -> tuple[Array, int]:
    """How many pieces there are, and how many there can be."""
    return _ranks(steps).max(initial=0) + 1, steps["mask"].shape[-1]


def _piece(steps: Arrays, d: Array | None, rank: Array) -> tuple[Chunk, Array, Array]:
    """And for each row, the entries that it starts from and leaves its state in, or -1."""
    mask = steps["mask"] & (_ranks(steps) == rank)
    load, store = (jnp.where(mask, steps[name], -1).max(-1) for name in ("loads", "stores"))
    alone = {name: value for name, value in steps.items() if name != "restarts"}
    return Chunk(alone | {"mask": mask}, d), load, store
