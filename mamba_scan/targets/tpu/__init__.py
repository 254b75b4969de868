"""The `"pallas"` back end: kernels for TPUs."""

import jax

from mamba_scan.targets.unavailable import Unavailable
from mamba_scan.tiles import Device

PLATFORM = "tpu"
INTERPRET: object = False
"""For `pallas_call`."""

LANES = 128


def probe() -> Device:
    device = jax.sharding.get_abstract_mesh().abstract_device
    try:
        device = device or jax.local_devices(backend="tpu")[0]
    except RuntimeError:
        raise Unavailable("JAX finds no TPU to compile for.") from None
    return Device("pallas", device.device_kind, "tpu", device.num_cores)


def compiler() -> str:
    return jax.__version__


def vmem_limit(device: Device) -> int:
    """All that a core has up to v4. Later ones have 64 MiB or more, which XLA needs too."""
    return (16 if device.kind.startswith(("TPU v2", "TPU v3", "TPU v4")) else 32) << 20
