"""The recurrence over one chunk, and its gradient. The state `h` and `a` are [..., S, channels]."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.chunks import recomputed
from mamba_scan.core.pool import load_entries, store_entries
from mamba_scan.ops.mamba1.xla.arithmetic import exp, over_channels, over_states


class Steps(NamedTuple):
    """Time is first, in the order of the scan. `drive` is dt * x."""

    dt: Array
    drive: Array
    b: Array
    c: Array
    restarts: Array | None = None
    loads: Array | None = None
    stores: Array | None = None


class State(NamedTuple):
    """With a pool, `h` is [B, S, D] or in bands. The pool is never in bands."""

    h: Array
    pool: Array | None = None


Scan = Callable[[Array, State, Steps], tuple[State, Array]]


def in_bands(h: Array, bands: int) -> Array:
    """[..., S, D] as [..., bands, S, channels]."""
    return h.reshape(*h.shape[:-1], bands, h.shape[-1] // bands).swapaxes(-2, -3)


def joined(h: Array) -> Array:
    """The inverse of `in_bands`."""
    return jax.lax.collapse(h.swapaxes(-2, -3), -2)


def scan(a: Array, state: State, steps: Steps) -> tuple[State, Array]:
    """The last state, and each step's sum over states of c * h."""

    def advance(state: State, now: Steps) -> tuple[State, Array]:
        h, y = _advance(a, state, now)
        return State(h, _stored(state.pool, now.stores, h)), y

    return jax.lax.scan(advance, state, steps)


@jax.custom_vjp
def taped_scan(a: Array, state: State, steps: Steps) -> tuple[State, Array]:
    """`scan`, whose gradient keeps every second state and nothing else."""
    return scan(a, state, steps)


def _advance(a: Array, state: State, now: Steps) -> tuple[Array, Array]:
    h = exp(now.dt[..., None, :] * a) * _entering(state, now) + _outer(now.b, now.drive)
    return h, over_states(h, now.c)


def _record(a: Array, state: State, steps: Steps) -> tuple[tuple[State, Array], tuple]:
    """No entry is loaded after it is stored, so a replay need not write to the pool."""

    @recomputed
    def advance_twice(before: Array, pair: tuple[Steps, Steps]) -> Any:
        between, first = _advance(a, State(before, state.pool), pair[0])
        h, second = _advance(a, State(between, state.pool), pair[1])
        return h, ((first, second), before)

    h, (y, tape) = jax.lax.scan(advance_twice, state.h, _in_pairs(steps))
    return (State(h, state.pool), _unpaired(y, len(steps.dt))), (a, state.pool, steps, tape, h)


def _walk_back(recorded: tuple, cotangents: tuple[State, Array]) -> tuple[Array, State, Steps]:
    (a, pool, steps, tape, last), (dstate, dy) = recorded, cotangents

    def retreat(carry: tuple[State, Array], before: Array, step: tuple) -> Any:
        ((g, dpool), da), (now, dy, dy_before) = carry, step
        dh = _loaded(dpool, now.stores, g) + _outer(now.c, dy)
        dentering = dh * exp(now.dt[..., None, :] * a)
        g, dpool = _restarted(dentering, now), _stored(dpool, now.loads, dentering)
        dexponent = (g if pool is None else dentering) * _entering(State(before, pool), now)
        ddt = over_states(dexponent * a, jnp.ones_like(now.b))
        ddrive, db = over_states(dh, now.b), over_channels(dh, now.drive)
        gradients = Steps(ddt, ddrive, db, over_channels(before, dy_before))
        return (State(g, dpool), da + dexponent * now.dt[..., None, :]), gradients

    @recomputed
    def retreat_twice(carry: tuple[State, Array], taped: tuple) -> Any:
        before, (first, second) = taped
        between, _ = _advance(a, State(before, pool), first[0])
        carry, of_second = retreat(carry, between, second)
        carry, of_first = retreat(carry, before, first)
        return carry, (of_first, of_second)

    # Each step has the state before it at hand, and so finds dc for the step before.
    carry, pairs = (dstate, jnp.zeros_like(last)), _in_pairs((steps, dy, jnp.roll(dy, 1, 0)))
    (dstate, da), found = jax.lax.scan(retreat_twice, carry, (tape, pairs), reverse=True)
    dsteps = _unpaired(found, len(dy))
    dc = jnp.concatenate([dsteps.c[1:], over_channels(last, dy[-1])[None]])
    return da, dstate, dsteps._replace(c=dc)


taped_scan.defvjp(_record, _walk_back)


def _in_pairs(by_step: Any) -> tuple[Any, Any]:
    """The even steps and the odd ones. Any step that fills out the last pair does nothing."""

    def every_second(first: int, value: Array) -> Array:
        nothing = -1 if value.dtype == jnp.int32 else 0
        edges = [(0, len(value) % 2)] + [(0, 0)] * (value.ndim - 1)
        return jnp.pad(value, edges, constant_values=nothing)[first::2]

    even, odd = (jax.tree.map(partial(every_second, first), by_step) for first in (0, 1))
    return even, odd


def _unpaired(pairs: tuple[Any, Any], length: int) -> Any:
    return jax.tree.map(lambda *pair: jax.lax.collapse(jnp.stack(pair, 1), 0, 2)[:length], *pairs)


def _entering(state: State, now: Steps) -> Array:
    """What a step starts from."""
    if state.pool is None:
        return _restarted(state.h, now)
    return _loaded(state.pool, now.loads, state.h)


def _loaded(pool: Array | None, entries: Any, h: Array) -> Array:
    if pool is None:
        return h
    if h.ndim == pool.ndim:
        return load_entries(pool, entries, h)
    return in_bands(load_entries(pool, entries, joined(h)), h.shape[1])


def _stored(pool: Array | None, entries: Any, h: Array) -> Array | None:
    if pool is None:
        return None
    return store_entries(pool, entries, h if h.ndim == pool.ndim else joined(h))


def _restarted(h: Array, now: Steps) -> Array:
    return h if now.restarts is None else jnp.where(now.restarts, 0, h)


def _outer(by_state: Array, by_channel: Array) -> Array:
    return by_state[..., :, None] * by_channel[..., None, :]
