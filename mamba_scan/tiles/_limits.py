"""What each chip has room for, and an upper bound on what tiles need with every option on."""

from typing import NamedTuple

from mamba_scan._operands import CHUNK
from mamba_scan._rounding import round_up
from mamba_scan.tiles._config import TPU_LANES, Device, GpuTiles, Tiles, TpuTiles


class GpuLimits(NamedTuple):
    """Of one multiprocessor."""

    shared_bytes: int
    warps: int
    programs: int


GPU_LIMITS = {
    "sm_80": GpuLimits(164 << 10, 64, 32),
    "sm_86": GpuLimits(100 << 10, 48, 16),
    "sm_89": GpuLimits(100 << 10, 48, 24),
    "sm_90": GpuLimits(228 << 10, 64, 32),
    "sm_100": GpuLimits(228 << 10, 64, 32),
    "sm_120": GpuLimits(100 << 10, 48, 24),
}
SCHEDULERS = 4
"""In each multiprocessor."""
RESERVED_SHARED_BYTES = 1 << 10
"""CUDA's own, for each program."""


def vmem_limit(device: Device) -> int:
    """All that a core has up to v4. Later ones have 64 MiB or more, which XLA needs too."""
    return (16 if device.kind.startswith(("TPU v2", "TPU v3", "TPU v4")) else 32) << 20


def gpu_limits(family: str) -> GpuLimits:
    """A family that is not listed is taken to have the least."""
    return GPU_LIMITS.get(family, GPU_LIMITS["sm_86"])


def misfit(tiles: Tiles, device: Device, direction: str, states: int) -> str | None:
    """Why these tiles do not fit on the device, if they do not."""
    if isinstance(tiles, GpuTiles):
        memory, needed = "shared memory", shared_bytes(tiles, direction)
        room = gpu_limits(device.family).shared_bytes - RESERVED_SHARED_BYTES
    elif isinstance(tiles, TpuTiles):
        memory, needed, room = "VMEM", vmem_bytes(tiles, direction, states), vmem_limit(device)
    else:
        return None
    if needed <= room:
        return None
    return (
        f"at S = {states}, the {direction} with {tiles} may need {needed:,} bytes of {memory}, "
        f"and the {device.kind} has {room:,}."
    )


def shared_bytes(tiles: GpuTiles, direction: str) -> int:
    states, channels, steps = tiles.states, tiles.channels, tiles.steps
    patch = states * channels
    if direction == "forward":
        return 4 * (steps * 2 * (channels + states) + steps * patch // tiles.thread_states)
    staged = CHUNK * (4 * channels + states) + steps * (2 * channels + states)
    exchanged = steps * patch // min(tiles.thread_states, tiles.thread_channels)
    return 4 * (staged + CHUNK // steps * patch + exchanged)


def vmem_bytes(tiles: TpuTiles, direction: str, states: int) -> int:
    """Blocks are double-buffered, and padded to 8 sublanes by 128 lanes."""
    chunks, rows = tiles.steps // CHUNK, round_up(states, 8)
    state, by_step = rows * tiles.channels, tiles.steps * tiles.channels
    columns, flags = chunks * rows * TPU_LANES, tiles.steps * TPU_LANES
    if direction == "forward":
        blocks, scratch = 4 * by_step + (chunks + 3) * state + 2 * columns + flags, state
    else:
        blocks, scratch = 7 * by_step + (chunks + 6) * state + 4 * columns + flags, CHUNK * state
    spilled = 24 * CHUNK * tiles.channels + 8 * state + 4 * rows * TPU_LANES
    return 4 * (2 * blocks + scratch + spilled)
