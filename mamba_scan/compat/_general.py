"""The forms of mamba_ssm's scan that the kernels do not take: constant B or C, and a complex A."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.ops.mamba1.operands import CHUNK


def general_scan(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None,
    z: Array | None,
    delta_bias: Array | None,
    softplus: bool,
) -> tuple[Array, Array]:
    """`out` and the last state. A gradient keeps one state a chunk."""
    batch, dim, length = u.shape
    real = jnp.promote_types(u.dtype, jnp.float32)
    x, dt = u.astype(real), delta.astype(real)
    if delta_bias is not None:
        dt += delta_bias[:, None]
    if softplus:
        dt = jax.nn.softplus(dt)

    def by_chunk(value: Array) -> Array:
        # Filled out with steps of dt = 0, which leave the state alone.
        steps = jnp.moveaxis(value, -1, 0)
        steps = jnp.pad(steps, [(0, -length % CHUNK)] + [(0, 0)] * (value.ndim - 1))
        return steps.reshape(len(steps) // CHUNK, CHUNK, *steps.shape[1:])

    def varying(value: Array) -> Array | None:
        if value.ndim == 2:
            return None
        value = (value if value.ndim == 4 else value[:, None]).astype(real)
        return by_chunk(value[..., ::2] + 1j * value[..., 1::2] if jnp.iscomplexobj(A) else value)

    def step(h: Array, now: Any) -> tuple[Array, Array]:
        x, dt, *projections = now
        b, c = (
            constant if value is None else jnp.repeat(value, dim // value.shape[1], 1)
            for constant, value in zip((B, C), projections, strict=True)
        )
        h = jnp.exp(dt[..., None] * A) * h + (dt * x)[..., None] * b
        return h, (h * c).sum(-1)

    state, y = jax.lax.scan(
        jax.checkpoint(partial(jax.lax.scan, step)),
        jnp.zeros((batch, *A.shape), jnp.result_type(real, A, B)),
        (by_chunk(x), by_chunk(dt), varying(B), varying(C)),
    )
    y = jnp.moveaxis(y.reshape(len(y) * CHUNK, batch, dim)[:length], 0, -1)
    if jnp.iscomplexobj(y):
        y = 2 * y.real  # each state stands for a conjugate pair
    if D is not None:
        y += D[:, None] * x
    if z is not None:
        y *= jax.nn.silu(z.astype(real))
    return y.astype(u.dtype), state
