import dataclasses
import platform
from unittest import mock

import jax
import numpy as np
import pytest

from mamba_scan import Mamba2CpuTiles, TileConfig, compute_mamba2_scan, mamba2_step
from mamba_scan.targets.cpu import handler, library, machine
from mamba_scan.targets.cpu.plan import Sizes
from mamba_scan.tiles import Device, Problem, look_up
from tests.ops.mamba2 import cases
from tests.targets.cpu.test_memory import Guarded, call_directly

pytestmark = pytest.mark.usefixtures("on_cpu")
slow = pytest.mark.slow


def config(*fields):
    return TileConfig("numba", Mamba2CpuTiles(*fields), Mamba2CpuTiles(*fields))


def plans(run):
    jax.clear_caches()
    with mock.patch.object(library, "custom_call_target", wraps=library.custom_call_target) as spy:
        run()
    return [call.args[0] for call in spy.call_args_list]


@pytest.mark.parametrize(
    "tiles", [(8, 1, 4, 9), pytest.param((64, 5, 32, 100), marks=slow)], ids=["parts", "large"]
)
def test_any_tiles_are_right(tiles):
    cases.assert_conforms(cases.draw((2, 150, 10, 18, 23), cases.EVERYTHING), config=config(*tiles))


@slow
def test_the_parts_of_a_wide_head_share_a_pool():
    cases.assert_conforms(cases.draw((2, 40, 1, 32, 4), ("slots",)), config=config(16, 4, 8, 8))


@slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("family", ["sse", "avx512"])
def test_other_vector_widths(family, monkeypatch):
    """LLVM splits vectors that are too wide for this processor, so every width can run here."""
    plain = dataclasses.replace(machine.host(), name="x86-64", features="")
    monkeypatch.setattr(machine, "host", lambda: plain)
    monkeypatch.setattr(machine.Machine, "family", family)
    given, tiles = cases.draw((1, 70, 2, 19, 21), ("mask",)), config(16, 2, 8, 64)
    made = plans(lambda: cases.assert_conforms(given, config=tiles))
    assert {plan.fixed.lanes for plan in made} == {4 if family == "sse" else 16}


@slow
@pytest.mark.parametrize(
    ("target", "family", "lanes", "multiply_add"),
    [
        (machine.Machine("x86_64-linux-gnu", "skylake-avx512", ""), "avx512", 16, "zmm"),
        (machine.Machine("aarch64-linux-gnu", "neoverse-n1", ""), "neon", 4, "fmla"),
    ],
    ids=["avx512", "neon"],
)
def test_it_compiles_for_other_processors(target, family, lanes, multiply_add):
    device = Device("numba", "another", family, 2)
    tiles, _ = look_up(Mamba2CpuTiles, device, Problem(1, 3, 128, 16, head_size=64))
    for plan in plans(lambda: cases.run(cases.draw((1, 3, 2, 64, 16)), config=tiles)):
        module = handler.build(dataclasses.replace(plan, fixed=plan.fixed._replace(lanes=lanes)))
        assert target.target().emit_assembly(target.optimise(module)).count(multiply_add) >= 40


def test_ragged_sizes_between_guard_pages():
    given = cases.draw((2, 150, 10, 18, 23), cases.EVERYTHING)
    now = {name: given[name][:, 0] for name in ("x", "a", "b", "c", "delta")}
    made = plans(lambda: (cases.run(given), mamba2_step(given["initial_state"], **now)))
    assert len(made) == 3
    for plan in made:
        # Each is too little work for a second thread, which only XLA could start.
        sizes = [(2, 1, 14)] + [(2, 33, 14), (1, 129, 6)] * (plan.name != "mamba2_step")
        for size in sizes:
            for at_end in (False, True):
                outputs = call_directly(plan, Sizes(*size), Guarded(at_end))
                assert not [name for name, data in outputs.items() if b"\xff" * 4 in data.raw]


@pytest.mark.parametrize(("heads", "head_size"), [(24, 64), (128, 80), (1, 1024)])
@pytest.mark.parametrize("cores", [2, 8])
def test_one_row_fills_the_cores(heads, head_size, cores):
    problem = Problem(1, 2048, heads * head_size, 128, head_size=head_size)
    found, _ = look_up(Mamba2CpuTiles, Device("numba", "another", "avx2", cores), problem)
    for tiles in found.forward, found.backward:
        parts = tiles.head_parts(head_size)
        tasks = -(-heads * parts // max(tiles.task_channels // (head_size // parts), 1))
        assert tasks / (-(-tasks // cores) * cores) >= 0.9


def test_how_heads_are_shared_out_changes_no_bit_of_y():
    given = cases.draw((1, 70, 6, 16, 8))
    few, many = (compute_mamba2_scan(**given, config=config(16, 6, 16, n)) for n in (16, 96))
    np.testing.assert_array_equal(few, many)
