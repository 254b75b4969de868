"""Other selective scans, as sides: `python -m mamba_scan bench --before benchmarks.peers:lax_scan`.

The benchmark checks every side against float64 before it times it.
"""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.torch_side import TorchSide

_PACKAGES = {
    "lax_scan": "jax",
    "associative_scan": "jax",
    "jax_linear_attention": "jla",
    "ejkernel": "ejkernel",
    "mambapy": "mambapy",
    "mamba_ssm": "mamba_ssm",
}
NAMES = tuple(_PACKAGES)


def installed() -> list[str]:
    return [name for name, package in _PACKAGES.items() if importlib.util.find_spec(package)]


def step_size(delta: Array, delta_bias: Array | None = None, delta_softplus: bool = False) -> Array:
    dt = delta.astype(jnp.float32) if delta_bias is None else delta + delta_bias
    return jax.nn.softplus(dt) if delta_softplus else dt


def gated(y: Array, z: Array | None, like: Array) -> Array:
    return (y if z is None else y * jax.nn.silu(z.astype(y.dtype))).astype(like.dtype)


def lax_scan(
    x: Array,
    a: Array,
    b: Array,
    c: Array,
    delta: Array,
    d: Array,
    z: Array | None = None,
    **dt: Any,
) -> Array:
    def step(h: Array, now: tuple[Array, ...]) -> tuple[Array, Array]:
        u, b, c, dt = now
        h = jnp.exp(dt[:, None] * a) * h + b[:, :, None] * (dt * u)[:, None]
        return h, (h * c[:, :, None]).sum(1)

    u, delta = x.astype(jnp.float32), step_size(delta, **dt)
    steps = tuple(value.swapaxes(0, 1) for value in (u, b, c, delta))
    _, y = jax.lax.scan(step, jnp.zeros((len(x), *a.shape)), steps)
    return gated(y.swapaxes(0, 1) + d * u, z, x)


def associative_scan(
    x: Array,
    a: Array,
    b: Array,
    c: Array,
    delta: Array,
    d: Array,
    z: Array | None = None,
    **dt: Any,
) -> Array:
    def join(early: tuple[Array, Array], late: tuple[Array, Array]) -> tuple[Array, Array]:
        return early[0] * late[0], late[0] * early[1] + late[1]

    u, delta = x.astype(jnp.float32), step_size(delta, **dt)
    steps = jnp.exp(delta[:, :, None] * a), b[..., None] * (delta * u)[:, :, None]
    _, h = jax.lax.associative_scan(join, steps, axis=1)
    return gated((h * c[..., None]).sum(2) + d * u, z, x)


def plain_step(
    state: Array, x: Array, a: Array, b: Array, c: Array, delta: Array, d: Array
) -> tuple[Array, Array]:
    """For the mode "step"."""
    state = jnp.exp(delta[:, None] * a) * state + b[:, :, None] * (delta * x)[:, None]
    return ((state * c[:, :, None]).sum(1) + d * x).astype(x.dtype), state


def jax_linear_attention(
    x: Array,
    a: Array,
    b: Array,
    c: Array,
    delta: Array,
    d: Array,
    z: Array | None = None,
    delta_bias: Array | None = None,
    delta_softplus: bool = False,
) -> Array:
    from jla.ops import linear_attention

    options = {"d": d, "z": z, "dt_bias": delta_bias, "dt_softplus": delta_softplus}
    return linear_attention("mamba1", c, b, x, dt=delta, a=a.T, **options)[0]


def ejkernel(
    x: Array,
    a: Array,
    b: Array,
    c: Array,
    delta: Array,
    d: Array,
    z: Array | None = None,
    **dt: Any,
) -> Array:
    from ejkernel.modules.operations import state_space_v1

    return state_space_v1(x, a.T, b, c, d, step_size(delta, **dt), gate=z)[0]


def _mambapy(x: Any, a: Any, b: Any, c: Any, delta: Any, d: Any) -> Any:
    from mambapy.mamba import MambaBlock

    return MambaBlock.selective_scan(None, x.float(), delta.float(), a, b.float(), c.float(), d)


def _mamba_ssm(x: Any, a: Any, b: Any, c: Any, delta: Any, d: Any, **options: Any) -> Any:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    return selective_scan_fn(x, delta, a, b, c, d, **options)


mambapy = TorchSide(_mambapy, transposed=("a",))
mamba_ssm = TorchSide(_mamba_ssm, transposed=("x", "a", "b", "c", "delta", "z", "y"))
