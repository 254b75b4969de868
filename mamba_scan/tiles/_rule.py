"""Tiles for any state size on any device.

The rule keeps the work and the registers of one thread the same at every state size. More states
mean more threads, programs or passes, so the cost of an update stays flat.
"""

from mamba_scan._operands import CHUNK
from mamba_scan._rounding import power_of_two_from
from mamba_scan.tiles._config import (
    TPU_LANES,
    WARP,
    CpuTiles,
    Device,
    GpuTiles,
    Tiles,
    TpuTiles,
)
from mamba_scan.tiles._limits import misfit

CPU_LANES = {"avx512": 16, "avx2": 8, "neon": 4, "sse": 4}
"""Float32 values in one vector register."""

FEWEST_SUMMED = 32
"""Channels that a backward sums db and dc over. With fewer, the partial sums outgrow its inputs."""


def by_rule(device: Device, direction: str, states: int) -> Tiles:
    if device.implementation == "numba":
        # Wide tasks read long runs of memory, but their states must stay in the second-level cache.
        task_channels = min(max(8192 // power_of_two_from(states), 128), 1024)
        return CpuTiles(2, 2 * CPU_LANES[device.family], task_channels)
    if device.implementation == "pallas":
        # The state stays in about 16 vector registers, and the rest in VMEM.
        channels = min(max(16 * 1024 // power_of_two_from(states), TPU_LANES), 1024)
        roomy = (TpuTiles(steps, channels) for steps in (512, 256, 128, 64))
        fitting = (tiles for tiles in roomy if not misfit(tiles, device, direction, states))
        return next(fitting, TpuTiles(CHUNK, channels))
    forward = direction == "forward"
    states = min(power_of_two_from(states), 64 if forward else 32)
    thread_states = min(states, 4)
    one_warp = WARP * 2 * thread_states // states
    return GpuTiles(
        states=states,
        channels=max(one_warp, 16 if forward else FEWEST_SUMMED),
        thread_states=thread_states,
        thread_channels=2,
        steps=16 if forward else 8,
    )
