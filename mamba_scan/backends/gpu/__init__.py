"""The `"triton"` back end: Gluon kernels for NVIDIA GPUs. Triton is imported on first use."""

import sys
from importlib import metadata
from typing import TYPE_CHECKING

import jax
from jax import Array

from mamba_scan._operands import Mode, Operands, Results
from mamba_scan.backends._unavailable import Unavailable
from mamba_scan.tiles import Device, GpuTiles

if TYPE_CHECKING:
    from mamba_scan.backends.gpu.launches import Launch

PLATFORM = "cuda"

# The launch reaches into both, so only versions that it was tested with will do.
_TESTED = {"jax-triton": ("0.4.1",), "triton": ("3.6.", "3.7.", "3.8.", "3.9.")}
_INSTALL = "pip install jax-triton==0.4.1 'triton>=3.7,<3.10'"


def probe() -> Device:
    device = find_device()
    if capability(device) < 80:
        raise Unavailable(f"it needs sm_80 or later, and the {device.kind} is {device.family}.")
    _check_install()
    return device


def forward(v: Operands, mode: Mode, tiles: GpuTiles, device: Device) -> Results:
    from mamba_scan.backends.gpu import launches

    return launches.forward(lambda call: launch(call, device), v, mode, tiles, device)


def backward(
    v: Operands, upstream: Results, mode: Mode, tiles: GpuTiles, device: Device
) -> Operands:
    from mamba_scan.backends.gpu import launches

    return launches.backward(lambda call: launch(call, device), v, upstream, mode, tiles, device)


def launch(call: "Launch", device: Device) -> list[Array]:
    from mamba_scan.backends.gpu import jax_launch

    return jax_launch.launch(call, capability(device))


def capability(device: Device) -> int:
    return int(device.family.removeprefix("sm_"))


def find_device() -> Device:
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        raise Unavailable("JAX finds no NVIDIA GPU to compile for.") from None
    family = "sm_" + gpu.compute_capability.replace(".", "")
    return Device("triton", gpu.device_kind, family, gpu.core_count)


def _check_install() -> None:
    python = "" if sys.version_info >= (3, 12) else "on Python 3.12 or later, "
    for package, tested in _TESTED.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = None
        if not (found and found.startswith(tested)):
            problem = f"{found} is untested" if found else "is not installed"
            raise Unavailable(
                f"{package} {problem}. To cure that, {python}run: {_INSTALL}", curable=True
            )

    from jax_triton import triton_lib

    if not hasattr(triton_lib.cb.CUDABackend, "gluon_to_ttgir"):
        raise Unavailable(f"jax-triton cannot use this Triton. Run: {_INSTALL}", curable=True)
