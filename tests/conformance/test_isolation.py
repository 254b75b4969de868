"""A NaN or an infinity stays in its own row and document, and at a masked step reaches nothing."""

import numpy as np
import pytest

from tests.support import cases

FLOATS = ("x", "b", "c", "delta", "z", "dy")
PER_STEP = ("y", "dx", "db", "dc", "ddelta", "dz")


def run_with(poison, where, names, implementation, reverse):
    arrays = cases.draw((3, 200, 60, 12), cases.EVERYTHING, groups=(2, 3), softplus=True)
    arrays["segment_ids"][:] = np.searchsorted([37, 128], np.arange(200), "right")
    dy, dfinal = cases.cotangents(arrays)
    spots = where(arrays)
    for name in names:
        (arrays | {"dy": dy})[name][spots] = poison
    options = {"implementation": implementation, "delta_softplus": True, "reverse": reverse}
    return cases.run(arrays, (dy, dfinal), **options), spots


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_within_a_document(implementation, poison, reverse):
    def middle_document(arrays):
        return (arrays["segment_ids"] == 1) & (np.arange(3) == 1)[:, None]

    clean, spots = run_with(poison, middle_document, (), implementation, reverse)
    got, _ = run_with(poison, middle_document, FLOATS, implementation, reverse)
    assert not np.isfinite(got["y"][spots]).all()
    for name in PER_STEP:
        np.testing.assert_array_equal(got[name][~spots], clean[name][~spots], name)
    for name in ("final_state", "dinitial_state"):
        np.testing.assert_array_equal(got[name], clean[name], name)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_at_masked_steps(implementation, poison):
    clean, spots = run_with(poison, lambda v: ~v["mask"], (), implementation, False)
    got, _ = run_with(poison, lambda v: ~v["mask"], FLOATS, implementation, False)
    for name in got:
        np.testing.assert_array_equal(got[name], clean[name], name)
    for name in PER_STEP:
        assert not got[name][spots].any(), name
