"""What slots cost each operator, on the default device, as ratios from interleaved rounds.

python -m benchmarks.slots [OP ...]
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mamba_scan
from benchmarks.overheads import Sampler, report, timed
from mamba_scan.bench import device_lock
from mamba_scan.core import samples
from mamba_scan.core.operator import Operator
from mamba_scan.ops import OPERATORS

PROMPTS = (20, 2000, 45, 310, 97, 1100, 24, 500)
ROWS, ENTRIES = 16, 1024
PER_STEP = ("x", "b", "c", "delta")


def draw(op: Operator, rows: int, length: int) -> tuple[jax.Array, dict[str, Any]]:
    """The state, and the other arrays."""
    arrays = samples.draw(op, (rows, length, *op.usual_shape[2:]), ["initial_state"])
    return jnp.asarray(arrays.pop("initial_state")), jax.device_put(arrays)


def pool_like(state: jax.Array, entries: int) -> jax.Array:
    return jnp.ones((entries, *state.shape[1:]), state.dtype)


def in_place(function: Callable[..., Any], state: jax.Array, arrays: Any, calls: int) -> Sampler:
    """Each call takes the state that the one before returned."""
    jitted = jax.jit(lambda state, arrays: function(state, **arrays), donate_argnums=0)

    def call() -> jax.Array:
        nonlocal state
        y, state = jitted(state, arrays)
        return y

    return timed(call, calls=calls)


def prefill(op: Operator) -> None:
    def scan(state: jax.Array, **arrays: Any) -> Any:
        function = getattr(mamba_scan, op.functions[0])
        return function(**arrays, initial_state=state, return_final_state=True)

    state, arrays = draw(op, 1, sum(PROMPTS))
    ids = jnp.asarray(np.repeat(np.arange(len(PROMPTS)), PROMPTS)[None])
    pooled = in_place(scan, pool_like(state, len(PROMPTS)), arrays | {"slots": ids}, 1)
    packed = in_place(scan, state, arrays | {"segment_ids": ids}, 1)
    report("segment_ids", packed, {f"{op.name}, {len(PROMPTS)} prompts in a row": pooled})


def decode(op: Operator) -> None:
    step, (state, arrays) = getattr(mamba_scan, op.functions[1]), draw(op, ROWS, 1)
    arrays |= {name: arrays[name][:, 0] for name in PER_STEP if name in arrays}
    pooled = {}
    for entries in (ROWS, ENTRIES):
        slots = jnp.asarray(np.random.default_rng(0).permutation(entries)[:ROWS])
        sampler = in_place(step, pool_like(state, entries), arrays | {"slots": slots}, 20)
        pooled[f"{op.name}, a step of {ROWS} rows in {entries:,} slots"] = sampler
    report("a plain step", in_place(step, state, arrays, 20), pooled)


if __name__ == "__main__":
    print("| this | against | ratio | ms |\n| --- | --- | --- | --- |")
    with device_lock():
        for name in sys.argv[1:] or OPERATORS:
            prefill(OPERATORS[name])
            decode(OPERATORS[name])
