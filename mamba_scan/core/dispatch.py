"""Runs the chosen back end on one device's arrays."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import GRADIENT, Arrays, as_gradients, pick, present
from mamba_scan.core.choice import Explanation
from mamba_scan.core.operator import Mode, Operator, Upstream


def dispatch(op: Operator, choice: Explanation, mode: Mode, arrays: Arrays) -> Arrays:
    """A backward if `arrays` holds `grad_y`, and else a forward."""
    problem, backward = op.problem(pick(op.operands, arrays)), GRADIENT + "y" in arrays
    direction = "backward" if backward else "forward"
    empty = 0 in (problem.batch, problem.length, problem.channels, problem.states)
    kernels = None if empty else op.kernels_for(choice.implementation)

    function: Callable[..., Any] = op.xla_backward if backward else op.xla_forward
    setting: tuple[Any, ...] = ()
    if kernels:
        function = getattr(kernels.load(), direction)
        setting = choice.tiles(direction, problem), choice.device
    elif choice.implementation == "reference":
        function = op.reference

    def run(arrays: Arrays) -> Arrays:
        v = pick(op.operands, arrays)
        if backward:
            upstream = pick(Upstream, arrays)
            if op.chunk and upstream.checkpoints is None:
                none = op.result_types(v, replace(mode, checkpoints=True))["checkpoints"]
                upstream = upstream._replace(
                    checkpoints=jnp.zeros_like(v.x, none.dtype, none.shape)
                )
            return as_gradients(present(function(v, upstream, mode, *setting)))
        results = function(v, mode, *setting)
        return present(results if v.pool is None else results._replace(final_state=None))

    return _with_one_batch_axis(op, run, arrays) if kernels or "pool" in arrays else run(arrays)


def _with_one_batch_axis(op: Operator, run: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
    """The pools of a `vmap` become one pool, and each one's slots move up to their own part."""
    batch = op.batch_shape(arrays["x"])

    def flatten(name: str, value: Array) -> Array:
        lead, rest = value.shape[: len(batch)], value.shape[len(batch) :]
        if name.endswith("pool"):
            return value.reshape(math.prod(lead) * rest[0], *rest[1:])
        if name in ("loads", "stores") and math.prod(batch[:-1]) > 1:
            pools = jnp.arange(math.prod(batch[:-1]), dtype=jnp.int32).reshape(*batch[:-1], 1, 1)
            value = jnp.where(value < 0, value, value + pools * arrays["pool"].shape[len(batch)])
        if math.prod(lead) == 1:
            return value.reshape(1, *rest)
        return jnp.broadcast_to(value, batch + rest).reshape(math.prod(batch), *rest)

    def restore(name: str, value: Array) -> Array:
        pooled = name.endswith("pool")
        return value.reshape(arrays["pool"].shape if pooled else batch + value.shape[1:])

    results = run({name: flatten(name, value) for name, value in arrays.items()})
    return {name: restore(name, value) for name, value in results.items()}
