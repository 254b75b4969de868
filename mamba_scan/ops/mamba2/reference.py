"""The recurrence as a plain `lax.scan`. Every other back end must agree with it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, zero_where_masked
from mamba_scan.core.operator import Results, time_major
from mamba_scan.core.pool import load_entries, store_entries
from mamba_scan.ops.mamba2.operands import AXES, Mode, Operands, state_or_zero

Carry = tuple[Array, Array | None]
"""The state, [..., S, H, P], and any pool."""


def forward(v: Operands, mode: Mode) -> Results:
    steps = time_major(AXES, v)
    first = state_or_zero(v, v.initial_state), v.pool
    (state, pool), y = jax.lax.scan(partial(step, v.d), first, steps, reverse=mode.reverse)
    wanted = mode.final_state and pool is None
    return Results(jnp.moveaxis(y, 0, -3), state if wanted else None, pool)


def step(d: Array | None, carry: Carry, now: Arrays) -> tuple[Carry, Array]:
    h, pool = carry

    def read(name: str) -> Array:
        return zero_where_masked(now[name], now.get("mask")).astype(h.dtype)

    x, dt, decay = read("x"), now["dt"], jnp.exp(now["log_decay"])
    b, c = _per_head(read("b"), x.shape[-2]), read("c")
    if "restarts" in now:
        h = zero_where_masked(h, ~now["restarts"])
    if pool is not None:
        h = load_entries(pool, now["loads"], h)

    h = decay[..., None, :, None] * h + b * (dt[..., None] * x)[..., None, :, :]
    groups = c.shape[-2]
    by_group = h.reshape(*h.shape[:-2], groups, x.shape[-2] // groups, x.shape[-1])
    y = jnp.einsum("...gs,...sghp->...ghp", c, by_group, precision="highest").reshape(x.shape)

    if pool is not None:
        pool = store_entries(pool, now["stores"], h)
    if d is not None:
        y = y + d * x
    if "z" in now:
        y = y * jax.nn.silu(read("z"))
    return (h, pool), zero_where_masked(y, now.get("mask")).astype(now["x"].dtype)


def _per_head(grouped: Array, heads: int) -> Array:
    """[..., G, S] as something that broadcasts to [..., S, H, P]."""
    groups = grouped.shape[-2]
    return (grouped.mT if groups == 1 else jnp.repeat(grouped.mT, heads // groups, -1))[..., None]
