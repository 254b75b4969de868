"""The two functions of the causal-conv1d package."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mamba_scan import causal_conv1d
from mamba_scan.compat._shapes import expect, expect_shapes
from mamba_scan.core.checks import check_type
from mamba_scan.core.documents import narrowed_ids
from mamba_scan.core.pool import load_entries, store_entries
from mamba_scan.core.slots import as_flags, check_slots


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    seq_idx: Array | None = None,
    initial_states: Array | None = None,
    return_final_states: bool = False,
    final_states_out: Array | None = None,
    activation: str | None = None,
) -> Any:
    """Returns `out`, or `(out, final_states)`. Any width will do, and `seq_idx` with states.

    Args:
        x: `(batch, dim, L)`.
        weight: `(dim, width)`.
        bias: `(dim,)`.
        seq_idx: integer `(batch, L)`, the documents. A negative id is padding; its `out` is zero.
        initial_states: `(batch, dim, width - 1)`.
        final_states_out: likewise. It cannot be written to, and only gives the result its type.
        activation: `None`, or `"silu"` or `"swish"`, which are the same.
    """
    expect("x", x, "(batch, dim, L)", x.ndim == 3)
    batch, dim, length = x.shape
    _check_weights(dim, weight, bias)
    expect_shapes((batch, length), seq_idx=seq_idx)
    states = (batch, dim, weight.shape[1] - 1)
    expect_shapes(states, initial_states=initial_states, final_states_out=final_states_out)
    mask = None if seq_idx is None else seq_idx >= 0
    ids = narrowed_ids(seq_idx) if isinstance(seq_idx, np.ndarray) else seq_idx
    out, final = _convolve(x, weight, bias, initial_states, ids, mask, _named(activation))
    if not return_final_states:
        return out
    return out, final if final_states_out is None else final.astype(final_states_out.dtype)


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Array | None = None,
    conv_state_indices: Array | None = None,
) -> tuple[Array, Array]:
    """Returns `(out, new_conv_state)`, since a JAX array cannot be changed in place.

    Args:
        x: `(batch, dim)`, or `(batch, dim, L)` for several steps.
        conv_state: `(batch, dim, state_len)`, with `state_len` at least `width - 1`.
        weight, bias, activation: as for `causal_conv1d_fn`.
        cache_seqlens: integer `(batch,)`. The state is then a ring, and `x` is written to it from
            index `cache_seqlens % state_len`.
        conv_state_indices: integer `(batch,)`. `conv_state` then has any number of entries, and
            each row advances the one that it names. A negative index is padding; its `out` is zero.
    """
    expect("x", x, "(batch, dim) or (batch, dim, L)", x.ndim in (2, 3))
    (batch, dim), entries = x.shape[:2], conv_state_indices
    _check_weights(dim, weight, bias)
    check_type("conv_state", conv_state)
    kept, shape = weight.shape[1] - 1, conv_state.shape
    fits = len(shape) == 3 and shape[1] == dim and shape[2] >= kept
    expected = f"({batch if entries is None else 'entries'}, {dim}, at least {kept})"
    expect("conv_state", conv_state, expected, fits and (entries is not None or shape[0] == batch))
    expect_shapes((batch,), cache_seqlens=cache_seqlens, conv_state_indices=entries)
    if entries is not None:
        entries = check_slots(entries, None, shape[0], step=True)
    return _update(x, conv_state, weight, bias, cache_seqlens, entries, _named(activation))


def _check_weights(dim: int, weight: Array, bias: Array | None) -> None:
    fits = weight.ndim == 2 and weight.shape[0] == dim and weight.shape[1] > 0
    expect("weight", weight, f"(dim, width) with dim = {dim}", fits)
    expect_shapes((dim,), bias=bias)


def _named(activation: str | None) -> str | None:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}; expected None, 'silu' or 'swish'.")
    return activation and "silu"


@partial(jax.jit, static_argnums=6)
def _convolve(
    x: Array, weight: Array, bias: Any, state: Any, ids: Any, mask: Any, activation: Any
) -> tuple[Array, Array]:
    out, final = causal_conv1d(
        x.mT,
        weight.T,
        bias,
        activation=activation,
        initial_state=None if state is None else state.mT,
        return_final_state=True,
        segment_ids=ids,
        mask=mask,
    )
    return out.mT, final.mT


@partial(jax.jit, static_argnums=6)
def _update(
    x: Array, state: Array, weight: Array, bias: Any, offsets: Any, entries: Any, activation: Any
) -> tuple[Array, Array]:
    steps, size = x if x.ndim == 3 else x[..., None], state.shape[2]

    def turned(rows: Array, by: int, sign: int) -> Array:
        """From the ring's order to that of time, or back."""
        if offsets is None or size == 0:
            return rows
        places = jnp.arange(size)[None] + sign * (offsets[:, None] % size + by).astype("int32")
        return jnp.take_along_axis(rows, places[:, None] % size, 2)

    def advance(rows: Array) -> tuple[Array, Array]:
        rows, count = turned(rows, 0, 1), steps.shape[2]
        recent = rows[..., size - (weight.shape[1] - 1) :]
        out, _ = _convolve(steps, weight, bias, recent, None, None, activation)
        rows = jnp.concatenate([rows, steps.astype(rows.dtype)], 2)[..., count:]
        return out, turned(rows, count % max(size, 1), -1)

    if entries is None:
        out, state = advance(state)
        return out.reshape(x.shape), state
    flags, invalid = as_flags(entries[:, None], None, len(state), reverse=False)
    entries, rows = flags["loads"][:, 0], jnp.zeros((len(x), *state.shape[1:]), state.dtype)
    out, rows = advance(load_entries(state, entries, rows) if len(state) else rows)
    out = jnp.where(invalid[..., None], jnp.nan, jnp.where(flags["mask"][..., None], out, 0))
    out, rows, state = jax.lax.optimization_barrier((out, rows, state))  # read all, then write
    return out.reshape(x.shape), store_entries(state, entries, rows)
