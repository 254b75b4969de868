import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan import causal_conv1d, causal_conv1d_step, explain
from tests.ops.conv import cases, oracle
from tests.support.cases import assert_accurate

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)  # noqa: E731


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        slow((2, 70, 44, 4), "bias activation"),
        ((2, 70, 44, 4), "bias activation initial_state segment_ids mask reverse"),
        ((2, 70, 44, 4), "activation slots mask"),
        slow((2, 2, 5, 5), "initial_state reverse"),
        slow((2, 70, 130, 2), "slots reverse"),
        slow((2, 40, 7, 1), "bias initial_state segment_ids mask"),
        slow((3, 1, 7, 4), "initial_state mask"),
        slow((1, 50, 3, 11), "activation initial_state segment_ids mask"),
    ],
    ids=str,
)
def test_outputs_and_gradients_match_the_oracle(implementation, shape, options):
    cases.assert_conforms(cases.draw(shape, options.split()), implementation=implementation)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["initial_state", "slots"])
def test_xla_loops_over_a_long_filter(option):
    cases.assert_conforms(cases.draw((2, 20, 3, 64), (*cases.USUAL, option)), implementation="xla")


@pytest.mark.parametrize("option", ["segment_ids", slow("slots")])
def test_the_reference_matches_the_oracle(option):
    given = cases.draw((2, 20, 3, 4), (*cases.USUAL, "initial_state", "mask", "reverse", option))
    cases.assert_conforms(given, implementation="reference")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0, 5, 3, 4), (2, 0, 3, 4), (2, 5, 0, 4)], ids=str)
def test_empty_arrays(shape):
    for options in (("initial_state", "segment_ids", "mask"), ("slots",)):
        cases.assert_conforms(cases.draw(shape, options))


@pytest.mark.slow
def test_types_in_any_mix(implementation):
    given = cases.draw((2, 20, 16, 4), (*cases.USUAL, "initial_state"), "float16")
    given["initial_state"] = given["initial_state"].astype("float32")
    given["weight"] = given["weight"].astype(jnp.bfloat16)
    cases.assert_conforms(given, implementation=implementation)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["initial_state", "slots"])
def test_long_stretches_of_padding(implementation, option):
    given = cases.draw((4, 70, 4, 4), ("activation", "mask", option))
    given["mask"] = np.zeros((4, 70), bool)
    given["mask"][1, [0, 35, 69]] = given["mask"][2, :20] = given["mask"][3, 50:] = True
    given["x"][~given["mask"]] = np.nan
    cases.assert_conforms(given, implementation=implementation)


@pytest.mark.parametrize("slots", [slow(None), np.array([4, -1, 0])], ids=["plain", "slots"])
def test_steps_in_a_loop_equal_one_call(implementation, slots):
    given = cases.draw((3, 6, 20, 4), (*cases.USUAL, "initial_state"), "bfloat16")
    weights = given["weight"].astype(jnp.bfloat16), given["bias"]
    if slots is not None:
        given["slots"] = np.repeat(slots[:, None], 6, 1)
        given["initial_state"] = np.concatenate([given["initial_state"]] * 2)

    def step(state, x):
        options = {"activation": "silu", "slots": slots, "implementation": implementation}
        return causal_conv1d_step(state, x, *weights, **options)[::-1]

    state, y = jax.lax.scan(step, given["initial_state"], given["x"].swapaxes(0, 1))
    want = oracle.solve(given | {"weight": weights[0]}, *cases.cotangents(given))
    assert_accurate({"y": y.swapaxes(0, 1)}, want)
    np.testing.assert_array_equal(np.float64(state), want["final_state"])


@pytest.mark.usefixtures("on_cpu")
def test_a_float64_state_keeps_its_type_on_xla():
    given = cases.draw((2, 9, 5, 3), ("initial_state",))
    with jax.enable_x64():
        given["initial_state"] = np.float64(given["initial_state"])
        cases.assert_conforms(given)
        found = explain(**given, op="conv")
        with pytest.raises(ValueError, match="this one is float64"):
            causal_conv1d(**given, implementation="numba")
    assert (found.implementation, "float64" in found.reason) == ("xla", True)


def test_a_narrow_state_does_not_round_what_crosses_between_parts_of_a_sequence():
    given = cases.draw((2, 8, 5, 4), ("initial_state",))
    state = given["initial_state"] = given["initial_state"].astype(jnp.bfloat16)

    def part(x):
        options = {"initial_state": state, "return_final_state": True, "sequence_axis": "time"}
        return causal_conv1d(x, given["weight"], **options, implementation="xla")

    y, final = jax.vmap(part, 1, (1, None), axis_name="time")(given["x"].reshape(2, 4, 2, 5))
    assert final.dtype == state.dtype
    want = oracle.solve(given, *cases.cotangents(given))
    assert_accurate({"y": y.reshape(2, 8, 5), "final_state": final}, want)


def test_the_batch_axis_is_optional():
    given = cases.draw((1, 9, 5, 3), ("bias", "initial_state", "mask"))
    want = oracle.solve(given, *cases.cotangents(given))
    row = {name: value if name in ("weight", "bias") else value[0] for name, value in given.items()}
    y, state = causal_conv1d(**row, return_final_state=True)
    assert_accurate({"y": y[None], "final_state": state[None]}, want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.ones((5, 3))}, r"pass weight\.T"),
        ({"weight": np.ones((3, 1, 5))}, r"pass weight\[:, 0\]\."),
        ({"weight": np.ones((5, 1, 3))}, r"pass weight\[:, 0\]\.T"),
        ({"weight": np.ones((0, 5))}, "W at least 1"),
        ({"x": np.ones((2, 5, 9))}, "Channels go last"),
        ({"bias": np.ones(4)}, "bias has shape"),
        ({"initial_state": np.ones((2, 3, 5))}, r"\[B, W - 1, D\] = \(2, 2, 5\)"),
        ({"activation": "relu"}, "expected None or 'silu'"),
        ({"implementation": "pallas"}, "no kernels for 'conv'"),
    ],
)
def test_errors_name_the_fix(change, message):
    with pytest.raises(ValueError, match=message):
        causal_conv1d(**cases.draw((2, 9, 5, 3)) | change)
