"""The recurrence as a plain `lax.scan`. Every other back end must agree with it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, zero_where_masked
from mamba_scan.core.operator import Results, time_major
from mamba_scan.core.pool import load_entries, store_entries
from mamba_scan.ops.mamba1.operands import AXES, Mode, Operands, state_or_zero
from mamba_scan.targets.numerics import finite


def forward(v: Operands, mode: Mode) -> Results:
    def advance(carry: tuple[Array, Array | None], now: Arrays) -> tuple[tuple, Array]:
        h, pool = carry
        if "restarts" in now:
            h = jnp.where(now["restarts"][..., None, None], 0, h)
        if pool is not None:
            h = load_entries(pool, now["loads"], h)
        h, y = step(v, mode, h, now)
        return (h, None if pool is None else store_entries(pool, now["stores"], h)), y

    first = state_or_zero(v, v.initial_state), v.pool
    (state, pool), y = jax.lax.scan(advance, first, time_major(AXES, v), reverse=mode.reverse)
    return Results(jnp.moveaxis(y, 0, -2), state if mode.final_state else None, pool)


def step(v: Operands, mode: Mode, h: Array, now: Arrays) -> tuple[Array, Array]:
    """Advances the state `h`, [..., S, D], by the inputs `now`. Only weights are read from `v`."""
    masked = partial(zero_where_masked, mask=now.get("mask"))

    def read(name: str) -> Array:
        return masked(now[name]).astype(h.dtype)

    x, dt = read("x"), read("delta")
    b, c = (_per_channel(read(name), x.shape[-1]) for name in ("b", "c"))
    if v.delta_bias is not None:
        dt = dt + v.delta_bias
    if mode.delta_softplus:
        dt = jax.nn.softplus(dt)
    dt = masked(dt)

    h = jnp.exp(dt[..., None, :] * finite(v.a)) * h + b * (dt * x)[..., None, :]
    y = (c * h).sum(-2)

    if v.d is not None:
        y = y + v.d * x
    if "z" in now:
        y = y * jax.nn.silu(read("z"))
    return h, masked(y).astype(now["x"].dtype)


def _per_channel(grouped: Array, channels: int) -> Array:
    """[..., G, S] as something that broadcasts to [..., S, D]."""
    groups = grouped.shape[-2]
    return grouped.mT if groups == 1 else jnp.repeat(grouped.mT, channels // groups, -1)
