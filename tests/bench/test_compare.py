import json
import shutil
import subprocess
from dataclasses import asdict

import numpy as np
import pytest

from mamba_scan import CpuTiles
from mamba_scan.bench import Case, compare
from mamba_scan.bench._host import JaxProgram
from mamba_scan.tiles import Key, Table
from tests.support import cases, machines

SMALL = "bench --shape 1,8,16,2 --mode fwd"
PLANTED = "tests.support.planted:"


def test_the_record(command):
    status, text, record = command(
        "bench --after numba --shape 2,40,16,4 --mode fwd_bwd --note hello"
    )
    old = json.loads((machines.ROOT / "tests/data/rtx3090-ab.json").read_bytes())
    (row,) = record["results"]
    assert (status, record["schema_version"], record["config"]["note"]) == (0, 2, "hello")
    assert record["device"].keys() >= old["device"].keys()
    assert record["config"].keys() >= old["config"].keys()
    assert row.keys() >= old["results"][0].keys()
    assert row["before_ms"] == pytest.approx(np.median(row["before"]["samples_ms"]))
    assert row["speedup"] == pytest.approx(row["before_ms"] / row["after_ms"], 1e-3)
    assert row["speedup_ci95"][0] <= row["speedup"] <= row["speedup_ci95"][1]
    assert (row["after"]["count"], row["after"]["correct"]) == (15, True)
    assert row["after"]["compile_s"] > 0 < row["after"]["temp_bytes"] < row["before"]["temp_bytes"]
    assert row["after"]["tiles"]["backward"]["channels"] <= 16
    assert row["difference"].keys() == {"y", "dx", "da", "db", "dc", "ddelta", "dd"}
    assert 0 < row["difference"]["y"]["max_abs"] < 1e-5
    assert "2,40,16,4" in text


def test_inputs_follow_the_seed(command):
    digests = [
        command(f"{SMALL} --rounds 1 --seed {seed}")[2]["results"][0]["inputs_sha256"]
        for seed in (0, 0, 1)
    ]
    assert digests[0] == digests[1] != digests[2]


def test_other_modes_types_and_options(command):
    options = "--option z --option delta_softplus --option groups --dtype bfloat16 --rounds 2"
    status, _, record = command(f"bench --shape 2,5,8,3 --mode bwd --mode step {options}")
    backward, step = record["results"]
    assert (status, backward["error"], step["error"]) == (0, None, None)
    assert "dz" in backward["difference"] and "y" not in backward["difference"]
    assert step["difference"].keys() == {"y", "state"}


def test_a_wrong_side_is_never_called_faster(command):
    sides = f"--before {PLANTED}slow --after {PLANTED}dropped_carry"
    status, text, record = command(f"bench --shape 1,70,16,2 --mode fwd --rounds 10 {sides}")
    (row,) = record["results"]
    assert (status, row["verdict"], row["after"]["correct"]) == (1, None, False)
    assert "wrong output: y is off" in text


def test_a_side_of_a_narrower_type_is_wrong(command):
    status, text, record = command(f"{SMALL} --rounds 1 --after {PLANTED}float16_output")
    assert (status, record["results"][0]["after"]["correct"]) == (1, False) and "float16" in text


@pytest.mark.parametrize(("after_ms", "status"), [(1.05, 0), (1.2, 1)])
def test_a_regression_limit(command, monkeypatch, after_ms, status):
    def sample(host, key):
        return (
            after_ms
            if 'custom_call_target="mamba_scan' in host.programs[key].compiled.as_text()
            else 1.0
        )

    monkeypatch.setattr("mamba_scan.bench._host.Host.sample", sample)
    assert command(f"{SMALL} --after numba --max-regression 10%")[0] == status


def test_kernel_time_is_kept_beside_wall_time(command, monkeypatch):
    monkeypatch.setattr(JaxProgram, "kernel_ms", lambda _: 0.125)
    _, text, record = command(f"{SMALL} --rounds 2")
    assert record["results"][0]["after"]["kernel"]["samples_ms"] == [0.125, 0.125]
    assert "after kernel ms" in text


def test_a_matrix_of_sides_with_tiles_and_a_table(command, tmp_path):
    tiles, path = CpuTiles(1, 4, 4), tmp_path / "table.json"
    path.write_text(
        Table(CpuTiles, "any", "tuned", {Key("forward", "float32", 2): tiles}, 1).to_json()
    )
    status, text, record = command(
        f"{SMALL} --rounds 2 --after numba@2,8,8/1,8,8 --after", f"numba@{path}"
    )
    by_hand, by_table = (row["after"]["tiles"] for row in record["results"])
    assert (by_hand["backward"], by_table["forward"]) == (asdict(CpuTiles(1, 8, 8)), asdict(tiles))
    assert status == 0 and "Speed-up over reference" in text


