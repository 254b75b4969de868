"""The job for a new GPU is only evidence if it can fail."""

import json
import sys
import time
import zipfile

import psutil
import pytest

from benchmarks import device_job
from tests.support import machines


@pytest.mark.skipif(machines.has_gpu(), reason="needs a machine with no GPU")
def test_with_no_gpu_it_fails_and_names_the_kernels(tmp_path, capsys):
    assert device_job.main([str(tmp_path), "parity", "--op=conv"]) == 1
    assert "parity, of the triton kernels of conv: FAILED" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"job.log", "records.zip"}


def stage_of(source):
    return lambda job: [job.recorded("planted", sys.executable, "-c", source)]


@pytest.mark.parametrize(
    ("rows", "status"), [([{"error": None}], 0), ([{}, {"error": "no peer"}], 1), (None, 1)]
)
def test_a_row_with_an_error_or_a_missing_record_fails(tmp_path, monkeypatch, rows, status):
    text = json.dumps({"results": rows})
    source = f"import sys; open(sys.argv[1][6:], 'w').write({text!r})" if rows else ""
    monkeypatch.setitem(device_job.STAGES, "peers", stage_of(source))
    assert device_job.main([str(tmp_path), "peers"]) == status
    assert zipfile.ZipFile(tmp_path / "records.zip").namelist() == ["planted.json"] * bool(rows)


def test_a_time_out_ends_the_children_too(tmp_path, monkeypatch, capsys):
    source = (
        "import subprocess, time;"
        "print(subprocess.Popen(['sleep', '100'], start_new_session=True).pid); time.sleep(100)"
    )
    monkeypatch.setitem(device_job.STAGES, "tune", stage_of(source))
    assert device_job.main([str(tmp_path), "tune", "--seconds=3"]) == 1
    assert "planted: out of time" in capsys.readouterr().out
    child = int((tmp_path / "job.log").read_text().split()[-1])
    time.sleep(0.5)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


def test_the_sanitizers_run_with_the_pool_off(tmp_path):
    commands = list(device_job.sanitizers(device_job.Job(["mamba1"], "triton", tmp_path, None, 0)))
    assert {command.words[2] for command in commands} == {"--tool=memcheck", "--tool=racecheck"}
    assert all(c.environment["XLA_PYTHON_CLIENT_ALLOCATOR"] == "address" for c in commands)
