"""Seeded random calls against float64, and the laws that the options obey."""

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

from mamba_scan import compute_mamba_scan
from tests.support import cases


def examples(count):
    # Every new shape is a compilation, which rules out shrinking.
    phases = [Phase.generate]
    return settings(max_examples=count, derandomize=True, deadline=None, phases=phases)


@st.composite
def calls(draw):
    groups = draw(st.sampled_from([(None, None), (1, 2), (2, 2), (3, 2), (4, None)]))
    channels = draw(st.integers(1, 70 if groups == (None, None) else 6))
    channels *= 1 if groups == (None, None) else 12
    shape = draw(st.integers(1, 3)), draw(st.integers(1, 150)), channels, draw(st.integers(1, 40))
    softplus = draw(st.booleans())
    arrays = cases.draw(
        shape,
        [name for name in cases.EVERYTHING if draw(st.booleans())],
        dtype=draw(st.sampled_from(["float32", "bfloat16", "float16"])),
        groups=groups,
        softplus=softplus,
    )
    return arrays, {"delta_softplus": softplus, "reverse": draw(st.booleans())}


@pytest.mark.slow
def test_any_call_matches_float64(implementation):
    @examples(12)
    @given(calls())
    def check(call):
        cases.assert_conforms(call[0], implementation=implementation, **call[1])

    check()


LENGTH = 70


@pytest.fixture(scope="module")
def scan(implementation):
    def scan(arrays, **options):
        options |= {"delta_softplus": True, "return_final_state": True}
        return jax.device_get(
            compute_mamba_scan(**arrays, **options, implementation=implementation)
        )

    return scan


def one_document(seed):
    arrays = cases.draw((1, LENGTH, 20, 5), cases.EVERYTHING, softplus=True, seed=seed)
    return arrays | {
        "segment_ids": np.zeros((1, LENGTH), "int32"),
        "mask": np.ones((1, LENGTH), bool),
    }


def assert_same(got, want):
    for left, right in zip(got, want, strict=True):
        assert cases.error(left, right) < 2e-6


seeds, cuts = st.integers(0, 1000), st.integers(1, LENGTH - 1)


@pytest.mark.slow
@examples(3)
@given(seed=seeds, cut=cuts)
def test_a_carried_state_joins_two_calls(scan, seed, cut):
    arrays = one_document(seed)
    head, state = scan(cases.at(arrays, slice(cut)))
    tail, state = scan(cases.at(arrays, slice(cut, None)) | {"initial_state": state})
    assert_same((np.concatenate([head, tail], 1), state), scan(arrays))


@pytest.mark.slow
@examples(3)
@given(seed=seeds, cut=cuts)
def test_packed_equals_separate(scan, seed, cut):
    arrays = one_document(seed)
    head, _ = scan(cases.at(arrays, slice(cut)))
    fresh = {"initial_state": np.zeros_like(arrays["initial_state"])}
    tail, state = scan(cases.at(arrays, slice(cut, None)) | fresh)
    arrays["segment_ids"][:, cut:] = -1
    assert_same(scan(arrays), (np.concatenate([head, tail], 1), state))


@examples(3)
@given(seed=seeds)
def test_masked_equals_deleted(scan, seed):
    arrays = cases.draw((1, LENGTH, 20, 5), cases.EVERYTHING, softplus=True, seed=seed)
    kept = arrays["mask"][0]
    arrays["segment_ids"][:, ~kept] = 99
    y, state = scan(arrays)
    assert_same((y[:, kept], state), scan(cases.at(arrays, kept)))


@examples(3)
@given(seed=seeds)
def test_reverse_equals_flipped(scan, seed):
    arrays = cases.draw((1, LENGTH, 20, 5), cases.EVERYTHING, softplus=True, seed=seed)
    y, state = scan(cases.at(arrays, slice(None, None, -1)))
    assert_same(scan(arrays, reverse=True), (y[:, ::-1], state))
