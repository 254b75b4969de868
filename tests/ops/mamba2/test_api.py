import jax
import numpy as np
import pytest

from mamba_scan import compute_mamba2_scan, mamba2_step
from tests.ops.mamba2 import cases

GIVEN = cases.draw((2, 5, 4, 3, 7), ("z", "delta_bias", "initial_state", "groups"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("x", (5, 12)),
        ("a", (7, 4)),
        ("a", ()),
        ("b", (2, 7, 5)),
        ("b", (2, 5, 3, 7)),
        ("b", ()),
        ("c", (2, 5, 8)),
        ("c", (2, 5, 0, 7)),
        ("delta", (2, 5, 4, 3)),
        ("d", (12,)),
        ("z", (2, 5, 12)),
        ("delta_bias", (4, 3)),
        ("initial_state", (2, 4, 3, 7)),
    ],
    ids=str,
)
def test_a_wrong_shape_is_named(name, shape):
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        compute_mamba2_scan(**GIVEN | {name: np.zeros(shape, "float32")})


@pytest.mark.parametrize(
    "limit", [1.0, (1.0,), (2, 1), (0, np.nan), (0, None), np.zeros(2)], ids=str
)
def test_a_wrong_limit_is_named(limit):
    with pytest.raises((TypeError, ValueError), match=r"^delta_limit is"):
        compute_mamba2_scan(**GIVEN, delta_limit=limit)


def test_a_step_names_its_own_axes():
    step = {k: v[:, 0] if k in cases.PER_STEP else v for k, v in GIVEN.items()}
    state = step.pop("initial_state")
    with pytest.raises(ValueError, match=r"^delta has shape \(2, 5, 4\); expected \[B, H]"):
        mamba2_step(state, **step | {"delta": GIVEN["delta"]})


@pytest.mark.slow
def test_float64():
    given = {name: value.astype("float64") for name, value in GIVEN.items()}
    with jax.enable_x64():
        y = jax.device_get(compute_mamba2_scan(**given))
    assert cases.error(y, cases.expected(given)["y"]) < 1e-13
