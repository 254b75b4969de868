"""The causal convolution before the scan. It treats documents and padding as the scan does."""

import jax.numpy as jnp
from jax import Array

from mamba_scan._documents import find_restarts, previous_steps


def delayed(
    x: Array, history: Array, segment_ids: Array | None, mask: Array | None
) -> tuple[list[Array], Array]:
    """What each tap sees, oldest first and `x` itself last; and the history to carry on with.

    `x` is [B, L, D], and `history` is [B, K - 1, D]: the inputs before it, oldest first.
    """
    depth, length = history.shape[1], x.shape[1]
    # One step more than there are, whose taps are the new history.
    inputs = jnp.pad(jnp.concatenate([history, x], 1), [(0, 0), (0, 1), (0, 0)])

    def extended(flags: Array, filler: bool) -> Array:
        return jnp.pad(flags, [(0, 0), (depth, 1)], constant_values=filler)

    live = None if mask is None else mask.astype(bool)
    previous = None if live is None else previous_steps(extended(live, True))
    restarts = None
    if segment_ids is not None:
        restarts = extended(find_restarts(segment_ids, live, reverse=False), False)

    at = jnp.broadcast_to(jnp.arange(depth, depth + length + 1), (len(x), length + 1))
    crossed = jnp.zeros_like(at, bool)
    taps: list[Array] = []
    for lag in range(1, depth + 1):
        if restarts is not None:
            crossed |= jnp.take_along_axis(restarts, at, 1)
        if previous is None:
            at, tap = at - 1, inputs[:, depth - lag : -lag]
        else:
            at = jnp.take_along_axis(previous, at, 1)
            tap = jnp.take_along_axis(inputs, at[..., None], 1)
        taps.insert(0, tap if restarts is None else jnp.where(crossed[..., None], 0, tap))
    carried = jnp.stack([tap[:, -1] for tap in taps], 1) if taps else history
    return [tap[:, :-1] for tap in taps] + [x], carried
