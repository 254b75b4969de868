"""mamba_ssm's Mamba-2 scan."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mamba_scan import compute_mamba2_scan
from mamba_scan.compat._shapes import expect, expect_shapes


def mamba_chunk_scan_combined(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    initial_states: Array | None = None,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """Returns `out`, followed by the final states and then the varlen states if they are asked for.

    Args:
        x, z: `(batch, L, nheads, headdim)`.
        dt: `(batch, L, nheads)`.
        A, dt_bias: `(nheads,)`.
        B, C: `(batch, L, ngroups, dstate)`.
        chunk_size: ignored. It never changed the result, and the kernels choose their own.
        D: `(nheads,)` or `(nheads, headdim)`.
        initial_states: `(batch, nheads, headdim, dstate)`, as the final states are. With
            `cu_seqlens`, that of the first sequence, or one for each.
        seq_idx: integer `(batch, L)`. The state restarts wherever it changes.
        cu_seqlens: `(sequences + 1,)`, where the sequences of a batch of one begin and end. It
            keeps them apart by itself, in place of `seq_idx`.
        return_varlen_states: whether to return each sequence's last state, which takes
            `cu_seqlens`: `(sequences, nheads, headdim, dstate)`.
    """
    expect("x", x, "(batch, L, nheads, headdim)", x.ndim == 4)
    batch, length, heads, head_size = x.shape
    for name, value in (("B", B), ("C", C)):
        fits = value.ndim == 4 and value.shape[:2] == x.shape[:2] and value.shape[3] == B.shape[3]
        divides = fits and value.shape[2] > 0 and heads % value.shape[2] == 0
        expect(
            name, value, f"({batch}, {length}, ngroups, dstate), ngroups dividing {heads}", divides
        )
    expect_shapes(x.shape, z=z)
    expect_shapes(x.shape[:3], dt=dt)
    expect_shapes(x.shape[:2], seq_idx=seq_idx)
    expect_shapes((heads,), A=A, dt_bias=dt_bias)
    if D is not None:
        expect("D", D, f"{(heads,)} or {x.shape[2:]}", D.shape in ((heads,), x.shape[2:]))
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states needs cu_seqlens.")

    slots = None if cu_seqlens is None else _slots(cu_seqlens, x)
    rows, state = batch if cu_seqlens is None else len(cu_seqlens) - 1, None
    if initial_states is not None:
        given = rows if initial_states.shape[:1] == (rows,) else batch
        expect_shapes((given, heads, head_size, B.shape[3]), initial_states=initial_states)
        state = jnp.moveaxis(initial_states, -1, 1).astype(jnp.promote_types(x.dtype, "float32"))
    if slots is not None and (state is None or len(state) != rows):
        pool = jnp.zeros(
            (rows, B.shape[3], heads, head_size), jnp.promote_types(x.dtype, "float32")
        )
        state = pool if state is None else pool.at[:1].set(state)

    wants_states = return_final_states or return_varlen_states
    results = compute_mamba2_scan(
        *(x, A, B, C, dt, D),
        z=z,
        delta_bias=dt_bias,
        delta_softplus=dt_softplus,
        delta_limit=dt_limit,
        initial_state=state,
        return_final_state=wants_states,
        segment_ids=seq_idx if slots is None else None,
        slots=slots,
    )
    if not wants_states:
        return results
    out, states = results[0], jnp.moveaxis(results[1], 1, -1)
    finals = [states if slots is None else states[slots.max(1, initial=0)]]
    return out, *finals * return_final_states, *[states] * return_varlen_states


def _slots(cu_seqlens: Array, x: Array) -> Array:
    """The sequence of each step, or -1 outside them all."""
    expect("x", x, "a batch of one, as there is cu_seqlens", len(x) == 1)
    expect(
        "cu_seqlens", cu_seqlens, "(sequences + 1,)", cu_seqlens.ndim == 1 and len(cu_seqlens) > 1
    )
    if not isinstance(cu_seqlens, jax.core.Tracer):
        edges = [0, *np.asarray(cu_seqlens).tolist(), x.shape[1]]
        if edges != sorted(edges):
            raise ValueError(f"cu_seqlens must ascend, from 0 to at most L = {x.shape[1]}.")
    index = jnp.searchsorted(cu_seqlens, jnp.arange(x.shape[1]), side="right") - 1
    return jnp.where(index < len(cu_seqlens) - 1, index, -1)[None]
