"""The `"triton"` back end: kernels for NVIDIA GPUs. Triton is imported on first use."""

from importlib import metadata

import jax

from mamba_scan.targets.gpu import runtime
from mamba_scan.targets.gpu.chip import capability
from mamba_scan.targets.unavailable import Unavailable
from mamba_scan.tiles import Device

PLATFORM = "cuda"

# Gluon is experimental, so only versions that the kernels were tested with will do.
_TESTED_TRITON = ("3.6.", "3.7.", "3.8.", "3.9.")


def probe() -> Device:
    device = find_device()
    if capability(device) < 80:
        raise Unavailable(f"it needs sm_80 or later, and the {device.kind} is {device.family}.")
    _check_triton()
    runtime.check_interface()
    return device


def compiler() -> str:
    return metadata.version("triton")


def find_device() -> Device:
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        raise Unavailable("JAX finds no NVIDIA GPU to compile for.") from None
    family = "sm_" + gpu.compute_capability.replace(".", "")
    return Device("triton", gpu.device_kind, family, gpu.core_count)


def _check_triton() -> None:
    try:
        found = metadata.version("triton")
    except metadata.PackageNotFoundError:
        found = None
    if not (found and found.startswith(_TESTED_TRITON)):
        problem = f"{found} is untested" if found else "is not installed"
        cure = "pip install 'triton>=3.6,<3.10'"
        raise Unavailable(f"Triton {problem}. To cure that, run: {cure}", curable=True)
