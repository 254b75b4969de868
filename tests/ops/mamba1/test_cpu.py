import concurrent.futures
import dataclasses
import os
import platform
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan import CpuTiles, TileConfig, compute_mamba_scan
from mamba_scan.targets.cpu import handler, library, machine
from tests.support import cases, machines

pytestmark = pytest.mark.usefixtures("on_cpu")


def plans(arrays, **options):
    """The plans that a gradient asks for."""
    jax.clear_caches()
    with mock.patch.object(library, "custom_call_target", wraps=library.custom_call_target) as spy:
        cases.run(arrays, **options)
    return [call.args[0] for call in spy.call_args_list]


@pytest.mark.parametrize("tiles", [(1, 1, 1), (2, 2, 4), (8, 8, 1024), (4, 64, 64)], ids=str)
def test_any_tiles_are_right(tiles):
    config = TileConfig("numba", CpuTiles(*tiles), CpuTiles(*tiles))
    cases.assert_conforms(
        cases.draw((2, 70, 150, 27), cases.EVERYTHING, groups=(2, 1)), config=config
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("family", ["sse", "avx512"])
def test_other_vector_widths(family, monkeypatch):
    """LLVM splits vectors that are too wide for this processor, so every width can run here."""
    plain = dataclasses.replace(machine.host(), name="x86-64", features="")
    monkeypatch.setattr(machine, "host", lambda: plain)
    monkeypatch.setattr(machine.Machine, "family", family)
    arrays = cases.draw((2, 70, 75, 19), cases.EVERYTHING, dtype="float16")
    config = TileConfig("numba", CpuTiles(2, 32, 64), CpuTiles(2, 32, 64))
    assert {plan.lanes for plan in plans(arrays, config=config)} == {4 if family == "sse" else 16}
    cases.assert_conforms(arrays, config=config)


@pytest.mark.parametrize(
    ("target", "lanes", "multiply_add"),
    [
        (machine.Machine("x86_64-linux-gnu", "skylake-avx512", ""), 16, r"vfmadd\w+ps.*zmm"),
        (machine.Machine("x86_64-linux-gnu", "haswell", ""), 8, r"vfmadd\w+ps.*ymm"),
        (machine.Machine("aarch64-linux-gnu", "neoverse-n1", ""), 4, r"fmla\s+v\d+\.4s"),
    ],
    ids=["avx512", "avx2", "neon"],
)
def test_each_instruction_set_gets_its_own_vectors(target, lanes, multiply_add):
    config = TileConfig("numba", CpuTiles(2, 2 * lanes, 64), CpuTiles(2, 2 * lanes, 64))
    for plan in plans(cases.draw((1, 3, 64, 16), dtype="float16"), config=config):
        module = handler.build(dataclasses.replace(plan, lanes=lanes))
        assembly = target.target().emit_assembly(target.optimise(module))
        # Two polynomials of five terms on two vectors, and the recurrence on four.
        assert len(re.findall(multiply_add, assembly)) >= 2 * 5 * 2 + 2 * 4
        assert not re.search(r"__(extend|trunc|gnu_)", assembly), "calls a library for float16"


def test_bfloat16_rounds_to_nearest_even():
    x = jnp.ones((1, 1, 6), "bfloat16")
    d = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 3.4e38, -np.inf, np.nan], "float32")
    zeros = jnp.zeros((1, 1, 1))
    y = compute_mamba_scan(x, jnp.zeros((1, 6)), zeros, zeros, x, d)
    np.testing.assert_array_equal(y[0, 0].astype("float32"), d.astype(x.dtype).astype("float32"))


def test_a_nan_in_delta_is_not_lost_in_the_exponential():
    arrays = cases.draw((1, 4, 16, 2), ("initial_state",))
    arrays["a"][0, 3] = np.array(0x7FC00101, "uint32").view("float32")
    assert np.isnan(compute_mamba_scan(**arrays)[0, :, 3]).all()


def test_concurrent_calls():
    inputs = [cases.draw((2, 200, 128, 16), seed=seed) for seed in range(4)]
    want = [cases.run(arrays) for arrays in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for i, got in enumerate(pool.map(cases.run, inputs * 50)):
            assert all(got[name].tobytes() == want[i % 4][name].tobytes() for name in got)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_the_same_bits_in_every_process_and_at_every_thread_count():
    source = """
        import hashlib, os
        os.sched_setaffinity(0, {cores})
        import jax
        jax.config.update("jax_num_cpu_devices", {devices})
        from tests.support import cases
        arrays = cases.draw((3, 2000, 600, 16), cases.EVERYTHING)
        arrays["x"][0] *= 1e-36
        print([hashlib.sha256(v.tobytes()).hexdigest() for v in cases.run(arrays).values()])
    """
    cores = sorted(os.sched_getaffinity(0))
    # XLA's pool has a thread for each core or device, whichever are more.
    runs = [(cores[:1], 1), (cores, 1), (cores, 7)]
    assert len({machines.run_python(source.format(cores=c, devices=n)) for c, n in runs}) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.ones((1, 2, 16), "float32")}, "a has a wrong shape or type"),
        ({"b": np.ones((1, 5, 1, 3), "float16")}, "b has a wrong shape or type"),
        ({"c": np.ones((1, 5, 3), "float32")}, "c has a wrong shape or type"),
        ({"x": np.ones((1, 5, 17), "float32")}, "x has a wrong shape"),
        ({"x": np.ones(80, "float32")}, "x has the wrong rank"),
        ({"extra": np.ones(1, "float32")}, "wrong number of buffers"),
    ],
)
def test_the_handler_refuses_buffers_that_do_not_fit(change, message):
    arrays = cases.draw((1, 5, 16, 3), (), groups=(1, 1))
    text = jax.jit(lambda v: compute_mamba_scan(**v)).lower(arrays).as_text()
    call = jax.ffi.ffi_call(re.search(r"@(mamba_scan_forward\w+)", text)[1], arrays["x"])
    buffers = arrays | {"a": arrays["a"][None]}
    np.testing.assert_array_equal(call(*buffers.values()), compute_mamba_scan(**arrays))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(*(buffers | change).values()).block_until_ready()
