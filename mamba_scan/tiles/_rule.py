"""Tiles for any state size on any device, and how tiles shrink to fit a small call.

The rule keeps the work and the registers of one thread the same at every state size. More states
mean more threads, programs or passes, so the cost of an update stays flat.
"""

from dataclasses import replace

from mamba_scan._operands import CHUNK, Problem
from mamba_scan.tiles._config import (
    TPU_LANES,
    WARP,
    CpuTiles,
    Device,
    GpuTiles,
    TileConfig,
    Tiles,
    TpuTiles,
)
from mamba_scan.tiles._limits import misfit

CPU_LANES = {"avx512": 16, "avx2": 8, "neon": 4, "sse": 4}
"""Float32 values in one vector register."""


def power_of_two_from(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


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
        # The backward writes partial sums of db and dc for each program's channels.
        channels=max(one_warp, 16 if forward else 32),
        thread_states=thread_states,
        thread_channels=2,
        steps=16 if forward else 8,
    )


def fit(tiles: Tiles, device: Device, direction: str, problem: Problem) -> Tiles:
    """Narrows tiles that are larger than the call, or that would leave cores idle."""
    width = power_of_two_from(problem.band_width)
    if isinstance(tiles, TpuTiles):
        steps = max(power_of_two_from(problem.length), CHUNK)
        return TpuTiles(min(tiles.steps, steps), min(tiles.channels, max(width, TPU_LANES)))
    if isinstance(tiles, GpuTiles):
        channels = min(tiles.channels, max(width, tiles.channels // tiles.warps))
        tiles = replace(tiles, channels=channels)
        single_step = problem.length == 1 and direction == "forward"
        return replace(tiles, steps=tiles.fewest_steps) if single_step else tiles
    channels = min(tiles.channels, max(width, 4))
    # A single step streams through the state, which goes fastest in long runs.
    longest = 4096 if problem.length == 1 and direction == "forward" else tiles.task_channels
    task_channels = min(longest, max(width, channels))
    # Narrower backward tasks would write more partial sums than they have inputs.
    narrowest = channels if direction == "forward" else max(channels, 32)
    rows = problem.batch * problem.bands
    while task_channels > narrowest and rows * -(-problem.band_width // task_channels) < (
        4 * device.cores
    ):
        task_channels //= 2
    states = min(tiles.states * tiles.channels // channels, 8)  # to keep the registers as full
    return CpuTiles(states, channels, task_channels)


def resized_for_tpu(config: TileConfig, steps: int | None, channels: int | None) -> TileConfig:
    """With these sizes, where given, rounded up to what a TPU can hold."""

    def resized(tiles: Tiles) -> TpuTiles:
        assert isinstance(tiles, TpuTiles)
        return TpuTiles(
            -(-int(steps or tiles.steps) // CHUNK) * CHUNK,
            -(-int(channels or tiles.channels) // TPU_LANES) * TPU_LANES,
        )

    return TileConfig(config.implementation, resized(config.forward), resized(config.backward))
