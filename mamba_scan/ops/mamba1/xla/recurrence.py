"""The recurrence over one chunk, and its gradient. The state `h` and `a` are [..., S, channels]."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.chunks import recomputed
from mamba_scan.ops.mamba1.xla.arithmetic import exp, over_channels, over_states


class Steps(NamedTuple):
    """Time is first, in the order of the scan. `drive` is dt * x."""

    dt: Array
    drive: Array
    b: Array
    c: Array
    restarts: Array | None


Scan = Callable[[Array, Array, Steps], tuple[Array, Array]]


def scan(a: Array, h: Array, steps: Steps) -> tuple[Array, Array]:
    """The last state, and each step's sum over states of c * h."""
    return jax.lax.scan(partial(_advance, a), h, steps)


@jax.custom_vjp
def taped_scan(a: Array, h: Array, steps: Steps) -> tuple[Array, Array]:
    """`scan`, whose gradient keeps the states and nothing else."""
    return scan(a, h, steps)


def taped_in_halves(a: Array, h: Array, steps: Steps) -> tuple[Array, Array]:
    """`taped_scan` on half of the states at a time, and so with half the tape."""
    states = h.shape[-2]

    def halves(value: Array, axis: int) -> Array:
        value = jnp.moveaxis(value, axis, 0)
        even = jnp.pad(value, [(0, states % 2)] + [(0, 0)] * (value.ndim - 1))
        return jnp.moveaxis(even.reshape(2, len(even) // 2, *value.shape[1:]), 1, axis)

    @recomputed
    def add_half(total: Array, half: tuple[Array, ...]) -> tuple[Array, Array]:
        a, h, b, c = half
        h, y = taped_scan(a, h, steps._replace(b=b, c=c))
        return total + y, h

    inputs = halves(a, -2), halves(h, -2), halves(steps.b, -1), halves(steps.c, -1)
    y, h = jax.lax.scan(add_half, jnp.zeros_like(steps.dt), inputs)
    return jnp.concatenate(list(h), -2)[..., :states, :], y


def _advance(a: Array, h: Array, now: Steps) -> tuple[Array, Array]:
    h = exp(now.dt[..., None, :] * a) * _restarted(h, now) + _outer(now.b, now.drive)
    return h, over_states(h, now.c)


def _record(a: Array, h: Array, steps: Steps) -> tuple[tuple[Array, Array], tuple]:
    @recomputed
    def advance(before: Array, now: Steps) -> Any:
        h, y = _advance(a, before, now)
        return h, (y, before)

    h, (y, tape) = jax.lax.scan(advance, h, steps)
    return (h, y), (a, steps, tape, h)


def _walk_back(recorded: tuple, cotangents: tuple[Array, Array]) -> tuple[Array, Array, Steps]:
    (a, steps, tape, last), (g, dy) = recorded, cotangents

    @recomputed
    def retreat(carry: tuple[Array, Array], step: tuple) -> Any:
        (g, da), (now, dy, before, dy_before) = carry, step
        dh = g + _outer(now.c, dy)
        g = _restarted(dh * exp(now.dt[..., None, :] * a), now)
        dexponent = g * _restarted(before, now)
        ddt = over_states(dexponent * a, jnp.ones_like(now.b))
        ddrive, db = over_states(dh, now.b), over_channels(dh, now.drive)
        gradients = Steps(ddt, ddrive, db, over_channels(before, dy_before), None)
        return (g, da + dexponent * now.dt[..., None, :]), gradients

    # The tape has the state before each step, so each finds dc for the step before.
    carry, inputs = (g, jnp.zeros_like(g)), (steps, dy, tape, jnp.roll(dy, 1, 0))
    (g, da), dsteps = jax.lax.scan(retreat, carry, inputs, reverse=True)
    dc = jnp.concatenate([dsteps.c[1:], over_channels(last, dy[-1])[None]])
    return da, g, dsteps._replace(c=dc)


taped_scan.defvjp(_record, _walk_back)


def _restarted(h: Array, now: Steps) -> Array:
    return h if now.restarts is None else jnp.where(now.restarts, 0, h)


def _outer(by_state: Array, by_channel: Array) -> Array:
    return by_state[..., :, None] * by_channel[..., None, :]
