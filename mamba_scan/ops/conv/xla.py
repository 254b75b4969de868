"""The convolution as shifted multiplies, which XLA fuses. Its grouped convolution is far slower.

The input at lag j of a step is the one that the step sees j unmasked steps before itself.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, present, zero_where_masked
from mamba_scan.core.documents import previous_steps
from mamba_scan.core.operator import Results, Upstream, gradient_types, per_step
from mamba_scan.core.pool import load_entries, store_entries
from mamba_scan.ops.conv import reference
from mamba_scan.ops.conv.operands import AXES, Mode, Operands, state_or_zero, state_type

_MOST_UNROLLED = 16  # taps; XLA's time to compile their gradient grows much faster than they do


def forward(v: Operands, mode: Mode) -> Results:
    time = v.x.ndim - 2
    if mode.reverse:
        flipped = {name: jnp.flip(value, time) for name, value in per_step(AXES, v).items()}
        results = forward(v._replace(**flipped), replace(mode, reverse=False))
        return results._replace(y=jnp.flip(results.y, time))

    plain = (v.mask is None and v.restarts is None) or 0 in v.x.shape
    if plain:
        y, state = _shifted(v)
    elif v.taps > _MOST_UNROLLED:
        return reference.forward(v, mode)
    else:
        by_lag, state = _followed(v)
        y = reduce(jnp.add, (v.weight[..., -1 - j, None, :] * x for j, x in enumerate(by_lag)))
    if v.bias is not None:
        y = y + v.bias[..., None, :]
    y = zero_where_masked(jax.nn.silu(y) if mode.activation else y, v.mask).astype(v.x.dtype)
    if v.pool is not None and plain:
        return Results(y, pool=v.pool)
    if v.pool is not None:
        # Or XLA would fuse reads of the pool into what follows the write, and so need a copy.
        y, pool, ends = jax.lax.optimization_barrier((y, v.pool, _ends(v, by_lag)))
        return Results(y, pool=store_entries(pool, *ends))
    return Results(y, state.astype(state_type(v).dtype) if mode.final_state else None)


def backward(v: Operands, upstream: Upstream, mode: Mode) -> Operands:
    types = gradient_types(AXES, v)
    mode = replace(mode, final_state=upstream.grad_final_state is not None)

    def results(moving: Arrays) -> Arrays:
        return present(forward(v._replace(**moving), mode))

    # Each batch row gets a gradient of its own for the weights, and all sums are wide.
    wide = {
        name: jnp.broadcast_to(getattr(v, name), kind.shape).astype(v.arithmetic)
        for name, kind in types.items()
    }
    outputs, pull_back = jax.vjp(results, wide)
    (found,) = pull_back(
        {name: getattr(upstream, f"grad_{name}").astype(v.arithmetic) for name in outputs}
    )
    return Operands(**{name: found[name].astype(kind.dtype) for name, kind in types.items()})


def _shifted(v: Operands) -> tuple[Array, Array]:
    """The weighted sums and the final state, for whole rows without padding."""
    length, time = v.x.shape[-2], v.x.ndim - 2
    inputs = jnp.concatenate([state_or_zero(v), v.x.astype(v.arithmetic)], time)

    def add_tap(k: int | Array, total: Array) -> Array:
        tap = jax.lax.dynamic_slice_in_dim(v.weight, k, 1, time)
        return total + tap * jax.lax.dynamic_slice_in_dim(inputs, k, length, time)

    total = jnp.zeros_like(v.x, v.arithmetic)
    if v.taps > _MOST_UNROLLED:
        total = jax.lax.fori_loop(0, v.taps, jax.checkpoint(add_tap), total)
    else:
        for k in range(v.taps):
            total += v.weight[..., k, None, :] * jax.lax.slice_in_dim(
                inputs, k, k + length, 1, time
            )
    return total, jax.lax.slice_in_dim(inputs, length, None, 1, time)


def _followed(v: Operands) -> tuple[list[Array], Array]:
    """The inputs at each lag, and the final state, for rows with flags.

    What a step sees at one lag, the next live step sees at one lag more.
    """
    state, fresh = state_or_zero(v), _fresh(v)
    previous = None if v.mask is None else previous_steps(v.mask)[..., None]
    by_lag = [zero_where_masked(v.x, v.mask).astype(v.arithmetic)]
    for lag in range(1, v.taps):
        first = state[..., -lag, None, :]
        if previous is None:
            inputs = jnp.concatenate([first, by_lag[-1][..., :-1, :]], -2)
        else:
            inputs = jnp.where(previous < 0, first, _at(by_lag[-1], previous))
        if v.restarts is not None:
            inputs = jnp.where(v.restarts[..., None], fresh(lag), inputs)
        by_lag.append(zero_where_masked(inputs, v.mask))

    steps = jax.lax.broadcasted_iota(jnp.int32, v.x.shape[:-1], v.x.ndim - 2)
    last = (steps if v.mask is None else jnp.where(v.mask, steps, -1)).max(-1)[..., None, None]
    window = jnp.concatenate([_at(inputs, last) for inputs in reversed(by_lag)], -2)
    return by_lag, jnp.where(last < 0, state, window[..., 1:, :])


def _at(inputs: Array, steps: Array) -> Array:
    return jnp.take_along_axis(inputs, jnp.maximum(steps, 0), -2, mode="clip")


def _fresh(v: Operands) -> Callable[[int], Array | int]:
    """From a lag to what each step sees there, if it is the first of a sequence."""
    if v.pool is None or v.loads is None:
        return lambda lag: 0
    entries, _ = _named(v.loads, v.pool)
    states = jnp.zeros_like(v.pool, shape=(entries.size, *v.pool.shape[1:]))
    states = load_entries(v.pool, entries, states).astype(v.arithmetic)
    single = v.loads.shape[1] == 1
    places = ((v.loads >= 0) | single).cumsum().reshape(v.loads.shape) - 1
    return lambda lag: states[:, -lag].at[places].get(mode="clip")


def _ends(v: Operands, by_lag: list[Array]) -> tuple[Array, Array]:
    """The entries that sequences end in, and the states that they leave."""
    assert v.pool is not None
    assert v.stores is not None
    entries, steps = _named(v.stores, v.pool)
    rows = [jax.lax.collapse(inputs, 0, 2).at[steps].get(mode="clip") for inputs in by_lag[:-1]]
    return entries, jnp.stack(rows[::-1], 1).astype(v.pool.dtype)


def _named(flags: Array, pool: Array) -> tuple[Array, Array]:
    """The entries in `loads` or `stores`, with -1 among them, and their places in it, flattened.

    Few steps start or end a sequence, so a long call's list is no longer than the pool.
    """
    if flags.shape[1] == 1:
        return flags.ravel(), jnp.arange(flags.size)
    most = jax.core.min_dim(pool.shape[0], flags.size)
    (steps,) = jnp.nonzero(flags.ravel() >= 0, size=most, fill_value=flags.size)
    return flags.ravel().at[steps].get(mode="fill", fill_value=-1), steps
