"""The recurrence over one chunk, and its gradient. The state `h` and `a` are [..., S, channels]."""

from collections.abc import Callable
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
    """`scan`, whose gradient keeps the states and nothing else."""
    return scan(a, state, steps)


def taped_in_halves(a: Array, state: State, steps: Steps) -> tuple[State, Array]:
    """`taped_scan` on half of the states at a time, and so with half the tape."""
    states = state.h.shape[-2]

    def halves(value: Array, axis: int) -> Array:
        value = jnp.moveaxis(value, axis, 0)
        even = jnp.pad(value, [(0, states % 2)] + [(0, 0)] * (value.ndim - 1))
        return jnp.moveaxis(even.reshape(2, len(even) // 2, *value.shape[1:]), 1, axis)

    @recomputed
    def add_half(total: Array, half: tuple[Array, ...]) -> tuple[Array, Array]:
        a, h, b, c = half
        (h, _), y = taped_scan(a, State(h), steps._replace(b=b, c=c))
        return total + y, h

    inputs = halves(a, -2), halves(state.h, -2), halves(steps.b, -1), halves(steps.c, -1)
    y, h = jax.lax.scan(add_half, jnp.zeros_like(steps.dt), inputs)
    return State(jnp.concatenate(list(h), -2)[..., :states, :]), y


def _advance(a: Array, state: State, now: Steps) -> tuple[Array, Array]:
    h = exp(now.dt[..., None, :] * a) * _entering(state, now) + _outer(now.b, now.drive)
    return h, over_states(h, now.c)


def _record(a: Array, state: State, steps: Steps) -> tuple[tuple[State, Array], tuple]:
    """No entry is loaded after it is stored, so a replay need not write to the pool."""

    @recomputed
    def advance(before: Array, now: Steps) -> Any:
        h, y = _advance(a, State(before, state.pool), now)
        return h, (y, before)

    h, (y, tape) = jax.lax.scan(advance, state.h, steps)
    return (State(h, state.pool), y), (a, state.pool, steps, tape, h)


def _walk_back(recorded: tuple, cotangents: tuple[State, Array]) -> tuple[Array, State, Steps]:
    (a, pool, steps, tape, last), (dstate, dy) = recorded, cotangents

    @recomputed
    def retreat(carry: tuple[State, Array], step: tuple) -> Any:
        ((g, dpool), da), (now, dy, before, dy_before) = carry, step
        dh = _loaded(dpool, now.stores, g) + _outer(now.c, dy)
        dentering = dh * exp(now.dt[..., None, :] * a)
        g, dpool = _restarted(dentering, now), _stored(dpool, now.loads, dentering)
        dexponent = (g if pool is None else dentering) * _entering(State(before, pool), now)
        ddt = over_states(dexponent * a, jnp.ones_like(now.b))
        ddrive, db = over_states(dh, now.b), over_channels(dh, now.drive)
        gradients = Steps(ddt, ddrive, db, over_channels(before, dy_before))
        return (State(g, dpool), da + dexponent * now.dt[..., None, :]), gradients

    # The tape has the state before each step, so each finds dc for the step before.
    carry, inputs = (dstate, jnp.zeros_like(last)), (steps, dy, tape, jnp.roll(dy, 1, 0))
    (dstate, da), dsteps = jax.lax.scan(retreat, carry, inputs, reverse=True)
    dc = jnp.concatenate([dsteps.c[1:], over_channels(last, dy[-1])[None]])
    return da, dstate, dsteps._replace(c=dc)


taped_scan.defvjp(_record, _walk_back)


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
