"""Outputs and every gradient against float64, on every back end."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan import compute_mamba_scan, mamba_step
from tests.support import cases
from tests.support.cases import EVERYTHING, assert_conforms, draw
from tests.support.marks import slow_but

LENGTHS = [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129]
ODD_SHAPES = [(3, 35, 67, 5), (1, 70, 9, 133), (2, 33, 130, 1)]


@pytest.mark.parametrize("length", slow_but([1, 31, 33], LENGTHS))
def test_lengths_around_tile_edges(implementation, length):
    assert_conforms(
        draw((2, length, 64, 16), ("d", "initial_state")), implementation=implementation
    )


@pytest.mark.parametrize("shape", slow_but(ODD_SHAPES[:1], ODD_SHAPES), ids=str)
def test_odd_channels_and_states(implementation, shape):
    assert_conforms(draw(shape, ()), implementation=implementation)


def test_the_longest_sequence_of_the_stated_accuracy(implementation):
    assert_conforms(draw((1, 4096, 64, 16), ("d", "initial_state")), implementation=implementation)


@pytest.mark.parametrize("scale", [1e-3, 0, -1e-3, 500], ids=["slow", "none", "growth", "fast"])
def test_decay_rates(implementation, scale):
    arrays = draw((2, 300, 64, 16), ("d", "initial_state"))
    assert_conforms(arrays | {"a": arrays["a"] * np.float32(scale)}, implementation=implementation)


@pytest.mark.slow
def test_constant_inputs_stay_near_the_error_of_the_reference(implementation):
    arrays = jax.tree.map(np.ones_like, draw((1, 2048, 64, 16), ("d", "initial_state")))
    arrays["a"] *= -np.geomspace(1e-3, 1, 64, dtype="float32")
    arrays["delta"] *= np.float32(0.01)
    want = cases.expected(arrays)
    got, reference = (cases.run(arrays, implementation=v) for v in (implementation, "reference"))
    for name in got:
        allowed = 4 * cases.error(reference[name], want[name]) + 1e-6
        assert cases.error(got[name], want[name]) <= allowed, name


def test_bfloat16(implementation):
    assert_conforms(draw((2, 33, 64, 16), dtype="bfloat16"), implementation=implementation)


def test_mixed_types(implementation):
    arrays = draw((2, 33, 37, 6), ("d", "z", "initial_state"))
    types = itertools.cycle([jnp.float16, jnp.bfloat16, jnp.float32])
    mixed = {name: value.astype(next(types)) for name, value in arrays.items()}
    assert_conforms(mixed, implementation=implementation)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 31, 65, 200])
@pytest.mark.parametrize("reverse", [False, True])
def test_every_option_together(implementation, length, reverse):
    arrays = draw((3, length, 60, 12), EVERYTHING, groups=(2, 3), softplus=True)
    assert_conforms(arrays, implementation=implementation, delta_softplus=True, reverse=reverse)


@pytest.mark.parametrize("axis", range(4), ids=list("BLDS"))
def test_an_axis_of_size_zero(implementation, axis):
    shape = [0 if i == axis else 3 for i in range(4)]
    assert_conforms(draw(shape, EVERYTHING), implementation=implementation)


def test_no_batch_axis(implementation):
    arrays = draw((1, 33, 64, 16), ("d", "initial_state"))
    single = {name: v if name in ("a", "d") else v[0] for name, v in arrays.items()}
    got, want = (cases.run(v, implementation=implementation) for v in (single, arrays))
    for name, value in got.items():
        assert value.shape == (want[name].shape if name in ("da", "dd") else want[name].shape[1:])
        np.testing.assert_allclose(value.ravel(), want[name].ravel(), rtol=1e-5, atol=1e-5)


def test_the_same_bits_in_every_run(implementation):
    arrays = draw((2, 129, 64, 16), ("d", "initial_state"))
    first, second = (cases.run(arrays, implementation=implementation) for _ in range(2))
    assert {k: v.tobytes() for k, v in first.items()} == {k: v.tobytes() for k, v in second.items()}


@pytest.mark.parametrize("prefill", [0, 1, 33])
def test_a_prefill_and_then_steps_equal_one_scan(implementation, prefill):
    arrays = draw((2, prefill + 3, 60, 12), ("d", "z", "delta_bias"), groups=(2, 3), softplus=True)
    options = {"delta_softplus": True, "implementation": implementation}
    _, state = compute_mamba_scan(
        **cases.at(arrays, slice(prefill)), **options, return_final_state=True
    )
    ys = []
    for t in range(prefill, prefill + 3):
        y, state = mamba_step(state, **cases.at(arrays, t), **options)
        ys.append(y)
    want = cases.expected(arrays, **options)
    got = {"y": np.stack(ys, 1), "final_state": state}
    cases.assert_accurate(got, want | {"y": want["y"][:, prefill:]})
