"""Other Mamba-2 scans, as sides of `python -m mamba_scan bench --op mamba2`.

For example, `--before benchmarks.mamba2_peers:chunk_loop`. The benchmark checks every side against
float64 before it times it.
"""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.peers import gated, step_size
from benchmarks.torch_side import TorchSide

NAMES = ("chunk_loop", "jax_linear_attention", "transformers", "mamba_ssm")


def chunk_loop(
    x: Array,
    a: Array,
    b: Array,
    c: Array,
    delta: Array,
    d: Array,
    z: Array | None = None,
    **dt: Any,
) -> Array:
    """The fastest plain JAX that we know on a CPU: one group, and all heads in one product."""
    batch, length, heads, head_size = x.shape
    size, states = 64, b.shape[-1]

    @jax.checkpoint
    def chunk(state: Array, now: list[Array]) -> tuple[Array, Array]:
        x, b, c, dt = (value.astype(jnp.float32) for value in now)
        elapsed, drive = jnp.cumsum(dt * a, 0), dt[..., None] * x
        gaps = elapsed.T[:, :, None] - elapsed.T[:, None, :]
        mixing = (c @ b.T) * jnp.exp(jnp.where(jnp.tri(size, dtype=bool), gaps, -jnp.inf))
        carried = jnp.exp(elapsed)[..., None] * (c @ state.reshape(states, -1)).reshape(x.shape)
        y = jnp.einsum("hti,ihp->thp", mixing, drive) + carried + d[:, None] * x
        remaining = jnp.exp(elapsed[-1] - elapsed)[..., None] * drive
        added = (b.T @ remaining.reshape(size, -1)).reshape(state.shape)
        return jnp.exp(elapsed[-1])[:, None] * state + added, y

    def row(*arrays: Array) -> Array:
        padded = (jnp.pad(v, [(0, -length % size)] + [(0, 0)] * (v.ndim - 1)) for v in arrays)
        chunks = [value.reshape(-1, size, *value.shape[1:]) for value in padded]
        _, y = jax.lax.scan(chunk, jnp.zeros((states, heads, head_size)), chunks)
        return y.reshape(-1, heads, head_size)[:length]

    arrays = x, b, c, step_size(delta, **dt)
    y = row(*(value[0] for value in arrays))[None] if batch == 1 else jax.vmap(row)(*arrays)
    return gated(y, z, x)


def plain_step(
    state: Array, x: Array, a: Array, b: Array, c: Array, delta: Array, d: Array
) -> tuple[Array, Array]:
    """For the mode "step"."""
    drive = (delta[..., None] * x)[:, None]
    state = jnp.exp(delta * a)[:, None, :, None] * state + b[..., None, None] * drive
    return (jnp.einsum("bs,bshp->bhp", c, state) + d[:, None] * x).astype(x.dtype), state


def jax_linear_attention(
    x: Array,
    a: Array,
    b: Array,
    c: Array,
    delta: Array,
    d: Array,
    z: Array | None = None,
    **dt: Any,
) -> Array:
    from jla.layers.ssm import mamba2_ssd

    b, c = (value if value.ndim == 4 else value[:, :, None] for value in (b, c))
    y, _ = mamba2_ssd(x, step_size(delta, **dt), a, b, c, d=d, grouped_key_grads=True)
    return gated(y, z, x)


def _torch_side(module: str, function: str, chunk_size: int) -> TorchSide:
    """Of a function with the arguments of `mamba_chunk_scan_combined`."""

    def scan(x: Any, a: Any, b: Any, c: Any, delta: Any, d: Any, **options: Any) -> Any:
        renamed = {name.replace("delta", "dt"): value for name, value in options.items()}
        b, c = (value if value.ndim == 4 else value[:, :, None] for value in (b, c))
        run = getattr(importlib.import_module(module), function)
        return run(x, delta, a, b, c, chunk_size, d, **renamed)

    return TorchSide(scan, transposed=())


# Where mamba_ssm is not installed, this is transformers' own PyTorch. It has no gate.
transformers = _torch_side("transformers.models.mamba2.modeling_mamba2", "mamba2_chunk_scan", 64)
mamba_ssm = _torch_side("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined", 256)
