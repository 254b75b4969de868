import contextlib
import json
import os
import tempfile

import jax
import pytest

from tests.support import machines
from tests.support.emulation import emulated_gpu, emulated_tpu

pytest.register_assert_rewrite("tests.support.cases")


@pytest.fixture(autouse=True, scope="session")
def _no_tuned_tiles(tmp_path_factory):
    os.environ["MAMBA_SCAN_TUNING_DIR"] = str(tmp_path_factory.mktemp("tuning"))


@contextlib.contextmanager
def _serving(name):
    """Makes an implementation usable: on its real device if there is one, else emulated."""
    if name == "triton" and not machines.has_gpu():
        pytest.importorskip("triton")
        with emulated_gpu():
            yield name
    elif name == "pallas" and jax.default_backend() != "tpu":
        with jax.default_device(jax.devices("cpu")[0]), emulated_tpu():
            yield name
    else:
        with jax.default_device(jax.devices("cpu")[0] if name == "numba" else None):
            yield name


_TRITON = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=["reference", "xla", "numba", _TRITON, "pallas"])
def implementation(request):
    with _serving(request.param) as name:
        yield name


@pytest.fixture(scope="module")
def on_cpu():
    with _serving("numba"):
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
    from mamba_scan.cli import main

    def run(line, *more, save=True):
        out = tmp_path / "record.json"
        try:
            status = main([*line.split(), *map(str, more), *(["--out", str(out)] if save else [])])
        except SystemExit as leaving:
            status = leaving.code
        record = json.loads(out.read_bytes()) if save and out.exists() else None
        return status, "".join(capsys.readouterr()), record

    return run
