import re

import numpy as np
import pytest

from mamba_scan import GpuTiles, TileConfig
from mamba_scan.ops.mamba1.operands import Mode
from mamba_scan.ops.mamba1.operator import MAMBA1
from tests.support import cases, pools, ptx
from tests.support.emulation import imaginary_gpu

pytestmark = pytest.mark.gpu
counts = pytest.importorskip("mamba_scan.ops.mamba1.gpu.counts")


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "tiles",
    [(16, 32, 4, 2, 4, 0), (8, 16, 1, 2, 8, 32), (16, 32, 8, 1, 4, 8), (16, 16, 4, 1, 8, 8)],
    ids=str,
)
def test_any_tiles_are_right(implementation, tiles):
    config = TileConfig(implementation, GpuTiles(*tiles), GpuTiles(*tiles))
    arrays = cases.draw((2, 100, 40, 11), ("d", "segment_ids"), groups=(2, 1))
    cases.assert_conforms(arrays, config=config)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
@pytest.mark.parametrize("tiles", [(8, 32, 4, 2, 4, 0), (16, 32, 4, 2, 4, 8)], ids=str)
def test_slots_in_spans_of_several_chunks(implementation, tiles):
    """The first tiles leave the sequence whole. The second split it every 64 steps."""
    arrays, switches = pools.draw(MAMBA1, 270, ())
    switches += (("config", TileConfig(implementation, GpuTiles(*tiles), GpuTiles(*tiles))),)
    slots = pools.chunk_edges(270, 64)
    got = pools.solve(pools.scan, MAMBA1, switches, implementation, arrays, slots)
    cases.assert_accurate(got, pools.expected(MAMBA1, switches[:-1], arrays, slots))


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("shape", [(3 * 2**14, 16, 4096), (1, 24, 2**27)], ids=["rows", "one row"])
def test_the_last_program_of_a_huge_call_finds_its_own_memory(direction, shape, monkeypatch):
    """Runs one program against buffers that exist only as sizes, and watches its addresses."""
    batch, length, channels = shape
    v = counts.abstract_operands((batch, length, channels, 16), "bfloat16")
    tiles = GpuTiles(16, 32, 4, 2, 8)
    (launch,) = counts.launches_of(direction, v, Mode(checkpoints=True), tiles, imaginary_gpu(90))
    buffers = launch.inputs | launch.outputs
    lowest, highest = {}, {}

    class Watched(ptx.memory.GlobalMemory):
        def __init__(self, *_):
            self.names = list(buffers)

        def read(self, addresses, dtype, count, threads=None):
            name = min(self.names, key=lambda name: abs(self.address_of(name) - addresses[0]))
            size = buffers[name].dtype.itemsize
            offsets = (addresses - self.address_of(name)) // size
            highest[name] = max(
                highest.get(name, 0), offsets.max() + dtype.itemsize * count // size
            )
            lowest[name] = min(lowest.get(name, np.inf), offsets.min())
            return np.zeros((len(addresses), count), dtype)

        def write(self, addresses, values, threads):
            self.read(addresses, values.dtype, 1)

    monkeypatch.setattr(ptx.machine, "GlobalMemory", Watched)
    compiled = launch.compile(90)
    source = compiled.ptx.replace("%ctaid.x", str(launch.programs - 1))
    ptx.run(source, compiled.shared_bytes, 1, tiles.warps, launch.parameters, {}, {})

    assert lowest["x"] == (batch - 1) * length * channels + channels - tiles.channels
    assert highest["x"] == batch * length * channels > 2**31
    assert all(end <= buffers[name].size for name, end in highest.items())
    assert lowest.keys() == {name for name, kind in buffers.items() if kind.size > 1}
    for name in lowest.keys() - {"a", "d"}:
        assert lowest[name] >= buffers[name].size // batch * (batch - 1), name


def test_kernels_read_16_bits_as_they_are_and_use_no_atomics():
    v = counts.abstract_operands((1, 1001, 100, 16), "bfloat16")
    launches = counts.launches_of(
        "backward", v, Mode(checkpoints=True), GpuTiles(16, 32, 4, 2, 4), imaginary_gpu(90)
    )
    assert [launch.kernel.__name__ for launch in launches] == [
        "mamba_scan_summary",
        "mamba_scan_backward",
    ]
    x = launches[1].inputs["x"]
    assert (x.shape, x.dtype) == (v.x.shape, "bfloat16")
    for launch in launches:
        assert not re.search(r"\s(atom|red)\.", launch.compile(90).ptx)
