import collections
import re

import jax
import numpy as np
import pytest

from mamba_scan import ConvGpuTiles, TileConfig
from mamba_scan.core.operator import Upstream
from mamba_scan.ops.conv.operands import Mode, Operands
from mamba_scan.ops.conv.operator import CONV
from mamba_scan.tiles import look_up
from tests.ops.conv import cases
from tests.support import ptx
from tests.support.emulation import imaginary_gpu

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")

from mamba_scan.ops.conv.gpu import launches  # noqa: E402
from mamba_scan.targets.gpu.launch import launches_of  # noqa: E402
from mamba_scan.targets.gpu.resources import assemble  # noqa: E402

H100, Array = imaginary_gpu(90), jax.ShapeDtypeStruct
both_directions = pytest.mark.parametrize("direction", ["forward", "backward"])


def launch_of(direction, batch, length, channels, dtype="bfloat16", flags=False, device=H100):
    x = Array((batch, length, channels), dtype)
    v = Operands(x, Array((1, 4, channels), "float32"), Array((1, channels), "float32"))
    if flags:
        flag = Array((batch, length), bool)
        v = v._replace(mask=flag, restarts=flag, initial_state=Array((batch, 3, channels), dtype))
    tiles = getattr(look_up(ConvGpuTiles, device, CONV.problem(v))[0], direction)
    arguments = (v,) if direction == "forward" else (v, Upstream(x))
    run = getattr(launches, direction)
    (launch,) = launches_of(lambda *v: run(*v, Mode(activation="silu"), tiles, device), *arguments)
    return launch


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
@pytest.mark.parametrize("tiles", [(8, 1, 1, 0), (2, 2, 8, 64)], ids=str)
def test_any_tiles_are_right(implementation, tiles):
    config = TileConfig(implementation, ConvGpuTiles(*tiles), ConvGpuTiles(*tiles))
    cases.assert_conforms(cases.draw((2, 50, 139, 3), ("slots", "mask")), config=config)


@both_directions
@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        ("bfloat16", False),
        pytest.param("bfloat16", True, marks=pytest.mark.slow),
        pytest.param("float32", False, marks=pytest.mark.slow),
    ],
)
def test_one_row_fills_the_chip_with_wide_accesses_and_no_spills(direction, dtype, flags):
    launch = launch_of(direction, 1, 4096, 2560, dtype, flags)
    assert launch.programs * launch.warps >= 4 * H100.cores
    opcodes = set(assemble(launch.compile(90)).opcodes)
    assert not [code for code in opcodes if re.match("STL|LDL|ATOM|RED|BAR", code)]
    moves = {code for code in opcodes if re.match("LDG|STG", code)} - (
        {"LDG.E"} if flags else set()
    )
    assert moves and all(".128" in code for code in moves)


def accesses(launch, program, monkeypatch):
    """The elements that one program touches, of buffers that exist only as sizes."""
    buffers, touched = launch.inputs | launch.outputs, collections.defaultdict(list)

    class Watched(ptx.memory.GlobalMemory):
        def __init__(self, *_):
            self.names = list(buffers)

        def read(self, addresses, dtype, count, threads=None):
            name = min(self.names, key=lambda name: abs(self.address_of(name) - addresses[0]))
            size = buffers[name].dtype.itemsize
            first = (addresses - self.address_of(name)) // size
            touched[name].append(
                (first[:, None] + np.arange(count * dtype.itemsize // size)).ravel()
            )
            return np.zeros((len(addresses), count), dtype)

        def write(self, addresses, values, threads):
            self.read(addresses, values.dtype, values.shape[1])

    monkeypatch.setattr(ptx.machine, "GlobalMemory", Watched)
    source = launch.compile(90).ptx.replace("%ctaid.x", str(program))
    ptx.run(source, 0, 1, launch.warps, launch.parameters, {}, {})
    return {name: np.concatenate(parts) for name, parts in touched.items()}


@both_directions
def test_each_array_is_moved_once_but_for_the_edges_of_a_span(direction, monkeypatch):
    launch = launch_of(direction, 1, 4096, 2560)
    _, span = launch.scalars["extent"]
    touched = accesses(launch, launch.programs // 2, monkeypatch)
    beyond = {"x": 3, "y": 0} if direction == "forward" else {"x": 6, "grad_y": 3, "grad_x": 0}
    for name, steps in beyond.items():
        assert len(touched[name]) == (span + steps) * launch.plan.tiles.channels, name


@both_directions
def test_the_last_program_of_a_huge_call_finds_its_own_memory(direction, monkeypatch):
    launch = launch_of(direction, 2**17, 16, 2560)
    buffers = launch.inputs | launch.outputs
    touched = accesses(launch, launch.programs - 1, monkeypatch)
    assert buffers["x"].size > 2**32
    assert {name: v.max() + 1 for name, v in touched.items()} == {
        name: kind.size for name, kind in buffers.items()
    }
