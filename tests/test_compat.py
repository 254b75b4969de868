import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mamba_scan.compat import selective_scan_fn, selective_state_update
from tests.support import cases, programs

pytestmark = pytest.mark.usefixtures("on_cpu")


def ported(arrays):
    names = {"u": "x", "A": "a", "B": "b", "C": "c", "D": "d"}
    moved = {k: np.moveaxis(v, 1, -1) if k in cases.PER_STEP else v.T for k, v in arrays.items()}
    return {new: moved.pop(old) for new, old in names.items()} | moved


ARRAYS = cases.draw((2, 37, 12, 3), ("d", "z", "delta_bias"), groups=(2, None), softplus=True)
WANT = cases.expected(ARRAYS, delta_softplus=True)


def test_input_dependent_and_grouped_projections_reach_the_kernels():
    def run(arrays, cotangents):
        results, pull_back = jax.vjp(
            lambda v: selective_scan_fn(**v, delta_softplus=True, return_last_state=True), arrays
        )
        return results, pull_back(cotangents)[0]

    arguments = ported(ARRAYS), tuple(v.mT for v in cases.cotangents(ARRAYS))
    program = jax.jit(run).lower(*arguments).compile()
    (y, state), gradients = program(*arguments)
    got = {"y": y.mT, "final_state": state.mT, "da": gradients["A"].T}
    cases.assert_accurate(got | {"db": np.moveaxis(gradients["B"], -1, 1)}, WANT)
    assert programs.kernels(program) == ["backward", "forward"]


def test_updates_in_turn_equal_the_scan():
    state, v = jnp.zeros((2, 12, 3)), ported(ARRAYS)
    for t in range(37):
        u, delta, b, c, z = (v[name][..., t] for name in ("u", "delta", "B", "C", "z"))
        y, state = selective_state_update(
            state, u, delta, v["A"], b, c, v["D"], z, v["delta_bias"], True
        )
    cases.assert_accurate({"y": y, "final_state": state.mT}, WANT | {"y": WANT["y"][:, -1]})


def test_a_constant_projection_is_one_group_a_channel():
    constant = np.random.default_rng(0).standard_normal((12, 3), "float32")
    want = cases.expected(
        ARRAYS | {"c": np.broadcast_to(constant, (2, 37, 12, 3))}, delta_softplus=True
    )
    results, pull_back = jax.vjp(
        lambda c: selective_scan_fn(
            **ported(ARRAYS) | {"C": c}, delta_softplus=True, return_last_state=True
        ),
        constant,
    )
    (dc,) = pull_back(tuple(v.mT for v in cases.cotangents(ARRAYS)))
    got = {"y": results[0].mT, "final_state": results[1].mT, "dc": dc}
    cases.assert_accurate(got, want | {"dc": want["dc"].sum((0, 1))})


@pytest.mark.parametrize(("channels", "states"), [(1, 1), (128, 16)])
def test_complex_rates_rotate(channels, states):
    u = np.tile(np.float32([1, 0, 0]), (1, channels, 1))
    rates = np.full((channels, states), 0.5j * np.pi, "complex64")
    one, i = (np.tile(np.float32(pair), (1, states, 3)) for pair in ([1, 0], [0, 1]))

    def scan(b, c):
        return selective_scan_fn(u, np.ones_like(u), rates, b, c / states)[0, -1]

    assert_allclose(scan(one, one), [2, 0, -2], atol=1e-5)
    assert_allclose(scan(i, one), [0, -2, 0], atol=1e-5)
    assert_allclose(scan(np.full_like(rates, 1j), np.ones_like(rates)), [0, -2, 0], atol=1e-5)


@pytest.mark.parametrize("name", ["u", "A", "B", "C", "delta", "z", "D"])
def test_errors_speak_of_these_arguments(name):
    arrays = ported(ARRAYS)
    with pytest.raises(ValueError, match=rf"^{name} has shape"):
        selective_scan_fn(**arrays | {name: arrays[name][1] if name == "u" else arrays[name][1:]})
