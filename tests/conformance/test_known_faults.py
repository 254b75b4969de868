"""Inputs that have broken other selective scans, with results worked out by hand.

The unit case has a = -ln 2 and b = c = delta = 1, so each step halves the state and adds x. Each
test runs it with one channel and state, and again widened to fill real tiles.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mamba_scan import compute_mamba_scan
from tests.support import cases

LN_2, LARGEST = np.log(2), float(np.finfo("float32").max)


class Unit:
    def __init__(self, implementation, channels, states):
        self.implementation, self.channels, self.states = implementation, channels, states

    def arrays(self, x, a=-LN_2, b=1.0, c=1.0, delta=1.0, dtype="float32", **more):
        wide, tall = (1, len(x), self.channels), (1, len(x), self.states)
        arrays = {
            "x": np.broadcast_to(np.array(x, jnp.dtype(dtype))[:, None], wide),
            "a": np.full((self.states, self.channels), a, "float32"),
            "b": np.full(tall, b, jnp.dtype(dtype)),
            "c": np.full(tall, c / self.states, jnp.dtype(dtype)),
            "delta": np.full(wide, delta, "float32"),
        }
        if "initial_state" in more:
            state = np.full((1, self.states, self.channels), more.pop("initial_state"), "float32")
            arrays["initial_state"] = state
        return arrays | {name: np.array([value]) for name, value in more.items()}

    def scan(self, x, delta_softplus=False, reverse=False, **values):
        """y by step and the final state, which every channel and state must agree on."""
        y, state = jax.device_get(
            compute_mamba_scan(
                **self.arrays(x, **values),
                delta_softplus=delta_softplus,
                reverse=reverse,
                return_final_state=True,
                implementation=self.implementation,
            )
        )
        y = y[0].astype("float64")
        assert_allclose(y, np.broadcast_to(y[:, :1], y.shape), 1e-6)
        assert_allclose(state, state[0, 0, 0], 1e-6)
        return y[:, 0], state[0, 0, 0]

    def gradients(self, x, dy, dfinal=0.0, **values):
        arrays = self.arrays(x, **{"initial_state": 0} | values)
        dy = np.broadcast_to(np.array(dy, "float32")[:, None], arrays["x"].shape)
        dfinal = np.full_like(arrays["initial_state"], dfinal / self.states)
        return cases.run(arrays, (dy, dfinal), implementation=self.implementation)


@pytest.fixture(params=[(1, 1), (128, 16)], ids=["narrow", "wide"])
def unit(request, implementation):
    return Unit(implementation, *request.param)


def test_states_have_gradients(unit):
    got = unit.gradients([1, 2, 3], dy=[1, 1, 1], initial_state=4)
    assert_allclose(got["y"][0, :, -1], [3, 3.5, 4.75], 1e-6)
    assert_allclose(got["dinitial_state"].sum(1), 0.875, 1e-6)
    got = unit.gradients([1, 2, 3], dy=[0, 0, 0], dfinal=1, initial_state=4)
    assert_allclose(got["dx"][0, :, -1], [0.25, 0.5, 1], 1e-6)


def test_a_prefill_continues(unit):
    _, state = unit.scan([1])
    assert_allclose(unit.scan([2, 3], initial_state=state)[0], [2.5, 4.25], 1e-6)


def test_documents_do_not_leak(unit):
    y, _ = unit.scan([1, np.inf, 3, 4, 5], segment_ids=[0, 0, 0, 1, 1])
    assert_allclose(y[3:], [4, 7], 1e-6)


def test_right_padding_does_not_decay_the_state(unit):
    assert_allclose(unit.scan([1, 2, 3, 0, 0], mask=[1, 1, 1, 0, 0])[1], 4.25, 1e-6)


def test_left_padding_does_not_leak_in(unit):
    assert_allclose(unit.scan([9, 9, 1, 2, 3], mask=[0, 0, 1, 1, 1])[0], [0, 0, 1, 2.5, 4.25], 1e-6)


def test_tile_padding_does_not_pass_through_softplus(unit):
    _, state = unit.scan([1, 2, 3], delta=np.log(np.e - 1), delta_softplus=True)
    assert_allclose(state, 4.25, 1e-6)


def test_a_decay_that_underflows(unit):
    got = unit.gradients(np.ones(64), dy=np.ones(64), a=-16, delta=10)
    assert_allclose(got["y"], 10, 1e-6)
    assert all(np.isfinite(value).all() for value in got.values())


@pytest.mark.parametrize("a", [-LARGEST, -np.inf])
def test_the_steepest_decay_skips_a_masked_step(unit, a):
    got = unit.gradients([1, 9, 3], dy=[1, 1, 1], a=a, initial_state=4, mask=[1, 0, 1])
    for name, want in {"y": [1, 0, 3], "dx": [1, 0, 1], "ddelta": [1, 0, 3]}.items():
        assert_allclose(got[name][0, :, -1], want, 1e-6, err_msg=name)
    assert_allclose(got["final_state"], 3, 1e-6)
    assert_allclose([got["da"], got["dinitial_state"][0]], 0)
    assert unit.scan([9], a=a, initial_state=4, mask=[0])[1] == 4


@pytest.mark.parametrize(
    ("a", "delta"),
    [(88.5, 1), (88.72, 1), (-86.9, 1), (-88.5, -1), (-2e38, 2e-38), (0, LARGEST), (-LARGEST, 2)],
)
@pytest.mark.parametrize("length", [1, 3])
def test_exponents_at_the_ends_of_the_range(unit, a, delta, length):
    start = 1e-30 if a * delta > 0 else 1e30
    mask = np.arange(length) == 0
    _, state = unit.scan([0] * length, a=a, delta=delta, initial_state=start, mask=mask)
    assert_allclose(state, start * np.exp(float(np.float32(a)) * delta), 1e-5)


def test_a_nan_of_any_bits_is_not_lost_in_the_exponential(unit):
    for bits in 0x7FC00000, 0x7FFFFFFF, 0xFFC00081:
        a = np.uint32(bits).view("float32")
        assert np.isnan(unit.scan([1, 2, 3], a=a, initial_state=4, mask=[1, 1, 1])[0]).all()


def test_softplus_does_not_overflow(unit):
    y, _ = unit.scan([1, 2, 3], a=-1, delta=100, delta_softplus=True)
    assert_allclose(y, [100, 200, 300], 1e-6)


def test_softplus_keeps_small_values(unit):
    assert_allclose(unit.scan([1], delta=-20, delta_softplus=True)[0], 2.0611536e-9, 1e-5)


def test_the_state_is_not_kept_in_16_bits(unit):
    y, _ = unit.scan(np.ones(1024), a=-1, delta=2**-10, dtype="bfloat16")
    assert_allclose(y[-1], 0.6328125)


def test_the_state_does_not_overflow_float16(unit):
    y, _ = unit.scan(np.full(8, 256), a=0, b=256, c=2**-10, dtype="float16")
    assert y[-1] == 512


@pytest.mark.slow
def test_slow_decay_carries_the_gradient_all_the_way(unit):
    got = unit.gradients(np.ones(4100), dy=np.arange(4100) == 4099, a=-(2.0**-12))
    assert_allclose(got["dx"][0, 0], 0.3676, 1e-3)


def test_growth_of_a_zero_state_does_not_overflow(unit):
    # Long enough that even one part of a split sequence grows past float32.
    assert_allclose(unit.scan([0] * 1024 + [1], a=0.1)[0][-1], 1, 1e-6)
    assert_allclose(unit.scan([0] * 1024 + [1], a=2)[0][-1], 1, 1e-6)


def test_this_is_not_the_zero_order_hold(unit):
    assert_allclose(unit.scan([1], a=-1)[0], 1, 1e-6)


def test_reverse(unit):
    assert_allclose(unit.scan([1, 2, 3], reverse=True)[0], [2.75, 3.5, 3], 1e-6)


@pytest.mark.slow
def test_higher_derivatives(unit):
    arrays = unit.arrays([1, 2, 3], initial_state=0)

    def f(a):
        moved = arrays | {"a": jnp.full_like(arrays["a"], a)}
        y, _ = compute_mamba_scan(
            **moved, return_final_state=True, implementation=unit.implementation
        )
        return y.sum() / unit.channels

    a = np.float32(-LN_2)
    got = jax.jit(lambda a: (jax.grad(f)(a), jax.jacfwd(f)(a), jax.grad(jax.grad(f))(a)))(a)
    assert_allclose(got, [2, 2, 2.5], 1e-5)


@pytest.mark.parametrize("states", [1, 5, 257, 512])
def test_any_state_size(implementation, states):
    assert_allclose(Unit(implementation, 128, states).scan([1, 2, 3])[0], [1, 2.5, 4.25], 1e-5)


@pytest.mark.parametrize("width", [2, 64])
def test_groups_are_runs_of_channels(implementation, width):
    arrays = Unit(implementation, 2 * width, 1).arrays([1])
    arrays["b"] = np.array([1, 10], "float32").reshape(1, 1, 2, 1)
    y = compute_mamba_scan(**arrays, implementation=implementation)
    np.testing.assert_array_equal(y[0, 0], np.repeat([1, 10], width))


@pytest.mark.parametrize("mapped", [False, True], ids=["batched", "vmap"])
def test_more_rows_than_a_grid_axis_holds(implementation, mapped):
    if (
        implementation == "pallas"
        and jax.default_backend() != "tpu"
        and jax.__version_info__ < (0, 12)
    ):
        pytest.skip("this interpreter takes time quadratic in the grid")
    arrays = Unit(implementation, 8, 1).arrays([1])
    a = arrays.pop("a")
    rows = {name: np.broadcast_to(v, (70_000, *v.shape[1:])) for name, v in arrays.items()}
    rows["x"] = rows["x"] * np.arange(70_000, dtype="float32")[:, None, None]

    def scan(rows):
        return compute_mamba_scan(**rows, a=a, implementation=implementation)

    np.testing.assert_array_equal((jax.vmap(scan) if mapped else scan)(rows), rows["x"])


@pytest.mark.huge
def test_offsets_past_32_bits(implementation):
    if implementation != ("triton" if jax.default_backend() == "gpu" else "numba"):
        pytest.skip("takes hours without kernels on their own device")
    shape = (3, 2**18, 4096)

    @jax.jit
    def last(level):
        x, b = jnp.broadcast_to(level, shape), jnp.ones((*shape[:2], 16), level.dtype)
        a = jnp.full((16, shape[2]), -LN_2)
        return compute_mamba_scan(x, a, b, b / 16, jnp.ones_like(x), implementation=implementation)[
            :, -1
        ]

    level = jnp.arange(1, 4, dtype="bfloat16")[:, None, None]
    np.testing.assert_array_equal(last(level), np.broadcast_to(2 * level[:, 0], (3, 4096)))
