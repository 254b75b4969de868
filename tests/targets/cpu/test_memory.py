"""The kernels touch no byte that is not theirs, and keep none."""

import concurrent.futures
import ctypes
import math
import mmap

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import psutil
import pytest

from mamba_scan import compute_mamba_scan
from mamba_scan.targets.cpu import handler, library, machine, xla_abi
from mamba_scan.targets.cpu.plan import Sizes
from tests.ops.mamba1.test_cpu import plans
from tests.support import cases

pytestmark = pytest.mark.usefixtures("on_cpu")


class Guarded:
    """Allocates between two pages that fault when touched, flush against one of them."""

    def __init__(self, at_end):
        self.at_end, self.kept = at_end, []

    def allocate(self, size):
        page, inner = mmap.PAGESIZE, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        start = self.address(ctypes.c_char.from_buffer(mmap.mmap(-1, inner + 2 * page)))
        for guard in (start, start + page + inner):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
        return start + page + (inner - size if self.at_end else 0)

    def address(self, value):
        self.kept.append(value)
        return ctypes.addressof(value)

    def words(self, values):
        return self.address((ctypes.c_int64 * len(values))(*values))


def call_directly(plan, sizes, memory):
    """As XLA would, but with buffers and scratch space guarded. A stray access is fatal."""
    malloc = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(memory.allocate)
    free = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda _: None)
    host = machine.host()
    code = library._machine_code(library.custom_call_target(plan, host), plan, host)
    contents = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, function in ("malloc", malloc), ("free", free):
        contents.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    linker = llvm.create_lljit_compiler(host.target(), use_jit_link=True)
    linked = contents.export_symbol(handler.ENTRY).link(linker, "guarded")

    no_pool = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda _: 0)
    api = xla_abi.Api(ThreadPool_NumThreads=ctypes.cast(no_pool, ctypes.c_void_p).value)
    frame, outputs = xla_abi.CallFrame(api=memory.address(api)), {}
    for side, buffers in ("args", plan.inputs), ("rets", plan.outputs):
        addresses = []
        for name, dtype in buffers:
            shape = plan.shape(name, sizes)
            size = math.prod(shape) * jnp.dtype(dtype).itemsize
            data = memory.allocate(size)
            ctypes.memset(data, 255 if side == "rets" else 1, size)
            if side == "rets":
                outputs[name] = (ctypes.c_char * size).from_address(data)
            fields = dict(dtype=xla_abi.DTYPES[dtype], data=data, rank=len(shape))
            addresses.append(memory.address(xla_abi.Buffer(**fields, dims=memory.words(shape))))
        getattr(frame, side).size = len(addresses)
        setattr(getattr(frame, side), side, memory.words(addresses))
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(linked[handler.ENTRY])
    assert run(ctypes.addressof(frame)) == 0
    return outputs


@pytest.mark.parametrize(
    ("length", "dtype", "reverse"),
    [(1, "float16", False), (33, "float32", False), (33, "bfloat16", True)],
)
def test_ragged_sizes_between_guard_pages(length, dtype, reverse):
    arrays = cases.draw((2, length, 6 * 19, 5), cases.EVERYTHING, dtype=dtype, groups=(2, 3))
    for plan in plans(arrays, reverse=reverse, delta_softplus=True):
        for width in (1, 19, 33):
            for steps in [1] if plan.name == "step" else [1, 31, 65]:
                for at_end in (False, True):
                    outputs = call_directly(plan, Sizes(2, steps, 6 * width), Guarded(at_end))
                    assert not [name for name, data in outputs.items() if b"\xff" * 4 in data.raw]


@pytest.mark.parametrize("channels", [1, 2])
def test_narrow_strips_between_guard_pages(channels):
    for plan in plans(cases.draw((2, 33, channels, 5), cases.EVERYTHING)):
        for steps in (1, 31, 65):
            for at_end in (False, True):
                outputs = call_directly(plan, Sizes(2, steps, channels), Guarded(at_end))
                assert not [name for name, data in outputs.items() if b"\xff" * 4 in data.raw]


@pytest.mark.slow
def test_100_000_calls_from_several_threads_use_flat_memory():
    arrays = jax.device_put(cases.draw((2, 64, 128, 16)))  # enough work for two threads a call
    scan = jax.jit(lambda v: compute_mamba_scan(**v))

    def calls(count):
        for _ in range(count):
            scan(arrays).block_until_ready()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(calls, [2_000] * 4))
        before = psutil.Process().memory_info().rss
        list(pool.map(calls, [25_000] * 4))
    assert psutil.Process().memory_info().rss - before < 3e6  # 30 bytes a call
