"""What each NVIDIA architecture has room for."""

from typing import NamedTuple

from mamba_scan.tiles import Device

WARP = 32
SCHEDULERS = 4
"""In each multiprocessor."""
RESERVED_SHARED_BYTES = 1 << 10
"""CUDA's own, for each program."""


class Limits(NamedTuple):
    """Of one multiprocessor."""

    shared_bytes: int
    warps: int
    programs: int


LIMITS = {
    "sm_80": Limits(164 << 10, 64, 32),
    "sm_86": Limits(100 << 10, 48, 16),
    "sm_89": Limits(100 << 10, 48, 24),
    "sm_90": Limits(228 << 10, 64, 32),
    "sm_100": Limits(228 << 10, 64, 32),
    "sm_120": Limits(100 << 10, 48, 24),
}


def limits(family: str) -> Limits:
    """A family that is not listed is taken to have the least."""
    return LIMITS.get(family, LIMITS["sm_86"])


def capability(device: Device) -> int:
    return int(device.family.removeprefix("sm_"))


def lack_of_shared_memory(needed: int, device: Device, what: str) -> str | None:
    room = limits(device.family).shared_bytes - RESERVED_SHARED_BYTES
    if needed <= room:
        return None
    return f"{what} may need {needed:,} bytes of shared memory, and the {device.kind} has {room:,}."
