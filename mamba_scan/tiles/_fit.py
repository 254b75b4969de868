"""Adapts a table's tiles to one call."""

from dataclasses import replace

from mamba_scan._operands import CHUNK, Problem
from mamba_scan._rounding import ceil_div, power_of_two_from, round_up
from mamba_scan.tiles._config import (
    TPU_LANES,
    CpuTiles,
    Device,
    GpuTiles,
    TileConfig,
    Tiles,
    TpuTiles,
)
from mamba_scan.tiles._limits import SCHEDULERS
from mamba_scan.tiles._rule import FEWEST_SUMMED

_TASKS_PER_CORE = 4


def fit(tiles: Tiles, device: Device, direction: str, problem: Problem) -> Tiles:
    """Narrows tiles that are larger than the call, or that would leave cores idle."""
    width = power_of_two_from(problem.band_width)
    single_step = problem.length == 1 and direction == "forward"
    if isinstance(tiles, TpuTiles):
        steps = max(power_of_two_from(problem.length), CHUNK)
        return TpuTiles(min(tiles.steps, steps), min(tiles.channels, max(width, TPU_LANES)))
    if isinstance(tiles, GpuTiles):
        channels = min(tiles.channels, max(width, tiles.channels // tiles.warps))
        tiles = replace(tiles, channels=channels)
        return replace(tiles, steps=tiles.fewest_steps) if single_step else tiles
    channels = min(tiles.channels, max(width, 4))
    states = min(tiles.states * tiles.channels // channels, 8)  # to keep the registers as full
    # A single step streams through the state, which goes fastest in long runs.
    task = min(4096 if single_step else tiles.task_channels, max(width, channels))
    narrowest = channels if direction == "forward" else max(channels, FEWEST_SUMMED)
    while task > narrowest and _blocks(problem, task) < _TASKS_PER_CORE * device.cores:
        task //= 2
    return CpuTiles(states, channels, task)


def balanced(tiles: Tiles, device: Device, direction: str, problem: Problem) -> Tiles:
    """Finer tiles, where a call would load a GPU unevenly yet is too large to split in time."""
    if not isinstance(tiles, GpuTiles):
        return tiles

    def programs(tiles: GpuTiles) -> int:
        return _blocks(problem, tiles.channels) * ceil_div(problem.states, tiles.states)

    def busiest(tiles: GpuTiles) -> int:
        return ceil_div(programs(tiles), device.cores) * tiles.warps

    if direction == "forward":
        uneven = 2 / 3 < programs(tiles) * tiles.warps / (SCHEDULERS * device.cores) <= 3 / 2
        if uneven and 2 * tiles.fewest_steps <= tiles.steps:
            # Twice the warps with half the work each, for 8% more instructions.
            return replace(tiles, thread_channels=1)
    else:
        uneven = programs(tiles) >= device.cores and tiles.channels > FEWEST_SUMMED
    if not uneven or tiles.warps == 1:
        return tiles
    half = replace(tiles, channels=tiles.channels // 2)
    return half if busiest(half) <= 0.8 * busiest(tiles) else tiles


def resized_for_tpu(config: TileConfig, steps: int | None, channels: int | None) -> TileConfig:
    """With these sizes, where given, rounded up to what a TPU can hold."""

    def resized(tiles: Tiles) -> TpuTiles:
        assert isinstance(tiles, TpuTiles)
        return TpuTiles(
            round_up(int(steps or tiles.steps), CHUNK),
            round_up(int(channels or tiles.channels), TPU_LANES),
        )

    return TileConfig(config.implementation, resized(config.forward), resized(config.backward))


def _blocks(problem: Problem, channels: int) -> int:
    return problem.batch * problem.bands * ceil_div(problem.band_width, channels)
