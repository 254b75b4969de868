"""One sequence split across devices, inside `shard_map`.

A shard maps the state that enters it to what remains of that, plus a state of its own. Only those
summaries and each row's last id cross devices. The price is a second pass over the shard.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core import primitives
from mamba_scan.core.choice import Request
from mamba_scan.core.documents import find_restarts
from mamba_scan.core.operator import Mode, Operands, Operator, Results


def run(op: Operator, v: Operands, mode: Mode, request: Request, axis: Hashable) -> Results:
    shards, kind = _Shards(axis, mode.reverse), op.state_type(v)
    # The gate and the skip do not reach the state.
    alone = v._replace(**dict.fromkeys({"d", "z", "initial_state"} & set(v._fields)))
    local = primitives.run(op, alone, replace(mode, final_state=True), request).final_state
    assert local is not None
    # A convolution's state may be narrower than the inputs that it hands to the next shard.
    local = local.astype(jnp.promote_types(local.dtype, kind.dtype))
    cut = jnp.zeros(op.batch_shape(v.x), bool) if v.restarts is None else v.restarts.any(-1)

    def cross(state: Array, shard: tuple[Any, ...]) -> tuple[Array, Array]:
        local, summary, cut = shard
        cut = jnp.expand_dims(cut, range(cut.ndim, state.ndim))
        # Nothing of an earlier document may meet this one's summary, even in the gradient.
        summary = jax.tree.map(lambda value: _zero_in_rows(value, cut), summary)
        return op.splitting.remains(v, jnp.where(cut, 0, state), summary) + local, state

    first = jnp.zeros_like(local) + (0 if v.initial_state is None else v.initial_state)
    summaries = shards.gather((local, op.splitting.summarise(v, mode), cut))
    _, entering = jax.lax.scan(cross, first, summaries)
    results = primitives.run(op, v._replace(initial_state=entering[shards.place]), mode, request)
    if results.final_state is None:
        return results
    own = jnp.where(shards.place == shards.count - 1, results.final_state, 0)
    return results._replace(final_state=jax.lax.psum(own, axis).astype(kind.dtype))


def _zero_in_rows(value: Array, rows: Array) -> Array:
    return jnp.where(rows.reshape(rows.shape[: value.ndim]), 0, value)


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

    def gather(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        order = slice(None, None, -1 if self.reverse else 1)
        return jax.tree.map(lambda value: jax.lax.all_gather(value, self.axis)[order], values)


def restarts(ids: Array, mask: Array | None, axis: Hashable, reverse: bool) -> Array:
    """The local restarts, found with one stand-in step for each earlier shard: its last."""
    shards = _Shards(axis, reverse)
    live = jnp.ones_like(ids, bool) if mask is None else mask
    if ids.shape[-1] == 0:
        return live
    if reverse:
        ids, live = jnp.flip(ids, -1), jnp.flip(live, -1)
    last = jnp.where(live, jnp.arange(ids.shape[-1]), 0).max(-1, keepdims=True)
    edges = shards.gather((jnp.take_along_axis(ids, last, -1)[..., 0], live.any(-1)))
    edge_ids, edge_live = (jnp.moveaxis(value, 0, -1) for value in edges)
    earlier = edge_live & (jnp.arange(shards.count) < shards.place)
    found = find_restarts(
        jnp.concatenate([edge_ids, ids], -1), jnp.concatenate([earlier, live], -1), reverse=False
    )[..., shards.count :]
    return jnp.flip(found, -1) if reverse else found
