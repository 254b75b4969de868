"""mamba_ssm's Mamba-1 scan."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan import compute_mamba_scan
from mamba_scan.compat._general import general_scan
from mamba_scan.compat._shapes import expect, expect_shapes


@partial(jax.jit, static_argnames=("delta_softplus", "return_last_state"))
def selective_scan_fn(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Returns `out`, or `(out, last_state)` with the state as `(batch, dim, dstate)`.

    Args:
        u, delta, z: `(batch, dim, L)`.
        A: `(dim, dstate)`, real or complex.
        B, C: `(batch, dstate, L)` or `(batch, groups, dstate, L)`, or constant `(dim, dstate)`.
            With a complex `A`, the first two have real and imaginary parts interleaved along 2L.
        D, delta_bias: `(dim,)`.

    A real `A` with `B` and `C` that depend on the input runs the kernels, and the rest runs as XLA.
    """
    expect("u", u, "(batch, dim, L)", u.ndim == 3)
    batch, dim, length = u.shape
    expect("A", A, f"(dim, dstate) with dim = {dim}", A.ndim == 2 and len(A) == dim)
    varying = (batch, A.shape[1], length * (2 if jnp.iscomplexobj(A) else 1))
    for name, value in (("B", B), ("C", C)):
        grouped = value.ndim == 4 and value.shape[1] > 0 and dim % value.shape[1] == 0
        shape = value.shape[:1] + value.shape[2:] if grouped else value.shape
        expected = f"{varying}, that with groups as axis 1, or constant {A.shape}"
        expect(name, value, expected, shape in (varying, A.shape))
    expect_shapes(u.shape, delta=delta, z=z)
    expect_shapes((dim,), D=D, delta_bias=delta_bias)

    if jnp.iscomplexobj(A) or 2 in (B.ndim, C.ndim):
        out, state = general_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
        return (out, state) if return_last_state else out
    results = compute_mamba_scan(
        u.mT,
        A.T,
        jnp.moveaxis(B, -1, 1),
        jnp.moveaxis(C, -1, 1),
        delta.mT,
        D,
        z=None if z is None else z.mT,
        delta_bias=delta_bias,
        delta_softplus=delta_softplus,
        return_final_state=return_last_state,
    )
    return jax.tree.map(jnp.matrix_transpose, results)
