"""Scans with planted faults, for the tools that should catch them."""

import os
import signal
import time

import jax
import jax.numpy as jnp

from mamba_scan import compute_mamba2_scan, compute_mamba_scan, mamba_step


def dropped_carry(x, a, b, c, delta, d, **options):
    """Forgets its state every 64 steps."""
    ids = jnp.broadcast_to(jnp.arange(x.shape[1]) // 64, x.shape[:2])
    return compute_mamba_scan(x, a, b, c, delta, d, segment_ids=ids, **options)


def wrong_gradient(x, a, *rest):
    return compute_mamba_scan(x, jax.lax.stop_gradient(a), *rest)


def wrong_final_state(*arrays, **options):
    y, state = compute_mamba_scan(*arrays, **options)
    return y, state + 1


def dropped_state_cotangent(*arrays, **options):
    y, state = compute_mamba_scan(*arrays, **options)
    return y, jax.lax.stop_gradient(state)


def float16_output(*arrays):
    return compute_mamba_scan(*arrays).astype("float16")


def bfloat16_state(x, a, b, c, delta, d, z, delta_bias, delta_softplus, **_):
    options = dict(delta_bias=delta_bias, delta_softplus=delta_softplus, implementation="reference")

    def step(h, now):
        x, b, c, delta, z = now
        y, h = mamba_step(h, x, a, b, c, delta, d, z=z, **options)
        return jax.lax.reduce_precision(h, 8, 7), y

    steps = [value.swapaxes(0, 1) for value in (x, b, c, delta, z)]
    state, y = jax.lax.scan(step, jnp.zeros((len(x), *a.shape)), steps)
    return y.swapaxes(0, 1), state


def mamba2_without_limit(*arrays, delta_limit=None, **options):
    return compute_mamba2_scan(*arrays, **options)


def fails_when_long(x, *rest):
    if x.shape[1] > 8:
        raise RuntimeError("too long [/for] | me")
    return compute_mamba_scan(x, *rest)


def interrupted_when_long(x, *rest):
    if x.shape[1] > 8:
        raise KeyboardInterrupt
    return compute_mamba_scan(x, *rest)


def hoards_memory(x, *rest):
    hoard = jnp.cumsum(jnp.broadcast_to(x.ravel()[0], (1 << 20, 1 << 20)), 0)
    return compute_mamba_scan(x, *rest) + 0 * jnp.sort(hoard)[5, 5]


def slow(*arrays):
    y = compute_mamba_scan(*arrays)
    return jax.pure_callback(lambda y: time.sleep(0.02) or y, y, y)


def hangs(*_, **__):
    time.sleep(1000)


def crashes(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)
