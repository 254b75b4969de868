"""jaxlib's Triton runtime, which assembles PTX and launches it from a custom call."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax

from mamba_scan.targets.unavailable import Unavailable

TARGET = "triton_kernel_call_ffi"
ALIGNMENT = 16
"""Of every array, in bytes. The runtime refuses one that lies otherwise."""


class Compiled(NamedTuple):
    name: str
    ptx: str
    warps: int
    shared_bytes: int
    capability: int


def serialise(kernel: Compiled, programs: int, parameters: Sequence[int | None]) -> bytes:
    """The custom call's one attribute. A parameter of `None` takes the call's next buffer."""
    from jaxlib import gpu_triton  # importing it registers the custom call

    name, ptx, warps, shared_bytes, capability = kernel
    built = gpu_triton.TritonKernel(name, warps, 1, shared_bytes, ptx, "", capability)
    bound = [
        gpu_triton.create_array_parameter(0, ALIGNMENT)
        if value is None
        else gpu_triton.create_scalar_parameter(int(value), "i32")
        for value in parameters
    ]
    call = gpu_triton.TritonKernelCall(built, programs, 1, 1, bound)
    return zlib.compress(call.to_proto(name, b""), 1)


def check_interface() -> None:
    """The runtime is private to jaxlib. This raises `Unavailable` unless it takes our call."""
    try:
        from jaxlib import gpu_triton

        serialise(Compiled("kernel", "", 1, 0, 80), 1, [None, 1])
        vars(gpu_triton)["_cuda_triton"].registrations()[TARGET]
    except (ImportError, AttributeError, KeyError, TypeError):
        raise Unavailable(
            f"it does not know the Triton runtime of JAX {jax.__version__}. Upgrade mamba_scan, "
            "or run: pip install 'jax[cuda13]<0.13'",
            curable=True,
        ) from None
