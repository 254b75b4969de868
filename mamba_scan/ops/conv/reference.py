"""The convolution as a plain `lax.scan` of a window. Every other back end must agree with it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, zero_where_masked
from mamba_scan.core.operator import Results, time_major
from mamba_scan.ops.conv.operands import AXES, Mode, Operands, state_or_zero, state_type


def forward(v: Operands, mode: Mode) -> Results:
    def step(carry: tuple[Array, Any], now: Arrays) -> tuple[tuple[Array, Any], Array]:
        (state, pool), mask = carry, now.get("mask")
        if "restarts" in now:
            state = _where(now["restarts"], 0, state)
        if pool is not None:
            state = _where(now["loads"] >= 0, pool[now["loads"]].astype(state.dtype), state)

        window = jnp.concatenate([state, now["x"][..., None, :].astype(state.dtype)], -2)
        y = (v.weight * zero_where_masked(window, mask)).sum(-2)
        if v.bias is not None:
            y = y + v.bias
        if mode.activation:
            y = jax.nn.silu(y)
        state = window[..., 1:, :] if mask is None else _where(mask, window[..., 1:, :], state)

        if pool is not None:
            entries = jnp.where(now["stores"] >= 0, now["stores"], len(pool))
            pool = pool.at[entries].set(state.astype(pool.dtype), mode="drop")
        return (state, pool), zero_where_masked(y, mask).astype(v.x.dtype)

    steps = time_major(AXES, v)
    (state, pool), y = jax.lax.scan(step, (state_or_zero(v), v.pool), steps, reverse=mode.reverse)
    final_state = state.astype(state_type(v).dtype) if mode.final_state and pool is None else None
    return Results(jnp.moveaxis(y, 0, -2), final_state, pool)


def _where(rows: Array, chosen: Array | int, state: Array) -> Array:
    return jnp.where(rows[..., None, None], chosen, state)
