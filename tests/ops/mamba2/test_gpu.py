"""What is particular to the GPU kernels. Without a GPU, their PTX runs in the emulator."""

import contextlib
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan import Mamba2GpuTiles, TileConfig
from mamba_scan.core.operator import Upstream
from mamba_scan.ops.mamba2.operands import Mode, Operands
from mamba_scan.ops.mamba2.operator import MAMBA2
from mamba_scan.targets.gpu.chip import lack_of_shared_memory
from tests.ops.mamba2 import cases
from tests.support import machines
from tests.support.emulation import emulated_gpu, imaginary_gpu

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
slow = pytest.mark.slow

BENCHMARKS = [(4, 4096, 24, 64, 128), (1, 16384, 48, 64, 128)]


def conform(given, capability=90, tiles=None):
    config = tiles and TileConfig("triton", tiles, tiles)
    with contextlib.nullcontext() if machines.has_gpu() else emulated_gpu(capability=capability):
        cases.assert_conforms(given, implementation="triton", config=config)


@pytest.mark.parametrize("capability", [90, 86])
@slow
def test_full_tiles_in_a_split_row(capability):
    conform(cases.draw((1, 300, 2, 64, 128), ["initial_state"], "bfloat16"), capability)


@slow
def test_several_blocks_of_states_and_of_channels():
    given = cases.draw((1, 135, 2, 72, 24), cases.EVERYTHING, "bfloat16")
    conform(given, tiles=Mamba2GpuTiles(16, stages=3, gradient_channels=32))


@pytest.mark.slow
def test_sequences_of_a_pool_that_cross_the_parts_of_a_split_row():
    given = cases.draw((1, 600, 1, 8, 8), ["slots", "reverse"], "bfloat16")
    edges = [1, 63, 64, 65, 128, 255, 300, 310, 512, 599]
    slots = np.searchsorted(edges, np.arange(600), "right")
    given["slots"] = np.where(slots == 7, -1, slots)[None].astype("int32")
    given["initial_state"] = np.random.default_rng(0).standard_normal((12, 8, 1, 8), "float32")
    conform(given)


@slow
def test_mixed_types_and_groups():
    given = cases.draw((1, 70, 6, 8, 8), [], "float16")
    rng = np.random.default_rng(0)
    given["b"] = rng.standard_normal((1, 70, 2, 8)).astype(np.float32)
    given["c"] = rng.standard_normal((1, 70, 3, 8)).astype(jnp.bfloat16)
    conform(given)


@slow
def test_a_gate_for_which_shared_memory_has_no_room():
    given = cases.draw((1, 20, 1, 8, 8), ["z", "mask"], "bfloat16")
    given["z"] = given["z"].astype(np.float32)
    conform(given, 86, Mamba2GpuTiles(16, stages=4))


@slow
@pytest.mark.parametrize("strongest", [1e-3, 1e4], ids=["gentle", "abrupt"])
def test_float32_accuracy_under_decays_of_any_strength(strongest):
    given = cases.draw((1, 400, 2, 8, 8), ["a_per_step"])
    given["a"] = -strongest * np.random.default_rng(0).random((1, 400, 2), np.float32) ** 20
    conform(given)


def launches(shape, dtype, capability):
    """Those of a differentiated call, in each direction, and the tiles."""
    from mamba_scan.ops.mamba2.gpu.launches import backward, forward
    from mamba_scan.targets.gpu.launch import launches_of

    batch, length, heads, channels, states = shape
    x, b = (jax.ShapeDtypeStruct((batch, length, *s), dtype) for s in (shape[2:4], (1, states)))
    dt, d = (jax.ShapeDtypeStruct(s, "float32") for s in (shape[:3], (1, heads, channels)))
    v = Operands(x, b, b, dt, dt, d)
    mode, device = Mode(checkpoints=True), imaginary_gpu(capability)
    tiles = Mamba2GpuTiles.by_rule(device, "backward", MAMBA2.problem(v))
    upstream = Upstream(x, checkpoints=MAMBA2.result_types(v, mode)["checkpoints"])
    return (
        launches_of(lambda v: forward(v, mode, tiles, device), v),
        launches_of(lambda *arrays: backward(*arrays, mode, tiles, device), v, upstream),
    )


def size(arrays):
    return sum(math.prod(v.shape) * v.dtype.itemsize for v in arrays)


@pytest.mark.parametrize("shape", BENCHMARKS)
def test_the_large_kernels_have_work_for_every_multiprocessor(shape):
    for direction in launches(shape, "bfloat16", 90):
        large = [c for c in direction if c.kernel.__name__.endswith(("forward", "backward"))]
        assert min(call.programs for call in large) >= 132


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("sizes", [(24, 64, 128), (48, 32, 128), (24, 128, 256), (8, 64, 32)])
def test_the_workspace_is_a_twentieth_of_all_states(sizes, dtype):
    shape = (1, 1024, *sizes)
    for capability in (80, 86, 90):
        _, backward = launches(shape, dtype, capability)
        for call in backward:
            made = ("weights", "summaries", "grad_states", "sums")
            held = [*call.outputs.values(), *(v for k, v in call.inputs.items() if k in made)]
            assert size(held) < 4 * math.prod(shape) / 20


@slow
@pytest.mark.parametrize(
    ("capability", "dtype"), [(86, "bfloat16"), (90, "bfloat16"), (120, "float32")]
)
def test_the_tiles_of_the_rule_fit_the_chip(capability, dtype):
    for call in itertools.chain(*launches(BENCHMARKS[0], dtype, capability)):
        needed = call.compile(capability).shared_bytes
        assert not lack_of_shared_memory(needed, imaginary_gpu(capability), call.kernel.__name__)


@slow
@pytest.mark.parametrize("capability", [86, 90])
def test_no_spills_between_the_products_in_bfloat16(capability):
    from mamba_scan.targets.gpu.resources import assemble

    for call in itertools.chain(*launches(BENCHMARKS[0], "bfloat16", capability)):
        built = assemble(call.compile(capability))
        for loop in built.loops:
            assert not any(built.opcodes[i].startswith(("LDL", "STL")) for i in loop)
