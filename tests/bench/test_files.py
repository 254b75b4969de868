"""What the commands write is never lost, and what they read has limits."""

import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mamba_scan._files import MOST_BYTES, BadInput
from mamba_scan.bench import Case, _records, collect, read_record, read_tokens
from mamba_scan.tiles import Table
from tests.support import cases, machines

BENCH = "bench --before xla --after xla --shape 1,2,2,1 --mode fwd --rounds 1"


def save_two_rows(path):
    return collect({"config": {}, "results": []}, [{"row": 0}, {"row": 1}], path)


def test_a_pipe_stays_a_pipe_and_gets_one_record(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        received = threads.submit(pipe.read_text)
        assert save_two_rows(pipe) == json.loads(received.result())
    assert pipe.is_fifo()


def test_a_device_stays_a_device():
    reader, writer = os.openpty()
    terminal = Path(os.ttyname(writer))
    save_two_rows(terminal)
    assert terminal.is_char_device() and os.read(reader, 1) == b"{"


def test_an_open_file_is_added_to(tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("earlier", file=log, flush=True)
        record = save_two_rows(f"/dev/fd/{log.fileno()}")
    assert json.loads((tmp_path / "log").read_text().removeprefix("earlier")) == record


def test_a_file_keeps_its_permissions_and_a_link_its_target(tmp_path):
    (path := tmp_path / ("n" * 250)).touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    assert save_two_rows(link) == json.loads(path.read_bytes())
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and link.is_symlink()
    assert set(tmp_path.iterdir()) == {path, link}


@pytest.mark.parametrize("name", [".", "file/a.json", "n" * 300, "new/" + "n" * 300, "loop"])
def test_an_unwritable_path_is_refused_before_timing(command, tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.delattr("mamba_scan.bench._compare.compare_case")
    status, text, _ = command(f"{BENCH} --out", tmp_path / name, save=False)
    assert status == 2 and "cannot be written" in text


def test_an_input_is_never_the_output(command, tmp_path):
    np.savez(path := tmp_path / "call.npz", **cases.draw((1, 2, 2, 1)))
    status, text, _ = command("bench --inputs", path, "--out", path, save=False)
    assert status == 2 and "an input too" in text and "x" in np.load(path)


def test_any_note_is_kept(command, tmp_path):
    note = "café " + os.fsdecode(b"\xff")
    assert command(f"{BENCH} --note", note)[0] == 0
    assert read_record(tmp_path / "record.json")["config"]["note"] == note


def test_rows_that_cannot_be_saved_are_printed(command, monkeypatch):
    def fill_up(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_records, "write_atomically", fill_up)
    status, text, _ = command(BENCH)
    assert status == 2 and "1,2,2,1" in text and "No space left" in text


@pytest.mark.usefixtures("own_folders")
def test_a_reader_that_leaves_does_not_change_the_status():
    reader, writer = os.pipe()
    os.close(reader)
    line = "-m mamba_scan check --implementation xla --shape 1,2,2,1 --mode fwd"
    options = {"stdout": writer, "stderr": writer, "cwd": machines.ROOT}
    assert subprocess.run([sys.executable, *line.split()], **options).returncode == 0


@pytest.mark.parametrize(
    "read", [read_record, lambda path: Table.read(path, []), lambda path: read_tokens(path, 9)]
)
def test_a_huge_file_is_refused(tmp_path, read):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(100 * MOST_BYTES)
    with pytest.raises(BadInput, match="limit of 64 MiB"):
        read(tmp_path / "huge")


def test_too_many_rows_are_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"results": [{}] * 10_001}))
    with pytest.raises(BadInput, match="10,001 rows"):
        read_record(tmp_path / "a.json")


def test_only_the_start_of_a_huge_token_array_is_read(tmp_path):
    np.lib.format.open_memmap(tmp_path / "ids.npy", "w+", "uint16", (1 << 32,))[:2] = 7, 8
    ids = read_tokens(tmp_path / "ids.npy", 10_240)
    assert (len(ids), *ids[:3]) == (10_240, 7, 8, 0)


def test_captured_inputs_are_measured_before_they_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("mamba_scan.bench._calls.MOST_INPUT_BYTES", 100_000)
    np.savez_compressed(tmp_path / "call.npz", x=np.zeros(100_000))
    with pytest.raises(BadInput, match="limit here is 100,000"):
        Case.captured(tmp_path / "call.npz")
