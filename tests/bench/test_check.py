import pytest

from mamba_scan.bench import Case, Truth
from mamba_scan.bench._check import default_cases
from mamba_scan.bench._sides import Side
from tests.support.emulation import emulated_tpu

PLANTED = "--implementation tests.support.planted:"


def test_a_pass(command):
    status, text, record = command("check --shape 2,33,17,3 --option mask")
    arrays = record["results"][0]["arrays"]
    assert (status, record["status"]) == (0, "pass") and "pass" in text
    assert "numba" in text and "/ 5.0e-05" in text and "different elements" not in text
    assert "Checking 1 of 1" in text
    assert arrays.keys() == {"y", "state", "dx", "da", "db", "dc", "ddelta", "dd"}
    y = arrays["y"]
    assert 0 < y["mean_abs"] < y["max_abs"] < 1e-5
    assert not y["equal"] and y["different_elements"] > 0 and y["sha256"] != y["reference_sha256"]


@pytest.mark.parametrize(
    ("fault", "statuses", "culprit"),
    [
        ("dropped_carry", ["pass", "fail"], "is off"),
        ("wrong_gradient", ["fail", "fail"], "da is off"),
    ],
)
def test_a_planted_fault_fails(command, fault, statuses, culprit):
    status, text, record = command(f"check {PLANTED}{fault} --shape 1,64,8,2 --shape 1,65,8,2")
    assert (status, record["status"]) == (1, "fail") and culprit in text
    assert [row["status"] for row in record["results"]] == statuses


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        ("wrong_final_state", "state is off"),
        ("dropped_state_cotangent", "da is off"),
        ("float16_output --mode fwd", "y is float16, and should be float32"),
        ("float16_output --mode fwd --against default", "bits differ in y"),
    ],
)
def test_the_final_state_and_the_types_count(command, fault, culprit):
    status, text, _ = command(f"check {PLANTED}{fault} --shape 1,8,8,2")
    assert status == 1 and culprit in text


def test_a_function_that_returns_only_y_passes(command):
    status, _, record = command(f"check {PLANTED}fails_when_long --shape 1,8,8,2")
    assert status == 0 and "state" not in record["results"][0]["arrays"]


def test_the_work_sets_the_limit():
    case = Case(1, 4, 4, 2, dtype="bfloat16")
    truth = Truth.of(case, case.work())
    y = truth.arrays["y"]
    assert truth.fault({"y": (1.002 * y).astype("float32")}) is None
    assert "off by 1.0e-02" in truth.fault({"y": (1.01 * y).astype("float32")})


def test_a_crash_is_a_failure(command):
    status, _, record = command(f"check {PLANTED}fails_when_long --shape 1,9,8,2 --mode fwd")
    assert status == 1 and "too long" in record["results"][0]["error"]


def test_bit_for_bit(command):
    line = "check --shape 1,33,32,4 --mode fwd --implementation numba --against"
    status, _, record = command(line, "numba@1,8,8")
    y = record["results"][0]["arrays"]["y"]
    assert (status, y["equal"], y["max_abs"], y["sha256"]) == (0, True, 0, y["reference_sha256"])
    status, text, _ = command(line, "xla")
    assert status == 1 and "different elements" in text


def test_default_cases_lie_around_the_edges_of_the_tiles_in_use():
    with emulated_tpu():
        chosen = default_cases([Side.of("pallas@96,256")])
    edges = {edge + i for edge in (32, 64, 96, 128, 192) for i in (-1, 0, 1)}
    assert {case.seq for case in chosen} >= edges | {1, 4095}
    assert {case.dim for case in chosen} >= {127, 257}
    assert {case.dtype for case in chosen} == {"float32", "bfloat16", "float16"}
