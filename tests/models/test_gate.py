import numpy as np
import pytest

from mamba_scan.bench import read_tokens
from mamba_scan.bench.gate import _mean_kl, gate
from tests.models.small import small_model


def test_the_kernels_pass(command, save):
    status, text, record = command("gate --model", save())
    rows, kl = record["results"], [row["kl"] for row in record["results"]]
    assert (status, record["status"], record["config"]["implementation"]) == (0, "pass", "numba")
    assert [row["predictions"] for row in rows] == [2047] * 5 and "top-1 agreement" in text
    assert len({row[name] for row in rows for name in row if name.endswith("sha256")}) == 15
    summary = {"mean": np.mean(kl), "min": min(kl), "max": max(kl), "std": np.std(kl, ddof=0)}
    assert record["summary"]["kl"] == pytest.approx(summary, abs=0)


def test_a_bfloat16_state_fails(command, save):
    status, _, record = command(
        "gate --implementation tests.support.planted:bfloat16_state --model", save()
    )
    assert (status, record["status"]) == (1, "fail")


@pytest.mark.slow
def test_it_fails_too_where_the_scan_has_little_say(command, save):
    def quiet(weights):
        return {k: v / 100 if "x_proj" in k else v for k, v in weights.items()}

    fault = "gate --implementation tests.support.planted:bfloat16_state --model"
    status, _, record = command(fault, save(quiet))
    assert status == 1 and record["summary"]["kl"]["max"] < record["config"]["limits"]["kl"]


@pytest.mark.slow
def test_a_narrow_type_with_the_users_tokens(command, save, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(11_000) ** 2 % 47)
    status, _, record = command(
        "gate --dtype float16 --model", save(), "--tokens", tmp_path / "ids.npy"
    )
    assert (status, record["config"]["tokens"]) == (0, "given")
    assert record["summary"]["kl"]["min"] > 1e-9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3", "3 tokens, and the gate needs 10,240"),
        ("50 " * 10240, "0 to 49"),
        ("1\n2 cat", "line 2: 'cat'"),
        ("7 1.000", "line 1: '1.000'"),
        (",0\n0,17\n1,42", "header and row numbers"),
    ],
    ids=["few", "large", "words", "ambiguous", "indexed"],
)
def test_bad_tokens(command, save, tmp_path, text, message):
    (tmp_path / "ids.txt").write_text(text)
    status, printed, _ = command("gate --model", save(), "--tokens", tmp_path / "ids.txt")
    assert status == 2 and message in printed


@pytest.mark.parametrize(
    "text",
    [
        "1 2 30",
        "\ufeff1\r\n2\r\n\r\n30\r\n",
        "[[1, 2], [30]]",
        '"1";"2";"30"',
        "1.0 2.000e+00 3E+01",
    ],
)
def test_tokens_as_people_save_them(tmp_path, text):
    (tmp_path / "ids").write_text(text, "utf-8")
    assert read_tokens(tmp_path / "ids", 9).tolist() == [1, 2, 30]


def test_the_divergence_is_from_the_reference():
    reference, candidate = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]]) + 7
    assert _mean_kl(reference, candidate) == pytest.approx(0.5 * np.log(25 / 9))


@pytest.mark.slow
@pytest.mark.usefixtures("own_folders", "on_cpu")
def test_a_mamba2_model_is_gated_on_its_own_scan():
    record = gate(small_model("mamba2"))
    assert (record["status"], record["config"]["op"]) == ("pass", "mamba2")
    assert record["config"]["implementation"] == "numba" and record["summary"]["kl"]["min"] > 0
