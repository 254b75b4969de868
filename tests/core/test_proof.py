"""The test that kernels must pass on a new kind of device, with faults planted in them.

The CPU kernels stand in for the GPU's, but for one test that plants its fault in the PTX.
"""

import json
import re
from unittest import mock

import jax
import pytest

from mamba_scan import compute_mamba_scan, explain
from mamba_scan.core import choice, proof
from mamba_scan.ops import OPERATORS
from mamba_scan.ops.mamba1.cpu import launches
from mamba_scan.targets import TARGETS, cpu
from tests.support import cases, machines, operators, programs
from tests.support.emulation import emulated_gpu, offline_gpu

pytestmark = pytest.mark.usefixtures("on_cpu")

ARRAYS = cases.draw((4, 5, 16, 2))


def as_a_new_process():
    proof._verdict.cache_clear()
    choice._warned.clear()
    jax.clear_caches()


@pytest.fixture(autouse=True)
def proofs(tmp_path, monkeypatch):
    """Counts the proofs that are run."""
    monkeypatch.setattr(proof.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setitem(TARGETS, "numba", TARGETS["numba"]._replace(needs_proof=True))
    monkeypatch.setattr(proof, "_find_fault", spy := mock.Mock(wraps=proof._find_fault))
    as_a_new_process()
    yield spy
    as_a_new_process()


def planted(direction, field):
    def wrong(*arguments, right=getattr(launches, direction)):  # noqa: B008
        results = right(*arguments)
        if field == "error":
            raise RuntimeError("the assembler said no")
        return results._replace(**{field: getattr(results, field) * 1.01})

    return mock.patch.object(launches, direction, wrong)


@operators.each
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_sound_kernels_are_proved_once_a_machine(proofs, op, dtype):
    arrays, _ = operators.draw(op, dtype=dtype)
    for _ in range(2):
        assert explain(**arrays, op=op.name).implementation == "numba"
        as_a_new_process()
    assert proofs.call_count == 1


@pytest.mark.parametrize(
    ("direction", "field", "message"),
    [
        pytest.param("forward", "final_state", "state differs", marks=pytest.mark.slow),
        ("backward", "a", "the gradient of a differs"),
        ("backward", "error", "RuntimeError: the assembler said no"),
    ],
)
def test_a_fault_gets_xla_and_one_warning(proofs, direction, field, message):
    with planted(direction, field):
        with pytest.warns(UserWarning, match=f"slower 'xla' path.*{message}") as warnings:
            cases.assert_conforms(ARRAYS)
            compute_mamba_scan(**ARRAYS)
        assert len(warnings) == 1
        as_a_new_process()
        found = explain(**ARRAYS)
    assert (found.implementation, message in found.reason, proofs.call_count) == ("xla", True, 1)
    assert explain(**ARRAYS, implementation="numba").implementation == "numba"


def test_calls_with_slots_have_a_proof_of_their_own(proofs):
    arrays, _ = operators.draw(OPERATORS["conv"], options=["slots"])
    assert explain(**arrays, op="conv").implementation == "numba"
    as_a_new_process()
    proofs.return_value = "planted"
    assert explain(**arrays, op="conv").implementation == "numba"
    assert explain(arrays["x"], arrays["weight"], op="conv").implementation == "xla"


@pytest.mark.slow
def test_a_fault_that_only_slots_show():
    arrays, _ = operators.draw(OPERATORS["mamba1"], options=["slots"])
    with planted("forward", "pool"):
        assert "state differs" in explain(**arrays).reason


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_the_first_call_may_be_sharded_and_differentiated(proofs, kind):
    types = (jax.sharding.AxisType.Explicit if kind == "explicit" else jax.sharding.AxisType.Auto,)
    mesh = jax.make_mesh((4,), ("rows",), types, devices=jax.devices("cpu"))
    specs = {name: jax.P("rows") if v.ndim == 3 else jax.P() for name, v in ARRAYS.items()}

    def scan(v):
        return compute_mamba_scan(**v)

    if kind == "manual":
        scan = jax.shard_map(scan, in_specs=(specs,), out_specs=jax.P("rows"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(ARRAYS, specs)
        program = jax.jit(jax.value_and_grad(lambda v: scan(v).sum())).lower(placed).compile()
    assert (programs.kernels(program), proofs.call_count) == (["backward", "forward"], 1)


def test_the_verdict_is_for_one_type_source_and_compiler(proofs, monkeypatch):
    proofs.return_value = ""
    explain(**ARRAYS)
    explain(**ARRAYS | {"x": ARRAYS["x"].astype("float16")})
    for module, name in (proof, "source_digest"), (cpu, "compiler"):
        as_a_new_process()
        monkeypatch.setattr(module, name, lambda *_: "changed")
        explain(**ARRAYS)
    assert proofs.call_count == 4


@pytest.mark.parametrize("text", ["", "[]", '{"fau'])
def test_a_damaged_verdict_is_reached_again(proofs, tmp_path, text):
    proofs.return_value = ""
    explain(**ARRAYS)
    next(tmp_path.rglob("*.json")).write_text(text)
    as_a_new_process()
    assert (explain(**ARRAYS).implementation, proofs.call_count) == ("numba", 2)


def test_a_lack_of_memory_is_not_held_against_the_kernels(proofs):
    proofs.side_effect = ["JaxRuntimeError: RESOURCE_EXHAUSTED", ""]
    assert explain(**ARRAYS).implementation == "xla"
    as_a_new_process()
    assert explain(**ARRAYS).implementation == "numba"


def test_a_device_with_a_shipped_record_needs_none(proofs, tmp_path, monkeypatch):
    monkeypatch.setattr(proof, "CHECKED", tmp_path / "checked.json")
    proof.CHECKED.write_text(json.dumps({cpu.probe().kind: ["mamba1"]}))
    assert (explain(**ARRAYS).implementation, proofs.call_count) == ("numba", 0)


@pytest.mark.gpu
@machines.needs_cuda_lowering
@pytest.mark.skipif(machines.has_gpu(), reason="needs a machine with no GPU")
def test_it_is_skipped_with_no_device_to_run_on(proofs):
    with offline_gpu(90):
        assert (explain(**ARRAYS, device="cuda").implementation, proofs.call_count) == ("triton", 0)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("sound", [True, False])
def test_a_fault_in_the_ptx(sound, monkeypatch):
    pytest.importorskip("triton")

    def edit(ptx):
        return ptx if sound else re.sub(r"ex2\.approx\.ftz", "abs", ptx)

    monkeypatch.setitem(choice._DEFAULTS, "cpu", "triton")
    with emulated_gpu(edit):
        assert explain(**ARRAYS).implementation == ("triton" if sound else "xla")
