"""Plain JAX, a chunk at a time. The backward replays each chunk from its saved state.

JAX can differentiate both directions again, so this is also where forward-mode and higher
derivatives of the kernels come from.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan._operands import (
    CHUNK,
    FLAGS,
    WEIGHTS,
    Mode,
    Operands,
    Results,
    checkpoint_count,
    gradient_types,
    present,
    zero_state,
)
from mamba_scan.backends import reference
from mamba_scan.backends.reference import Steps, first_state, step, time_major


def forward(v: Operands, mode: Mode) -> Results:
    if not mode.checkpoints:
        return reference.forward(v, mode)
    chunks = _Chunks(v)

    @partial(jax.checkpoint, prevent_cse=False)
    def advance(state: Array, steps: Steps) -> tuple[Array, tuple[Array, Array]]:
        after, y = _scan_chunk(v, mode, state, steps)
        return after, (y, state)

    state, (y, entering) = jax.lax.scan(
        advance, first_state(v), chunks.inputs(), reverse=mode.reverse
    )
    checkpoints = jnp.moveaxis(entering[:-1] if mode.reverse else entering[1:], 0, -3)
    return Results(chunks.join(y), state if mode.final_state else None, checkpoints)


def backward(v: Operands, upstream: Results, mode: Mode) -> Operands:
    assert upstream.checkpoints is not None
    chunks, types = _Chunks(v), gradient_types(v)
    weights = {
        name: jnp.broadcast_to(value, types[name].shape)
        for name, value in present(v).items()
        if name in WEIGHTS
    }

    def retreat(
        carry: tuple[Array, Steps], chunk: tuple[Array, Steps, Array]
    ) -> tuple[tuple[Array, Steps], Steps]:
        (dstate, sums), (state, steps, dy) = carry, chunk
        flags = {name: steps[name] for name in FLAGS if name in steps}
        values = {name: w.astype(types[name].dtype) for name, w in steps.items() if name in types}

        def replay(weights: Steps, state: Array, values: Steps) -> tuple[Array, Array]:
            return _scan_chunk(v._replace(**weights), mode, state, values | flags)

        dweights, dstate, dvalues = jax.vjp(replay, weights, state, values)[1]((dstate, dy))
        return (dstate, jax.tree.map(jnp.add, sums, dweights)), dvalues

    entering = [first_state(v)[None], jnp.moveaxis(upstream.checkpoints, -3, 0)]
    dfinal = zero_state(v) if upstream.final_state is None else upstream.final_state
    (dinitial, dweights), dvalues = jax.lax.scan(
        retreat,
        (dfinal, jax.tree.map(jnp.zeros_like, weights)),
        (
            jnp.concatenate(entering[::-1] if mode.reverse else entering),
            chunks.inputs(),
            chunks.split(jnp.moveaxis(upstream.y, -2, 0)),
        ),
        reverse=not mode.reverse,
    )
    gradients = dweights | jax.tree.map(chunks.join, dvalues) | {"initial_state": dinitial}
    return Operands(**{name: gradients[name] for name in types})


def _scan_chunk(v: Operands, mode: Mode, state: Array, steps: Steps) -> tuple[Array, Array]:
    # Checkpointed, so that differentiating a chunk keeps its states and nothing else.
    advance = jax.checkpoint(partial(step, v, mode), prevent_cse=False)
    return jax.lax.scan(advance, state, steps, reverse=mode.reverse)


class _Chunks:
    """Cuts time into equal chunks, filling the last one with masked steps."""

    def __init__(self, v: Operands) -> None:
        self.operands, self.length = v, v.x.shape[-2]
        self.count = checkpoint_count(self.length) + 1
        self.size = self.length if self.count == 1 else CHUNK
        self.filler = self.count * self.size - self.length

    def inputs(self) -> Steps:
        v = self.operands
        if v.mask is None and self.filler != 0:
            v = v._replace(mask=jnp.ones_like(v.x, bool, shape=v.x.shape[:-1]))
        return jax.tree.map(self.split, time_major(v))

    def split(self, steps: Array) -> Array:
        """[L, ...] to [chunks, steps, ...]."""
        padded = jnp.pad(steps, [(0, self.filler)] + [(0, 0)] * (steps.ndim - 1))
        return padded.reshape(self.count, self.size, *steps.shape[1:])

    def join(self, chunks: Array) -> Array:
        """[chunks, steps, *batch, ...] to [*batch, L, ...]."""
        padded = chunks.reshape(self.count * self.size, *chunks.shape[2:])
        steps = jax.lax.slice_in_dim(padded, 0, self.length)
        return jnp.moveaxis(steps, 0, self.operands.x.ndim - 2)
