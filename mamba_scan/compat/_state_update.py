"""mamba_ssm's decoding step, for Mamba-1 and Mamba-2."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan import mamba2_step, mamba_step
from mamba_scan.compat._shapes import expect, expect_shapes
from mamba_scan.core.slots import check_slots


def selective_state_update(
    state: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Array | None = None,
) -> tuple[Array, Array]:
    """One step. Returns `(out, new_state)`, since a JAX array cannot be changed in place.

    With heads, `dim` below stands for the two axes `nheads, headdim`. Mamba-2 repeats its `dt`,
    `A`, `D` and `dt_bias` along `headdim` and `dstate`. It is faster to leave those axes out.

    Args:
        state: `(batch, dim, dstate)`. The new one has the same type.
        x, dt, z: `(batch, dim)`.
        A: `(dim, dstate)`, real.
        B, C: `(batch, dstate)` or `(batch, groups, dstate)`.
        D, dt_bias: `(dim,)`.
        state_batch_indices: integer `(batch,)`. `state` then has any number of entries, and each
            row advances the one that it names. A negative index is padding, and its `out` is zero.
    """
    expected = "(batch, dim, dstate) or (batch, nheads, headdim, dstate)"
    expect("state", state, expected, state.ndim in (3, 4))
    entries = state_batch_indices
    if entries is not None:
        expect("state_batch_indices", entries, "(batch,)", entries.ndim == 1)
        entries = check_slots(entries, None, len(state), step=True)
    batch, dim = len(state if entries is None else entries), state.shape[1:-1]
    by_head = len(dim) == 2 and A.ndim == 1
    expect_shapes((batch, *dim), x=x, z=z)
    expect_shapes((batch, dim[0]) if by_head else x.shape, dt=dt)
    expect_shapes(dim[:1] if by_head else state.shape[1:], A=A)
    if len(dim) == 2:
        expect_shapes(dim[:1] if by_head else dim, dt_bias=dt_bias)
        expect_shapes(dim[:1] if D is not None and by_head and D.ndim == 1 else dim, D=D)
    return _update(state, entries, (x, dt, A, B, C, D, z, dt_bias), dt_softplus)


@partial(jax.jit, static_argnums=3)
def _update(
    state: Array, entries: Array | None, arrays: tuple[Any, ...], softplus: bool
) -> tuple[Array, Array]:
    if entries is None:
        return _step(state, None, softplus, *arrays)
    # Only the named entries are brought to our layout, as a small pool. Its slots are invalid
    # wherever the indices are.
    named, rows = (entries >= 0) & (entries < len(state)), len(entries)
    first_use = (entries[:, None] == entries).argmax(1) if rows else entries
    slots = jnp.where(named, first_use, jnp.where(entries < 0, -1, rows))
    small = state.at[entries].get(mode="clip").astype(jnp.promote_types(state.dtype, "float32"))
    out, small = _step(small, slots, softplus, *arrays)
    places = jnp.where(named, entries.astype("int32"), len(state))
    return out, state.at[places].set(small.astype(state.dtype), mode="drop")


def _step(state: Array, slots: Array | None, softplus: bool, *arrays: Any) -> tuple[Array, Array]:
    x, dt, A, B, C, D, z, dt_bias = arrays
    ours, step = jnp.moveaxis(state, -1, 1), mamba2_step
    shape, out_shape = ours.shape, x.shape
    if A.ndim > 1:
        step, A = mamba_step, jax.lax.collapse(A, 0, -1).T  # type: ignore[assignment]
    if state.ndim == 4 and step is not mamba2_step:
        ours, x, dt, D, z, dt_bias = jax.tree.map(
            lambda value: jax.lax.collapse(value, value.ndim - 2), (ours, x, dt, D, z, dt_bias)
        )
    out, new = step(
        ours, x, A, B, C, dt, D, z=z, delta_bias=dt_bias, delta_softplus=softplus, slots=slots
    )
    return out.reshape(out_shape), jnp.moveaxis(new.reshape(shape), 1, -1).astype(state.dtype)
