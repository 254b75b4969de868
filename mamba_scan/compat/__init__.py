"""mamba_ssm's Mamba-1 functions, with its argument names, order and layouts.

There B and C are arrays; the axes are written batch, dim, dstate, L and groups.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan import compute_mamba_scan, mamba_step
from mamba_scan.compat._general import general_scan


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
    _expect("u", u, "(batch, dim, L)", u.ndim == 3)
    batch, dim, length = u.shape
    _expect("A", A, f"(dim, dstate) with dim = {dim}", A.ndim == 2 and len(A) == dim)
    varying = (batch, A.shape[1], length * (2 if jnp.iscomplexobj(A) else 1))
    for name, value in (("B", B), ("C", C)):
        grouped = value.ndim == 4 and value.shape[1] > 0 and dim % value.shape[1] == 0
        shape = value.shape[:1] + value.shape[2:] if grouped else value.shape
        expected = f"{varying}, that with groups as axis 1, or constant {A.shape}"
        _expect(name, value, expected, shape in (varying, A.shape))
    _expect_shapes(u.shape, delta=delta, z=z)
    _expect_shapes((dim,), D=D, delta_bias=delta_bias)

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


@partial(jax.jit, static_argnames="dt_softplus")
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
) -> tuple[Array, Array]:
    """One step. Returns `(out, new_state)`, since a JAX array cannot be changed in place.

    Args:
        state: `(batch, dim, dstate)`. The new one has the same type.
        x, dt, z: `(batch, dim)`.
        A: `(dim, dstate)`, real.
        B, C: `(batch, dstate)` or `(batch, groups, dstate)`.
        D, dt_bias: `(dim,)`.
    """
    _expect(
        "state", state, "(batch, dim, dstate); Mamba-2's heads are not supported", state.ndim == 3
    )
    _expect_shapes(state.shape[:2], x=x, dt=dt, z=z)
    _expect_shapes(state.shape[1:], A=A)
    out, new_state = mamba_step(
        state.mT, x, A.T, B, C, dt, D, z=z, delta_bias=dt_bias, delta_softplus=dt_softplus
    )
    return out, new_state.mT.astype(state.dtype)


def _expect(name: str, value: Array, expected: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"{name} has shape {value.shape}; expected {expected}.")


def _expect_shapes(shape: tuple[int, ...], **arrays: Array | None) -> None:
    for name, value in arrays.items():
        if value is not None:
            _expect(name, value, str(shape), value.shape == shape)
