"""The disk cache, and a jaxlib whose interface is unknown."""

import shutil
from pathlib import Path
from unittest import mock

import jax
import numba
import pytest

from mamba_scan import compute_mamba_scan, explain
from mamba_scan.core import choice
from mamba_scan.targets import cpu
from mamba_scan.targets.cpu import library, machine
from tests.support import cases

pytestmark = pytest.mark.usefixtures("on_cpu")

ARRAYS = cases.draw((1, 5, 16, 2))


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Runs the scan as a new process would, and counts the kernels that it had to compile."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def run():
        jax.clear_caches()
        with (
            mock.patch.object(library, "source_digest", return_value=str(tmp_path)),
            mock.patch.object(library, "_loaded", set()),
            mock.patch.object(library, "_register", register),
            mock.patch.object(
                machine.Machine, "compile", autospec=True, side_effect=compile_
            ) as spy,
        ):
            y = compute_mamba_scan(**ARRAYS)
        cases.assert_accurate({"y": y}, cases.expected(ARRAYS))
        return spy.call_count

    def register(name, code, host):
        if name not in registered:  # XLA takes each name only once
            original(name, code, host)
        assert registered.setdefault(name, code) == code

    registered = {}
    original, compile_ = library._register, machine.Machine.compile
    return run


def test_a_warm_cache_compiles_nothing(compilations):
    assert (compilations(), compilations()) == (1, 0)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:500], lambda data: b"", lambda data: data[:900] + b"\xcc" * 9 + data[909:]],
    ids=["truncated", "empty", "overwritten"],
)
def test_a_damaged_cache_is_compiled_again_and_mended(compilations, tmp_path, damage):
    compilations()
    (path,) = tmp_path.rglob("*.o")
    path.write_bytes(damage(path.read_bytes()))
    assert (compilations(), compilations()) == (1, 0)


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path):
    (tmp_path / "mamba_scan").touch()  # unlike permissions, this stops root too
    assert (compilations(), compilations()) == (1, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"),
        ("  XLA_FFI_Args args;", "  void* inserted;\n  XLA_FFI_Args args;"),
        ("struct XLA_FFI_Buffer {", "struct XLA_FFI_Tensor {"),
    ],
)
def test_an_unknown_interface_gets_xla_and_one_warning(old, new, tmp_path, monkeypatch):
    shutil.copytree(Path(jax.ffi.include_dir(), "xla"), tmp_path / "xla")
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.write_text(header.read_text().replace(old, new))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: tmp_path)
    monkeypatch.setattr(cpu, "probe", cpu.probe.__wrapped__)
    monkeypatch.setattr(choice, "_warned", set())
    jax.clear_caches()
    try:
        with pytest.warns(UserWarning, match="slower 'xla' path.*pip install") as warnings:
            cases.assert_conforms(ARRAYS)
        assert len(warnings) == 1
        assert explain(**ARRAYS).implementation == "xla"
        with pytest.raises(ValueError, match="does not know the custom-call interface"):
            compute_mamba_scan(**ARRAYS, implementation="numba")
    finally:
        jax.clear_caches()
