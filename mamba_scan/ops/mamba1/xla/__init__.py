"""The `"xla"` back end: plain JAX, a chunk at a time.

JAX can differentiate both directions again, so this is also where forward-mode and higher
derivatives of the kernels come from.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, present, zero_where_masked
from mamba_scan.core.chunks import Checkpoints, walk
from mamba_scan.core.operator import Results, Upstream, gradient_types, per_step
from mamba_scan.ops.mamba1 import reference
from mamba_scan.ops.mamba1.operands import (
    AXES,
    CHUNK,
    WEIGHTS,
    Mode,
    Operands,
    state_or_zero,
    step_size,
)
from mamba_scan.ops.mamba1.xla import recurrence
from mamba_scan.ops.mamba1.xla.recurrence import State, Steps, in_bands, joined
from mamba_scan.targets.numerics import finite

Carry = tuple[State, Arrays]

# With so few values, the steps of a chunk take less time than cutting it out would.
_TINY_STATE = 512


def forward(v: Operands, mode: Mode) -> Results:
    if v.a.shape[-2] == 1 and v.x.shape[-2] in range(CHUNK) and not mode.checkpoints:
        return reference.forward(v, mode)  # with no sum over states, XLA fuses that best
    initial = State(state_or_zero(v, v.initial_state), v.pool)
    tiny = not jax.export.is_symbolic_dim(initial.h.size) and initial.h.size < _TINY_STATE
    if tiny and not mode.checkpoints:
        y, state = _scan_chunk(recurrence.scan, v, initial, mode)
        return Results(y, state.h if mode.final_state else None, state.pool)
    checkpoints = _checkpoints(v, mode)

    def advance(carry: tuple[State, Array | None], place: Array, steps: Arrays) -> tuple:
        state, saved = carry
        saved = None if saved is None else checkpoints.save(saved, place, state.h)
        y, state = _scan_chunk(recurrence.scan, v._replace(**steps), state, mode)
        return (state, saved), {"y": y}

    first = initial, checkpoints.empty() if mode.checkpoints else None
    (state, saved), outputs = walk(
        advance, first, per_step(AXES, v), {"y": v.x}, v.x.ndim - 2, CHUNK, mode.reverse
    )
    saved = None if saved is None else checkpoints.trim(saved)
    return Results(outputs["y"], state.h if mode.final_state else None, state.pool, saved)


def backward(v: Operands, upstream: Upstream, mode: Mode) -> Operands:
    assert upstream.checkpoints is not None
    types, entering = gradient_types(AXES, v), _checkpoints(v, mode).reader(upstream.checkpoints)
    weights = {
        name: jnp.broadcast_to(value, types[name].shape)
        for name, value in present(v).items()
        if name in WEIGHTS
    }
    step_types = {name: kind for name, kind in types.items() if name in per_step(AXES, v)}

    def retreat(carry: Carry, place: Array, steps: Arrays) -> tuple[Carry, Arrays]:
        def replay(moving: Arrays, state: State) -> tuple[Array, State]:
            return _scan_chunk(recurrence.taped_scan, v._replace(**steps | moving), state, mode)

        (dstate, sums), dy = carry, steps.pop("grad_y")
        moving = {name: steps[name].astype(kind.dtype) for name, kind in step_types.items()}
        _, pull_back = jax.vjp(replay, moving | weights, State(entering(place), v.pool))
        found, dstate = pull_back((dy, dstate))
        return (dstate, {name: sums[name] + found[name] for name in sums}), found

    dlast = State(state_or_zero(v, upstream.grad_final_state), upstream.grad_pool)
    last = dlast, jax.tree.map(jnp.zeros_like, weights)
    inputs = per_step(AXES, v) | {"grad_y": upstream.grad_y}
    (dinitial, dweights), dsteps = walk(
        retreat, last, inputs, step_types, v.x.ndim - 2, CHUNK, not mode.reverse
    )
    gradients = dweights | dsteps | {"initial_state": dinitial.h, "pool": dinitial.pool}
    return Operands(**{name: gradients[name] for name in types})


def _checkpoints(v: Operands, mode: Mode) -> Checkpoints:
    initial = state_or_zero(v, v.initial_state)
    return Checkpoints(initial, v.x.ndim - 2, v.x.shape[-2], CHUNK, mode.reverse)


def _scan_chunk(
    scan: recurrence.Scan, v: Operands, state: State, mode: Mode
) -> tuple[Array, State]:
    """`y` and the last state. All but the recurrence itself takes the whole chunk at once."""
    time, bands = v.x.ndim - 2, v.bands

    def read(value: Array) -> Array:
        return zero_where_masked(value, v.mask).astype(v.a.dtype)

    def in_order(value: Array) -> Array:
        return jnp.flip(value, 0) if mode.reverse else value

    x, dt = read(v.x), step_size(v, mode)
    b, c = (jnp.repeat(read(w), bands // w.shape[-2], -2) for w in (v.b, v.c))
    restarts = None if v.restarts is None else v.restarts[..., None, None]
    steps = Steps(dt, dt * x, b, c, restarts, v.loads, v.stores)
    steps = jax.tree.map(lambda value: in_order(jnp.moveaxis(value, time, 0)), steps)

    state, y = _by_band(scan, finite(v.a), state, steps)

    y = jnp.moveaxis(in_order(y), 0, time)
    if v.d is not None:
        y = y + v.d[..., None, :] * x
    if v.z is not None:
        y = y * jax.nn.silu(read(v.z))
    return zero_where_masked(y, v.mask).astype(v.x.dtype), state


def _by_band(scan: recurrence.Scan, a: Array, state: State, steps: Steps) -> tuple[State, Array]:
    """Runs `scan` with bands as one more batch axis, unless there is one: that would slow XLA."""
    bands = steps.b.shape[-2]
    if bands == 1:
        return scan(a, state, steps._replace(b=steps.b.squeeze(-2), c=steps.c.squeeze(-2)))

    def split(value: Array) -> Array:
        return value.reshape(*value.shape[:-1], bands, value.shape[-1] // bands)

    restarts = None if steps.restarts is None else steps.restarts[..., None]
    banded = steps._replace(dt=split(steps.dt), drive=split(steps.drive), restarts=restarts)
    last, y = scan(in_bands(a, bands), state._replace(h=in_bands(state.h, bands)), banded)
    return last._replace(h=joined(last.h)), y.reshape(steps.dt.shape)
