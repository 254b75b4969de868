"""Inputs that have broken other convolutions. With these taps, each output spells its window."""

import numpy as np
import pytest

from tests.ops.conv import cases

CHANNELS = 16


def spelled(implementation, x, states=None, dfinal=None, **flags):
    """One channel, repeated. Returns the results of the last copy as lists."""

    def wide(values):
        return np.repeat(np.float32(values)[..., None], CHANNELS, -1)

    given = {"x": wide([x]), "weight": wide([1000, 100, 10, 1])}
    given |= {name: np.array([value]) for name, value in flags.items()}
    if states:
        given["initial_state"] = wide(states)
    upstream = dfinal and (np.zeros_like(given["x"]), wide([dfinal]))
    results = cases.run(given, upstream, implementation=implementation)
    return {name: value[..., -1].ravel().tolist() for name, value in results.items()}


def test_a_call_shorter_than_the_state(implementation):
    got = spelled(implementation, [1], [[7, 8, 9]], dfinal=[2, 3, 5])
    assert (got["y"], got["final_state"]) == ([7891], [8, 9, 1])
    assert (got["dinitial_state"], got["dx"]) == ([0, 2, 3], [5])


def test_documents_and_a_state_together(implementation):
    got = spelled(implementation, [1, 2, 3, 4], [[7, 8, 9]], segment_ids=[0, 0, 1, 1])
    assert (got["y"], got["final_state"]) == ([7891, 8912, 3, 34], [0, 3, 4])


def test_padding_in_the_middle(implementation):
    got = spelled(implementation, [1, np.nan, 2, 3], mask=[1, 0, 1, 1])
    assert got["y"] == [1, 0, 12, 123]
    assert np.isfinite(got["dx"] + got["dweight"]).all()


def test_an_infinity_stays_in_its_document(implementation):
    got = spelled(implementation, [1, np.inf, 3, 4], [[7, 8, np.nan]], segment_ids=[0, 0, 1, 1])
    assert (got["y"][2:], got["final_state"]) == ([3, 34], [0, 3, 4])


@pytest.mark.slow
def test_a_pool_keeps_what_no_sequence_names(implementation):
    pool = [[1, 2, 3], [np.nan] * 3, [4, 5, 6]]
    got = spelled(implementation, [7, 0, 8, 9], pool, slots=[2, -1, 2, 0])
    assert got["y"] == [4567, 0, 5678, 1239]
    assert got["final_state"] == pytest.approx([2, 3, 9, *pool[1], 6, 7, 8], nan_ok=True)


def test_silu_far_from_zero(implementation):
    x = np.float32([-3e38, -200, -88.5, -20, 20, 200, 3e38])[None, :, None]
    given = {"x": x, "weight": np.ones((1, 1), "float32"), "activation": "silu"}
    got = cases.run(given, (x * 0 + 1, x[:, :0]), implementation=implementation)
    np.testing.assert_allclose(got["y"].ravel(), [0, 0, 0, -4.122307e-8, *x[0, 4:, 0]], 1e-5, 1e-30)
    np.testing.assert_allclose(got["dx"].ravel(), [0, 0, 0, 0, 1, 1, 1], atol=1e-5)
