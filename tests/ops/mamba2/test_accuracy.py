"""Outputs and every gradient against the float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan import compute_mamba2_scan, compute_mamba_scan
from tests.ops.mamba2 import cases

slow = pytest.mark.slow


def test_every_option_with_groups_of_their_own(implementation):
    given = cases.draw((2, 256, 6, 20, 7), (*cases.EVERYTHING, "reverse"))
    rng = np.random.default_rng(3)
    given["c"], given["d"] = (rng.standard_normal(s, "f") for s in ((2, 256, 3, 7), (6, 20)))
    cases.assert_conforms(given, implementation=implementation)


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=slow)])
def test_slots_with_edges_on_both_sides_of_every_chunk_edge(implementation, reverse):
    given = cases.draw((3, 256, 2, 8, 5), ("slots", "mask", "z")) | {"reverse": reverse}
    starts = np.zeros((3, 256), bool)
    starts[:, 0] = starts[0, [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255]] = True
    entries = starts.cumsum().reshape(starts.shape)
    given["slots"] = np.where(np.arange(3)[:, None] == 2, -1, entries)
    given["initial_state"] = np.random.default_rng(3).standard_normal((20, 5, 2, 8), "f")
    cases.assert_conforms(given, implementation=implementation)


@slow
@pytest.mark.parametrize(
    "shape", [(1, 4096, 2, 64, 128), (1, 300, 2, 80, 128), (1, 300, 1, 128, 256)], ids=str
)
def test_real_sizes(implementation, shape):
    if implementation == "triton" and jax.default_backend() != "gpu":
        pytest.skip("takes too long emulated")
    cases.assert_conforms(cases.draw(shape), implementation=implementation)


@slow
def test_types_in_any_mix(implementation):
    given = cases.draw((1, 256, 2, 16, 16), ("z", "initial_state"), "bfloat16")
    mixed = {"b": "float16", "z": "float32", "a": "bfloat16", "initial_state": "float16"}
    given |= {name: given[name].astype(jnp.dtype(dtype)) for name, dtype in mixed.items()}
    cases.assert_conforms(given, implementation=implementation)


def test_it_is_mamba1_with_a_and_delta_repeated():
    v = cases.draw((2, 9, 4, 3, 5), ("groups",))
    a, delta, d = (np.repeat(v[name], 3, -1) for name in ("a", "delta", "d"))
    arrays = v["x"].reshape(2, 9, 12), np.tile(a, (5, 1)), v["b"], v["c"], delta, d
    want = compute_mamba_scan(*arrays, implementation="reference").reshape(v["x"].shape)
    assert cases.error(compute_mamba2_scan(**v, implementation="reference"), want) < 1e-6


@slow
def test_second_derivatives_through_slots():
    given = cases.draw((2, 20, 2, 3, 4), ("slots",))
    slots = given.pop("slots")

    def second(implementation):
        def loss(v):
            options = {"slots": slots, "return_final_state": True, "implementation": implementation}
            return sum(jnp.sin(value).sum() for value in compute_mamba2_scan(**v, **options))

        return jax.jit(jax.grad(lambda v: (jax.grad(loss)(v)["x"] ** 2).sum()))(given)

    got, want = second(None), second("reference")
    assert max(cases.error(got[name], np.asarray(want[name])) for name in given) < 1e-4
