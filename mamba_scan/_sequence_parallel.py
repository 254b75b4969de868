"""One sequence split across devices, inside `shard_map`.

A shard maps the state that enters it to `exp(a * sum(dt)) * state + local`. Only those summaries
and each row's last id cross devices. The price is a second pass over the shard.
"""

from collections.abc import Hashable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan import _primitives
from mamba_scan._documents import find_restarts
from mamba_scan._operands import Mode, Operands, Results, step_size
from mamba_scan.backends import Request


def scan(
    v: Operands, segment_ids: Array | None, mode: Mode, request: Request, axis: Hashable
) -> Results:
    shards = _Shards(axis, mode.reverse)
    if segment_ids is not None:
        v = v._replace(restarts=_restarts(segment_ids, v.mask, shards))
    alone = v._replace(d=None, z=None, initial_state=None)
    local = _primitives.scan(alone, replace(mode, final_state=True), request).final_state
    assert local is not None
    cut = jnp.zeros(local.shape[:-2], bool) if v.restarts is None else v.restarts.any(-1)

    def cross(state: Array, summary: tuple[Array, ...]) -> tuple[Array, Array]:
        local, elapsed, cut = summary
        exponent, cut = elapsed[..., None, :] * v.a, cut[..., None, None]
        # A whole shard's growth can overflow where no step's does; zero must stay zero.
        void = cut | (state == 0) & jnp.isinf(jnp.exp(exponent))
        return jnp.exp(jnp.where(void, 0, exponent)) * jnp.where(void, 0, state) + local, state

    first = jnp.zeros_like(local) + (0 if v.initial_state is None else v.initial_state)
    summaries = shards.gather((local, step_size(v, mode).sum(-2), cut))
    _, entering = jax.lax.scan(cross, first, summaries)
    results = _primitives.scan(v._replace(initial_state=entering[shards.place]), mode, request)
    if results.final_state is None:
        return results
    own = jnp.where(shards.place == shards.count - 1, results.final_state, 0)
    return results._replace(final_state=jax.lax.psum(own, axis))


class _Shards:
    """The devices along the axis, in the order of the scan."""

    def __init__(self, axis: Hashable, reverse: bool) -> None:
        try:
            self.count = jax.lax.axis_size(axis)
        except NameError:
            raise ValueError(
                f"sequence_axis is {axis!r}; expected a mesh axis of an enclosing jax.shard_map."
            ) from None
        self.axis, self.reverse = axis, reverse
        index = jax.lax.axis_index(axis)
        self.place = self.count - 1 - index if reverse else index

    def gather(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        gathered = (jax.lax.all_gather(value, self.axis) for value in values)
        return tuple(value[::-1] if self.reverse else value for value in gathered)


def _restarts(ids: Array, mask: Array | None, shards: _Shards) -> Array:
    """The local restarts, found with one stand-in step for each earlier shard: its last."""
    live = jnp.ones_like(ids, bool) if mask is None else mask
    if ids.shape[-1] == 0:
        return live
    if shards.reverse:
        ids, live = jnp.flip(ids, -1), jnp.flip(live, -1)
    last = jnp.where(live, jnp.arange(ids.shape[-1]), 0).max(-1, keepdims=True)
    edges = shards.gather((jnp.take_along_axis(ids, last, -1)[..., 0], live.any(-1)))
    edge_ids, edge_live = (jnp.moveaxis(value, 0, -1) for value in edges)
    earlier = edge_live & (jnp.arange(shards.count) < shards.place)
    restarts = find_restarts(
        jnp.concatenate([edge_ids, ids], -1), jnp.concatenate([earlier, live], -1), reverse=False
    )[..., shards.count :]
    return jnp.flip(restarts, -1) if shards.reverse else restarts