@pytest.mark.slow
def test_a_git_revision_runs_its_own_code(command, tmp_path, monkeypatch):
    shutil.copytree(machines.ROOT / "mamba_scan", tmp_path / "mamba_scan")
    monkeypatch.chdir(tmp_path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    for change in (
        "",
        "real = compute_mamba_scan\ncompute_mamba_scan = lambda *v, **k: 2 * real(*v, **k)",
    ):
        with (tmp_path / "mamba_scan/__init__.py").open("a") as file:
            file.write(change)
        subprocess.run([*git, "add", "mamba_scan"], check=True)
        subprocess.run([*git, "commit", "-qm", "change"], check=True)
    _, _, record = command(f"{SMALL} --rounds 2 --before git:HEAD~1 --after xla@git:HEAD")
    (row,) = record["results"]
    assert (row["before"]["correct"], row["after"]["correct"], row["before"]["count"]) == (
        True,
        False,
        2,
    )


def test_captured_inputs(command, tmp_path):
    arrays = cases.draw((2, 9, 8, 3), ("mask", "z"), dtype="bfloat16", softplus=True)
    np.savez(tmp_path / "layer.npz", **arrays, delta_softplus=True)
    status, _, record = command("bench --mode fwd --rounds 1 --inputs", tmp_path / "layer.npz")
    (row,) = record["results"]
    assert (status, row["seq"], row["dtype"]) == (0, 9, "bfloat16")
    assert row["options"] == ["z", "delta_softplus", "mask"]

    np.savez(tmp_path / "layer.npz", **arrays | {"a": arrays["a"].T})
    status, text, _ = command("bench --inputs", tmp_path / "layer.npz")
    assert status == 2 and "layer.npz" in text and "pass a.T" in text


def test_failures_become_rows_and_the_rest_go_on(command):
    shapes = "--shape 1,9,16,2 --shape 100000,100000,100000,16 --shape 1,8,16,2"
    status, text, record = command(
        f"bench {shapes} --mode fwd --rounds 1 --after {PLANTED}fails_when_long"
    )
    failed, refused, fine = (row["error"] for row in record["results"])
    assert (status, fine) == (0, None)
    assert "too long [/for]" in failed and "too long [/for]" in text
    assert refused.startswith("out of memory: refused")


def test_a_side_that_cannot_fit_is_not_run(command):
    status, _, record = command(f"{SMALL} --rounds 1 --after {PLANTED}hoards_memory")
    assert status == 2 and "out of memory" in record["results"][0]["error"]


def test_ctrl_c_keeps_the_finished_rows(command):
    status, text, record = command(
        f"{SMALL} --shape 1,9,16,2 --rounds 1 --after {PLANTED}interrupted_when_long"
    )
    assert (status, len(record["results"]), record["config"]["interrupted"]) == (130, 1, True)
    assert "1,8,16,2" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 1,2,3", "mamba1 takes positive integers B,L,D,S"),
        ("--op mamba2 --shape 1,2,3,4", "B,L,H,P,S"),
        ("--option slots --option segment_ids", "exclude each other"),
        ("--shape 1,0,3,4", "not positive integers"),
        ("--rounds 0", "rounds is 0"),
        ("--after fast", "'fast' is unknown"),
        ("--after no.such:thing", "cannot be imported"),
        ("--after math:pi", "expected a function"),
        ("--after numba@3,8,8", "states is 3"),
        ("--after xla@2,8,8", "take tiles"),
        ("--after numba@missing.json", "missing.json: No such file"),
        ("--after git:no-such-revision", "git rev-parse"),
        ("--after pallas", "runs on tpu"),
        ("--mode step --option mask", "'mask' is no option for mode step"),
        ("--max-regression 5 --rounds 3", "10 rounds or more"),
        ("--inputs missing.npz", "missing.npz"),
    ],
)
def test_bad_usage_gets_a_message_and_loses_nothing(command, tmp_path, arguments, message):
    (tmp_path / "record.json").write_text('"earlier"')
    status, text, record = command(f"bench {arguments}")
    assert (status, record) == (2, "earlier")
    assert message in text


@pytest.mark.usefixtures("own_folders")
def test_functions_as_sides_and_the_peers_that_need_no_install():
    from benchmarks import peers

    case = Case(2, 9, 8, 3, "fwd_bwd", options=("z", "delta_bias", "delta_softplus"))
    (row,) = compare(peers.lax_scan, peers.associative_scan, [case], rounds=1)["results"]
    assert (row["before"]["side"], row["error"]) == ("lax_scan", None)
