"""The `"numba"` back end: SIMD kernels, compiled at run time by Numba's LLVM."""

import functools

from mamba_scan.targets.unavailable import Unavailable
from mamba_scan.tiles import Device

PLATFORM = "cpu"

LANES = {"avx512": 16, "avx2": 8, "neon": 4, "sse": 4}
"""Float32 values in one vector register, by family."""


@functools.cache
def probe() -> Device:
    from mamba_scan.targets.cpu import machine, xla_abi  # LLVM is slow to import

    host = machine.host()
    if not (host.is_arm or host.triple.startswith("x86_64")) or "windows" in host.triple:
        raise Unavailable(f"it needs x86-64 or AArch64, on Linux or macOS; this is {host.triple}.")
    xla_abi.check_header()
    return host.device


def compiler() -> str:
    import llvmlite

    from mamba_scan.targets.cpu import machine

    return f"{llvmlite.__version__} {machine.host()}"
