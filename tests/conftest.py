import json
import os
import tempfile

import pytest

from mamba_scan.cli import main
from tests.support.serving import fixture_of, serving

pytest.register_assert_rewrite("tests.support.cases")


@pytest.fixture(autouse=True, scope="session")
def _no_tuned_tiles(tmp_path_factory):
    os.environ["MAMBA_SCAN_TUNING_DIR"] = str(tmp_path_factory.mktemp("tuning"))


implementation = fixture_of("reference", "xla", "numba", "triton", "pallas")


@pytest.fixture(scope="module")
def on_cpu():
    with serving("numba"):
        yield


@pytest.fixture
def own_folders(tmp_path, monkeypatch):
    """A tuning folder and a device lock that no other test shares."""
    monkeypatch.setenv("MAMBA_SCAN_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def command(own_folders, on_cpu, tmp_path, capsys):
    """Runs a command line. Returns its status, all that it printed, and any record it saved."""

    def run(line, *more, save=True):
        out = tmp_path / "record.json"
        try:
            status = main([*line.split(), *map(str, more), *(["--out", str(out)] if save else [])])
        except SystemExit as leaving:
            status = leaving.code
        record = json.loads(out.read_bytes()) if save and out.exists() else None
        return status, "".join(capsys.readouterr()), record

    return run
