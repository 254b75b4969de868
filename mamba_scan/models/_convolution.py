"""The causal convolution before the scan. It treats documents and padding as the scan does."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.models._arithmetic import widened


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    initial_state: Array | None,
    segment_ids: Array | None,
    mask: Array | None,
    reverse: bool = False,
    **_: Any,
) -> tuple[Array, Array]:
    """`segment_ids` must count the documents, and hold still over padding."""
    if reverse:
        x, segment_ids, mask = jax.tree.map(lambda v: v[:, ::-1], (x, segment_ids, mask))
    depth, (rows, length, channels) = len(weight) - 1, x.shape
    if initial_state is None:
        initial_state = jnp.zeros((rows, depth, channels), x.dtype)
    # One step more than there are, whose taps are the new state.
    inputs = jnp.concatenate([widened(initial_state), widened(x)], 1)
    inputs = jnp.pad(inputs, [(0, 0), (0, 1), (0, 0)])
    edges = [(0, 0), (depth, 1)]
    at = jnp.broadcast_to(jnp.arange(depth, depth + length + 1), (rows, length + 1))
    if mask is not None:
        live = jnp.pad(mask, edges, constant_values=True)
        latest = jax.lax.cummax(jnp.where(live, jnp.arange(live.shape[1]), 0), 1)
    if segment_ids is not None:
        ids = jnp.pad(segment_ids, edges, "edge")
        if mask is not None:
            first = jnp.where(mask, segment_ids, length).min(1, keepdims=True)
            ids = jnp.maximum(ids, first)
    taps = [inputs[:, depth:]]
    for lag in range(1, depth + 1):
        if mask is None:
            at, tap = at - 1, inputs[:, depth - lag : -lag]
        else:
            at = jnp.take_along_axis(latest, at - 1, 1)
            tap = jnp.take_along_axis(inputs, at[..., None], 1)
        if segment_ids is not None:
            tap = jnp.where((jnp.take_along_axis(ids, at, 1) == ids[:, depth:])[..., None], tap, 0)
        taps.insert(0, tap)
    y = _weighted([tap[:, :-1] for tap in taps], weight, bias).astype(x.dtype)
    state = jnp.stack([tap[:, -1] for tap in taps], 1)[:, :-1].astype(initial_state.dtype)
    return y[:, ::-1] if reverse else y, state


def causal_conv1d_step(
    state: Array, x: Array, weight: Array, bias: Array | None, **_: Any
) -> tuple[Array, Array]:
    window = jnp.concatenate([widened(state), widened(x)[:, None]], 1)
    y = _weighted(jnp.unstack(window, axis=1), weight, bias)
    return y.astype(x.dtype), window[:, 1:].astype(state.dtype)


def _weighted(taps: Any, weight: Array, bias: Array | None) -> Array:
    start = 0 if bias is None else widened(bias)
    return jax.nn.silu(sum(map(jnp.multiply, taps, widened(weight)), start))
