"""Calls with slots, for any operator, and their truth: a call with a row for each sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mamba_scan
from mamba_scan.core import samples
from tests.support import cases

ROWS, ENTRIES = 3, 24

_truths = {}  # compiled programs, which outlast the clearing of JAX's caches between back ends


def chunk_of(op):
    return op.chunk or 32


def draw(op, length=None, options=None, dtype="float32", rows=ROWS):
    """The arrays of a call, the pool among them, and its switches. By default, three chunks."""
    shape = (rows, length or 2 * chunk_of(op) + 11, *op.ragged_shape[2:])
    options = {*(op.options if options is None else options), "initial_state"}
    arrays, switches = samples.arrays_and_switches(samples.draw(op, shape, options, dtype))
    state = arrays["initial_state"]
    pool = np.random.default_rng(3).standard_normal((ENTRIES, *state.shape[1:]))
    return arrays | {"initial_state": pool.astype(state.dtype)}, tuple(switches.items())


def by_step(arrays):
    steps = arrays["x"].shape[:2]
    return {name: value for name, value in arrays.items() if value.shape[:2] == steps}


def at(arrays, *index):
    return arrays | {name: value[index] for name, value in by_step(arrays).items()}


def scan(op, switches, implementation, arrays, slots):
    function = getattr(mamba_scan, op.functions[0])
    choices = {"implementation": implementation, "return_final_state": True}
    return function(**arrays, **dict(switches), slots=slots, **choices)


def step(op, switches, implementation, arrays, slots):
    arrays = dict(arrays)
    function, pool = getattr(mamba_scan, op.functions[1]), arrays.pop("initial_state")
    return function(pool, **arrays, **dict(switches), slots=slots, implementation=implementation)


def separately(op, switches, implementation, arrays, slots):
    """Row `n` of this call is the sequence that names entry `n`, with all other steps masked."""
    own = slots == jnp.arange(len(arrays["initial_state"]))[:, None, None]
    rows, mask = own.any(2).argmax(1), own.any(1)
    y, pool = scan(op, switches, implementation, at(arrays, rows) | {"mask": mask}, None)
    return jnp.zeros_like(arrays["x"]).at[rows].add(y), pool


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def solve(function, op, switches, implementation, arrays, slots):
    """The results, and the gradient of every array."""
    run = functools.partial(function, op, switches, implementation, slots=slots)
    (y, pool), pull_back = jax.vjp(run, arrays)
    rng = np.random.default_rng(1)
    # Whole numbers, which every type holds.
    (gradients,) = pull_back(tuple(rng.integers(-3, 4, v.shape).astype(v.dtype) for v in (y, pool)))
    return {"y": y, "final_state": pool} | {"d" + name: g for name, g in gradients.items()}


def expected(op, switches, arrays, slots):
    with jax.enable_x64():
        wide = {name: value.astype("float64") for name, value in arrays.items()}
        key = op, switches, *((name, value.shape) for name, value in wide.items())
        if key not in _truths:
            _truths[key] = solve.lower(separately, op, switches, "reference", wide, slots).compile()
        return jax.device_get(_truths[key](wide, slots))


def assert_conforms(op, switches, implementation, arrays, slots):
    got = jax.device_get(solve(scan, op, switches, implementation, arrays, slots))
    cases.assert_accurate(got, expected(op, switches, arrays, slots))
    unnamed = np.setdiff1d(np.arange(ENTRIES), slots)
    assert got["final_state"][unnamed].tobytes() == arrays["initial_state"][unnamed].tobytes()


def starting_at(length, *starts_by_row):
    """Slots in which sequences start at these steps, and at the first, in shuffled entries."""
    starts = np.array([np.isin(np.arange(length), (0, *starts)) for starts in starts_by_row])
    entries = np.random.default_rng(0).permutation(ENTRIES).astype("int32")
    return entries[starts.cumsum().reshape(starts.shape) - 1]


def chunk_edges(length, k):
    """On a GPU these are the edges of a split sequence's parts too."""
    around = (k - 1, k, k + 1, 2 * k - 1, 2 * k, 2 * k + 1)
    return starting_at(length, around, (k - 1, 2 * k + 1), (k, 2 * k))
