"""What a record says of the machine that made it."""

import contextlib
import os
import platform
import subprocess
from importlib import metadata
from typing import Any

import jax

from mamba_scan.core.choice import lowering_platform
from mamba_scan.targets import TARGETS
from mamba_scan.targets.unavailable import Unavailable


def describe_device() -> dict[str, Any]:
    device = jax.local_devices()[0]
    gpu, limit = device.platform == "gpu", (device.memory_stats() or {}).get("bytes_limit")
    driver, memory_gb = None, limit and limit / 2**30
    if gpu:
        with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
            query = ["--query-gpu=driver_version,memory.total", "--format=csv,noheader,nounits"]
            answer = subprocess.check_output(["nvidia-smi", "-i0", *query], text=True)
            driver, mib = answer.split(",")
            memory_gb = float(mib) / 1024
    torch = _version("torch")
    return {
        "jax": jax.__version__,
        "backend": device.platform,
        "devices": [str(each) for each in jax.local_devices()],
        "python": platform.python_version(),
        "device_kind": _probed_kind() or device.device_kind,
        "cpus": os.cpu_count(),
        "gpu": device.device_kind if gpu else None,
        "driver": driver,
        "gpu_memory_gb": memory_gb and round(memory_gb, 1),
        "torch": torch,
        "torch_cuda": _version("cuda-toolkit") if torch else None,
        **{package: _version(package) for package in ("triton", "numba")},
    }


def _probed_kind() -> str | None:
    """JAX calls every processor "cpu"."""
    for target in TARGETS.values():
        if target.default_on == lowering_platform():
            with contextlib.suppress(Unavailable):
                return target.load().probe().kind
    return None


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)
