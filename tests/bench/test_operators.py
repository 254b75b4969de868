"""The tools serve every operator."""

import numpy as np
import pytest

from mamba_scan.bench import Case, Side, Truth, options_of, read_record
from mamba_scan.bench._check import default_cases
from mamba_scan.core import samples
from mamba_scan.ops import OPERATORS

each_operator = pytest.mark.parametrize("op", OPERATORS.values(), ids=OPERATORS)


def small(op):
    return (2, 5, 4, *[3] * (len(op.shape) - 3))


def call(op, options=()):
    words = [f"--op {op.name} --shape {','.join(map(str, small(op)))}"]
    return " ".join(words + [f"--option {name}" for name in options])


@pytest.mark.slow
@each_operator
@pytest.mark.parametrize("mode", ["fwd_bwd", "step"])
def test_check_with_every_option(command, op, mode):
    options = [name for name in options_of(op, mode) if name != "segment_ids"]
    status, text, record = command(f"check {call(op, options)} --mode {mode} --implementation xla")
    (row,) = record["results"]
    assert (status, row["op"]) == (0, op.name) and ",".join(op.shape) in text
    assert row["arrays"].keys() >= (
        {"y", "state"} if mode == "step" else {"state", "dinitial_state"}
    )


@each_operator
def test_bench_and_report(command, tmp_path, op):
    status, text, record = command(f"bench {call(op)} --mode fwd --rounds 1")
    assert status == 0 and ",".join(map(str, small(op))) in text
    path = tmp_path / "record.json"
    assert read_record(path) == record
    status, again, _ = command("report", path, "--plot", tmp_path / "a.svg", save=False)
    assert status == 0 and again in text


@each_operator
@pytest.mark.parametrize("batched", [True, False])
def test_a_saved_call_is_read_back(tmp_path, op, batched):
    case = Case.of(op.name, (1, *small(op)[1:]), options=(*op.options, "mask", "initial_state"))
    given = samples.draw(op, case.shape, case.options)
    unbatched = {k: v[0] for k, v in given.items() if np.shape(v)[:1] == (1,)}
    np.savez(tmp_path / "call.npz", **given if batched else given | unbatched)
    captured = Case.captured(tmp_path / "call.npz", op=op.name)
    got, want = captured.work(), case.work()
    assert captured.shape == case.shape and got["switches"].keys() == want["switches"].keys()
    np.testing.assert_equal(got["arrays"], want["arrays"])


@each_operator
def test_the_default_cases_cover_every_option(op):
    cases = default_cases([Side.of("xla", op.name)], op.name)
    assert {name for case in cases for name in case.options} == set(options_of(op))
    assert {(case.op, case.mode) for case in cases} == {(op.name, "fwd_bwd"), (op.name, "step")}


@each_operator
def test_explain(command, op):
    status, text, _ = command(f"explain {call(op, ['initial_state', 'mask'])}", save=False)
    assert status == 0 and "numba: the default on cpu" in text and "backward" in text
    status, text, _ = command(f"explain {call(op)} --implementation numba --device tpu", save=False)
    assert status == 2 and "runs on cpu" in text


def test_a_function_as_a_side_of_another_operator(command):
    line = f"check {call(OPERATORS['mamba2'])} --mode fwd"
    side = "--implementation tests.support.planted:mamba2_without_limit"
    assert command(f"{line} {side}")[0] == 0
    assert command(f"{line} {side} --option delta_limit")[0] == 1


@pytest.mark.parametrize(("dtype", "epsilon"), [("float32", 0), ("bfloat16", 2**-7)])
def test_mamba2_has_wider_limits_only_in_16_bits(dtype, epsilon):
    case = Case.of("mamba2", (1, 2, 2, 2, 2), "fwd_bwd", dtype)
    limits = Truth.of(case, case.work()).limits
    expected = 1e-5 + 2.5 * epsilon, 5e-5 + 4.5 * epsilon, 5e-5 + 4 * epsilon
    assert (limits["y"], limits["dx"], limits["da"]) == pytest.approx(expected)
