"""What every operator promises on every back end, against its own reference in float64.

Each operator's own tests hold that reference to an oracle that shares no code with it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan import explain
from mamba_scan.targets import TARGETS
from tests.support import cases, operators

pytestmark = operators.each


@pytest.fixture
def draw(op, implementation):
    if implementation in TARGETS and not op.kernels_for(implementation):
        pytest.skip("no such kernels")

    def draw(shape=None, options=(), dtype="float32"):
        arrays, function = operators.draw(op, shape, options, dtype)
        return arrays, functools.partial(function, implementation=implementation)

    return draw


def run(function, arrays):
    return jax.device_get(jax.jit(operators.with_gradients(function))(arrays))


def assert_accurate(op, got, want):
    x_type = got["y"].dtype
    for name, value in got.items():
        is_gradient = name not in ("y", "final_state")
        limit = 5e-5 if is_gradient else 1e-5
        if value.dtype.itemsize == 2:
            limit += float(jnp.finfo(value.dtype).eps) / 2
        if x_type.itemsize == 2:
            limit += op.extra_epsilons[is_gradient] * float(jnp.finfo(x_type).eps)
        assert value.shape == want[name].shape, name
        assert cases.error(value, want[name]) <= limit, f"{name}: {cases.error(value, want[name])}"


@pytest.mark.parametrize(
    ("dtype", "reverse"),
    [
        ("float32", True),
        pytest.param("bfloat16", False, marks=pytest.mark.slow),
        pytest.param("float32", False, marks=pytest.mark.slow),
        pytest.param("float16", True, marks=pytest.mark.slow),
    ],
)
def test_every_option_together(op, draw, dtype, reverse):
    options = operators.everything(op) - (set() if reverse else {"reverse"})
    arrays, function = draw(None, options, dtype)
    got = run(function, arrays)
    assert_accurate(op, got, operators.in_float64(function, arrays))
    assert all(got["d" + name].dtype == v.dtype for name, v in arrays.items() if "d" + name in got)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "length", "channels"])
def test_an_axis_of_size_zero(op, draw, axis):
    shape = [0 if i == axis else min(size, 4) for i, size in enumerate(op.ragged_shape)]
    arrays, function = draw(shape, operators.everything(op) - {"groups"})
    assert_accurate(op, run(function, arrays), operators.in_float64(function, arrays))


@pytest.mark.slow
def test_a_nan_stays_in_its_document_and_at_a_masked_step_reaches_nothing(op, draw):
    arrays, function = draw(None, operators.everything(op))
    length = arrays["x"].shape[1]
    arrays["segment_ids"][:] = np.arange(length) * 3 // length
    spoilt = (arrays["segment_ids"] == 1) & (np.arange(len(arrays["x"])) == 1)[:, None]
    jitted = jax.jit(operators.with_gradients(function))
    clean = jax.device_get(jitted(arrays))
    by_step = [k for k, v in arrays.items() if operators.has_steps(op, k, v) and "d" + k in clean]
    for name in by_step:
        arrays[name] = arrays[name].copy()
        arrays[name][spoilt | ~arrays["mask"]] = np.nan
    got = jax.device_get(jitted(arrays))
    assert np.isnan(got["y"][spoilt & arrays["mask"]]).all()
    for name in ("y", *("d" + name for name in by_step)):
        np.testing.assert_array_equal(got[name][~spoilt], clean[name][~spoilt], name)
        assert not got[name][~arrays["mask"]].any(), name
    for name in ("final_state", "dinitial_state"):
        np.testing.assert_array_equal(got[name], clean[name], name)


def test_steps_go_on_from_a_call_with_no_batch_axis(op, draw):
    arrays, function = draw((1, 5, *op.ragged_shape[2:]), op.options)
    want = operators.in_float64(function, arrays)

    def row(time):
        now = operators.at(op, arrays, time)
        return {k: v[0] if operators.has_steps(op, k, v) else v for k, v in now.items()}

    y, state = function(**row(slice(3)), return_final_state=True)
    for time in (3, 4):
        last, state = operators.step_of(op, function)(state, **row(time))
        y = np.concatenate([y, last[None]])
    assert_accurate(op, {"y": y[None], "final_state": state[None]}, want)


def test_under_strict_promotion(op, draw, implementation):
    arrays, function = draw(None, operators.everything(op) - {"reverse"}, "bfloat16")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.jit(operators.with_gradients(function)).lower(arrays)
        found = explain(**arrays, **function.keywords, op=op.name)
    assert found.implementation == implementation
