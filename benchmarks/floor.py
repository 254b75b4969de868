"""An update on one core, against its multiply-adds alone: python -m benchmarks.floor"""

import ctypes
import math
import os
import statistics
import time
from collections.abc import Callable

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from benchmarks.overheads import sampler
from mamba_scan.bench import Case, device_lock, interleave
from mamba_scan.targets.cpu import LANES, emit, machine
from mamba_scan.targets.cpu.memory import Arena, Span
from mamba_scan.targets.cpu.simd import fma

SHAPE = (2, 1024, 512, 64)
MULTIPLY_ADDS = {"fwd": 9, "fwd_bwd": 9 + 16}
"""In the kernels' inner loops, for one update; a multiplication counts as one."""

_CHAINS, _ROUNDS = 12, 2_000_000


def multiply_adds() -> Callable[[], float]:
    """A sampler of the milliseconds for one multiply-add of one value, with none waiting."""
    host, module, chains = machine.host(), ir.Module(), Span(0, _CHAINS)
    lanes = LANES[host.family]

    def body(address: emit.Int) -> None:
        values = Arena((address + 63) & -64).array(_CHAINS + 1, width=lanes)
        totals, factor = emit.Variable(values[chains]), values[_CHAINS]
        for _ in emit.loop(_ROUNDS):
            totals.value = fma(totals.value, factor, factor)
        values[chains] = totals.value

    emit.define(module, "run", 1, body)
    engine = llvm.create_mcjit_compiler(host.optimise(module), host.target())
    engine.finalize_object()
    memory = np.zeros(1024, np.float32)

    def sample() -> float:
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("run"))
        start = time.perf_counter()
        run(memory.ctypes.data)
        return 1e3 * (time.perf_counter() - start) / (_ROUNDS * _CHAINS * lanes)

    return sample


def main() -> None:
    print("| mode | ns an update | floor | ratio |\n| --- | --- | --- | --- |")
    for mode, count in MULTIPLY_ADDS.items():
        sides = {"scan": sampler(Case(*SHAPE, mode).work()), "floor": multiply_adds()}
        scan, one = map(statistics.median, interleave(sides, 15).values())
        update, floor = 1e6 * scan / math.prod(SHAPE), 1e6 * count * one
        print(f"| {mode} | {update:.2f} | {floor:.2f} | {update / floor:.2f} |")


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with device_lock():
        main()
