import json

import matplotlib.image
import pytest

from mamba_scan.bench import read_record
from tests.support import machines

MEDIANS_ONLY = machines.ROOT / "tests/data/rtx3090-ab.json"
STORED = sorted(machines.ROOT.glob("tests/data/record-*.json"))


def report(command, *arguments):
    return command("report", *arguments, save=False)[:2]


def test_a_record_with_medians_only(command):
    status, text = report(command, MEDIANS_ONLY, "--markdown")
    assert status == 0 and "RTX 3090" in text
    assert (
        "| 4,2048,512,64 | fwd | 26.73 | 0.98 | 27.28 | none: IQRs apart, too few rounds |" in text
    )


@pytest.mark.parametrize(("kind", "rows"), [("bench", 1), ("check", 1), ("gate", 5 + 4 + 1)])
def test_stored_records_of_each_kind_still_open(command, kind, rows):
    path = machines.ROOT / f"tests/data/record-{kind}-v1.json"
    status, text = report(command, path, "--markdown")
    assert status == 0 and text.count("\n|") == rows + 2


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_record_of_the_first_schema_is_read_whole(path):
    stored = json.loads(path.read_bytes())
    assert stored["schema_version"] == 1 and read_record(path) == stored


def test_rows_of_several_operators_and_a_missing_timing(command, tmp_path):
    record = json.loads(MEDIANS_ONLY.read_bytes())
    record["results"][0] |= {"op": "mamba2", "head_size": 64, "after": {"side": "other"}}
    record["results"][1] |= {"after_ms": None}
    (tmp_path / "a.json").write_text(json.dumps(record))
    _, text = report(command, tmp_path / "a.json", "--markdown")
    assert "| mamba2 | 8,1024,128,64,16 | fwd |" in text
    assert "| mamba1 | 8,1024,128,16 | bwd | 0.57 |  | no timing |" in text


def test_a_terminal_that_knows_only_ascii(tmp_path):
    (tmp_path / "a.json").write_text(MEDIANS_ONLY.read_text().replace("RTX", "é"), "utf-8")
    arguments = "-m", "mamba_scan", "report", str(tmp_path / "a.json")
    assert r"\xe9 3090" in machines.finish(machines.start(*arguments, PYTHONIOENCODING="ascii"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor(command, tmp_path, encoding):
    (tmp_path / "a.json").write_text(MEDIANS_ONLY.read_text(), encoding, newline="\r\n")
    assert report(command, tmp_path / "a.json") == report(command, MEDIANS_ONLY)


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ('"before_ms": 6.9,', '"before_ms": 6.9', "line 49"),
        ("6.9,", '"6.9",', "$.results[2].before_ms"),
        ("6.9,", "NaN,", "$.results[2].before_ms"),
        ('"after_ms": 0.44', '"after_ms": 0', "$.results[2].after_ms"),
        ('"results"', '"rows"', "`results`"),
        ('"device": {', '"schema_version": 99, "device": {', "schema version 99"),
    ],
)
def test_a_broken_file_names_the_place(command, tmp_path, old, new, place):
    (tmp_path / "a.json").write_text(MEDIANS_ONLY.read_text().replace(old, new))
    status, text = report(command, tmp_path / "a.json")
    assert status == 2 and "a.json" in text and place in text


def test_text_stays_text(command, tmp_path):
    record = json.loads(MEDIANS_ONLY.read_bytes())
    record["device"]["device_kind"] = r"[bold]$\oops$"
    record["results"][0]["mode"] = "a|b <i>\x1b[2J"
    path = tmp_path / "a.json"
    path.write_text(json.dumps(record))
    status, text = report(command, path)
    assert status == 0 and r"[bold]$\oops$" in text and "\x1b" not in text
    assert r"a\|b \<i\>" in report(command, path, "--markdown")[1]


def test_a_plot(command, tmp_path):
    record = json.loads(MEDIANS_ONLY.read_bytes())
    record["device"]["device_kind"] = r"$\not{math$"
    (tmp_path / "a.json").write_text(json.dumps(record))
    assert report(command, tmp_path / "a.json", *STORED, "--plot", tmp_path / "a.png")[0] == 0
    picture = matplotlib.image.imread(tmp_path / "a.png")
    assert (picture[..., 0] != picture[..., 2]).mean() > 0.005, "nothing is drawn in colour"


def test_the_command_leaves_no_traceback():
    process = machines.start("-m", "mamba_scan", "report", "missing.json")
    _, errors = process.communicate()
    assert (process.returncode, errors) == (2, "error: missing.json: No such file or directory\n")
