"""Inputs that have broken other Mamba-2 scans, with results worked out by hand.

The unit case has a = -ln 2 and b = c = delta = 1, so each step halves the state and adds x. Short
cases are filled out with masked steps, so that they share one compiled program.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mamba_scan import compute_mamba2_scan, mamba2_step
from tests.ops.mamba2 import cases

LN_2, LARGEST = np.log(2), float(np.finfo("float32").max)
SHORT = 128


class Unit:
    def __init__(self, implementation, heads, head_size, states):
        self.implementation, self.sizes = implementation, (heads, head_size, states)

    def arrays(self, x, a=-LN_2, b=1.0, c=1.0, delta=1.0, dtype="float32"):
        (heads, head_size, states), length = self.sizes, len(x)

        def spread(value, *shape, dtype=dtype):
            by_step = np.broadcast_to(np.array(value, jnp.dtype(dtype)), length)
            return np.broadcast_to(by_step.reshape(-1, *[1] * len(shape)), (1, length, *shape))

        return {
            "x": spread(x, heads, head_size),
            "a": spread(a, heads, dtype="float32"),
            "b": spread(b, states),
            "c": spread(c / states, states),
            "delta": spread(delta, heads, dtype="float32"),
        }

    def states(self, *values):
        heads, head_size, states = self.sizes
        return np.float32(values)[:, None, None, None] * np.ones((states, heads, head_size), "f")

    def given(self, x, initial_state=0, segment_ids=0, mask=1, **values):
        given = self.arrays(x, **values)
        for name, value in ("segment_ids", segment_ids), ("mask", mask):
            given[name] = np.broadcast_to(np.int32(value), (1, len(x)))
        padding = [(0, 0), (0, max(SHORT - len(x), 0))]
        given = {k: np.pad(v, padding + [(0, 0)] * (v.ndim - 2)) for k, v in given.items()}
        return given | {"initial_state": self.states(initial_state)}

    def run(self, given, **options):
        y, state = jax.device_get(
            compute_mamba2_scan(
                **given, **options, return_final_state=True, implementation=self.implementation
            )
        )
        return one_value(y[0]), one_value(state)

    def scan(self, x, reverse=False, delta_softplus=False, delta_limit=None, **values):
        """y by step and the final state."""
        options = {"reverse": reverse, "delta_softplus": delta_softplus, "delta_limit": delta_limit}
        y, state = self.run(self.given(x, **values), **options)
        return y[: len(x)], state[0]

    def step(self, state, x, *, delta=1.0, **options):
        """`state` and `x` have a value for each row."""
        rows = {name: value[0] for name, value in self.arrays(x, delta=delta).items()}
        y, state = mamba2_step(
            self.states(*state), **rows, **options, implementation=self.implementation
        )
        return one_value(y), one_value(state)

    def gradients(self, x, dy, dfinal=0.0, **values):
        """Scaled to what they are with one head, channel and state."""
        given, (_, head_size, states) = self.given(x, **values), self.sizes
        upstream = self.given(dy)["x"], self.states(dfinal / states)
        got = cases.run(given, upstream, implementation=self.implementation)
        scales = {"y": 1, "dx": 1, "da": head_size, "ddelta": head_size}
        found = {name: one_value(got[name][0, : len(x)]) / scale for name, scale in scales.items()}
        return found | {"dinitial_state": one_value(got["dinitial_state"])[0] * states}


def one_value(array):
    """For each index of the first axis, the value that all else must agree on."""
    flat = np.asarray(array, "float64").reshape(len(array), -1)
    assert_allclose(flat, np.broadcast_to(flat[:, :1], flat.shape), 1e-6)
    return flat[:, 0]


@pytest.fixture(
    params=[pytest.param((1, 1, 1), marks=pytest.mark.slow), (2, 64, 16)], ids=["narrow", "wide"]
)
def unit(request, implementation):
    return Unit(implementation, *request.param)


def test_states_have_gradients(unit):
    got = unit.gradients([1, 2, 3], dy=[1, 1, 1], initial_state=4)
    assert_allclose(got["y"], [3, 3.5, 4.75], 1e-6)
    assert_allclose(got["dinitial_state"], 0.875, 1e-6)
    got = unit.gradients([1, 2, 3], dy=[0, 0, 0], dfinal=1, initial_state=4)
    assert_allclose(got["dx"], [0.25, 0.5, 1], 1e-6)


def test_a_prefill_continues(unit):
    _, state = unit.scan([1])
    assert_allclose(unit.scan([2, 3], initial_state=state)[0], [2.5, 4.25], 1e-6)


def test_the_carry_between_chunks(unit):
    want = [5, 4.5, 5.25, 6.625, 8.3125, 10.15625, 12.078125]
    assert_allclose(unit.scan(range(1, 8), initial_state=8)[0], want, 1e-6)
    # The state tends to 2x - 2, and what it starts from halves at each step.
    x = np.arange(1, 401)
    assert_allclose(unit.scan(x, initial_state=8)[0], 2 * x - 2 + 10 * 0.5**x, 1e-6)


def test_documents_do_not_leak(unit):
    y, _ = unit.scan([1, np.inf, 3, 4, 5], segment_ids=[0, 0, 0, 1, 1])
    assert_allclose(y[3:], [4, 7], 1e-6)
    y, _ = unit.scan([4, 5, 1, np.nan, 3], segment_ids=[0, 0, 1, 1, 1])
    assert_allclose(y[:2], [4, 7], 1e-6)
    got = unit.gradients([1] * 5, dy=[1, 1, np.nan, 1, 1], segment_ids=[0, 0, 1, 2, 2])
    assert_allclose(got["dx"], [1.5, 1, np.nan, 1.5, 1], 1e-6)
    assert_allclose(got["da"][[0, 1, 3, 4]], [0, 0.5, 0, 0.5], 1e-6)


def test_padding_neither_decays_the_state_nor_leaks_in(unit):
    assert_allclose(unit.scan([1, 2, 3, 0, 0], mask=[1, 1, 1, 0, 0])[1], 4.25, 1e-6)
    assert_allclose(unit.scan([9, 9, 1, 2, 3], mask=[0, 0, 1, 1, 1])[0], [0, 0, 1, 2.5, 4.25], 1e-6)


def test_a_decay_that_underflows_is_not_divided_by(unit):
    got = unit.gradients(np.ones(64), dy=np.ones(64), a=-16, delta=10)
    assert_allclose([got["y"], got["dx"], 10 * got["ddelta"]], 10, 1e-6)
    assert_allclose(got["da"], 0, atol=1e-30)


@pytest.mark.parametrize("steep", [-1e4, -LARGEST, -np.inf])
def test_a_steep_step_costs_the_gentle_ones_no_digits(unit, steep):
    a, mask = [-LN_2, steep, -LN_2, steep, -LN_2], [1, 1, 1, 0, 1]
    got = unit.gradients([9, 1, 2, 9, 3], dy=[0, 1, 1, 1, 1], a=a, mask=mask)
    assert_allclose(got["y"], [9, 1, 2.5, 0, 4.25], 1e-6)
    assert_allclose(got["da"], [0, 0, 0.75, 0, 1.25], 1e-6)
    assert_allclose(got["ddelta"][1], 1.75, 1e-6)


def test_softplus_at_its_ends(unit):
    def scan(x, **values):
        return unit.scan(x, **values, delta_softplus=True)

    assert_allclose(scan([1, 2, 3], delta=np.log(np.e - 1))[1], 4.25, 1e-6)
    assert_allclose(scan([1, 2, 3], a=-1, delta=100)[0], [100, 200, 300], 1e-6)
    assert_allclose(scan([1], delta=-20)[0], 2.0611536e-9, 1e-5)
    assert_allclose(scan([1000, 1000], delta=-10)[0], [0.045399, 0.090796], 1e-5)


def test_scan_and_step_keep_the_limit(unit):
    options = {"delta": 5, "delta_softplus": True, "delta_limit": (0, 2)}
    assert_allclose(unit.scan([1, 1], **options)[0], [2, 2.5], 1e-6)
    assert_allclose(unit.step([0, 2], [1, 1], **options)[0], [2, 2.5], 1e-6)


def test_d_has_a_value_for_each_channel(implementation):
    given = Unit(implementation, 2, 2, 1).arrays([1])
    more = {"d": np.float32([[10, 20], [30, 40]]), "implementation": implementation}
    y, _ = mamba2_step(jnp.zeros((1, 1, 2, 2)), **{k: v[0] for k, v in given.items()}, **more)
    assert_allclose(
        [y.ravel(), compute_mamba2_scan(**given, **more).ravel()], [[11, 21, 31, 41]] * 2
    )


@pytest.mark.slow
def test_the_state_is_not_kept_in_16_bits(unit):
    assert_allclose(
        unit.scan(np.ones(1024), a=-1, delta=2**-10, dtype="bfloat16")[0][-1], 0.6328125
    )


@pytest.mark.slow
def test_the_state_does_not_overflow_float16(unit):
    assert unit.scan(np.full(8, 256), a=0, b=256, c=2**-10, dtype="float16")[0][-1] == 512


@pytest.mark.slow
def test_slow_decay_carries_the_gradient_all_the_way(unit):
    got = unit.gradients(np.ones(4100), dy=np.arange(4100) == 4099, a=-(2.0**-12))
    assert_allclose(got["dx"][0], 0.3676, 1e-3)


@pytest.mark.parametrize("a", [0.1, 2, 20])
def test_growth_of_a_zero_state_does_not_overflow(unit, a):
    assert_allclose(unit.scan([0] * 399 + [1], a=a)[0], [0] * 399 + [1], 1e-6)


def test_growth_up_to_the_end_of_the_range(unit):
    assert_allclose(unit.scan([0], a=88.5, initial_state=1e-30)[1], 1e-30 * np.exp(88.5), 1e-5)


def test_this_is_not_the_zero_order_hold(unit):
    assert_allclose(unit.scan([1], a=-1)[0], 1, 1e-6)


def test_reverse(unit):
    assert_allclose(unit.scan([1, 2, 3], reverse=True)[0], [2.75, 3.5, 3], 1e-6)


@pytest.mark.slow
def test_higher_derivatives(unit):
    def f(a):
        given = unit.arrays([1, 2, 3]) | {"a": jnp.full(unit.sizes[0], a)}
        return compute_mamba2_scan(**given, implementation=unit.implementation).mean((2, 3)).sum()

    a = np.float32(-LN_2)
    got = jax.jit(lambda a: (jax.grad(f)(a), jax.jacfwd(f)(a), jax.grad(jax.grad(f))(a)))(a)
    assert_allclose(got, [2, 2, 2.5], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("states", [5, 257, 512])
def test_any_state_size(implementation, states):
    assert_allclose(Unit(implementation, 1, 8, states).scan([1, 2, 3])[0], [1, 2.5, 4.25], 1e-5)


def test_groups_are_runs_of_heads(implementation):
    given = Unit(implementation, 4, 1, 1).arrays([1]) | {"b": np.float32([[[[1], [10]]]])}
    y = compute_mamba2_scan(**given, implementation=implementation)
    assert_array_equal(y.ravel(), [1, 1, 10, 10])


def test_a_sequence_starts_inside_a_chunk(unit):
    given = unit.arrays(range(1, 8)) | {"initial_state": unit.states(0, 4, 8)}
    y, pool = unit.run(given, slots=np.array([[0, 0, 0, 1, 1, 1, 2]]))
    assert_allclose(y, [1, 2.5, 4.25, 6, 8, 10, 11], 1e-6)
    assert_allclose(pool, [4.25, 10, 11], 1e-6)


def test_a_padding_slot_neither_wraps_nor_overwrites(unit):
    y, pool = unit.step([2, 4, 8], [1, 9, 9], slots=np.array([1, -1, -1]))
    assert_allclose([y, pool], [[3, 0, 0], [2, 3, 8]], 1e-6)
