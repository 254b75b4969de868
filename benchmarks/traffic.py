"""Counts a GPU kernel's use of memory, from the addresses that its PTX makes in the emulator."""

from dataclasses import dataclass

import numpy as np

from mamba_scan import GpuTiles
from mamba_scan.ops.mamba1.gpu import counts
from mamba_scan.ops.mamba1.operands import CHUNK, Mode
from mamba_scan.targets.gpu.chip import WARP, capability
from mamba_scan.tiles import Device
from tests.support import ptx

_BANKS, _WORD, _SECTOR = 32, 4, 32


@dataclass
class Traffic:
    shared_cycles: float = 0
    """Of the multiprocessor's one port to shared memory, which its four schedulers share."""
    global_bytes: float = 0
    """In whole sectors, whether a cache or the device's memory serves them."""

    def add(self, access: ptx.Access) -> None:
        by_warp = (values.reshape(-1, WARP) for values in (access.addresses, access.active))
        for addresses, active in zip(*by_warp, strict=True):
            if access.shared:
                self.shared_cycles += shared_cycles(addresses, active, access.size, access.store)
            else:
                self.global_bytes += _SECTOR * len(np.unique(addresses[active] // _SECTOR))


def shared_cycles(addresses: np.ndarray, active: np.ndarray, size: int, store: bool) -> int:
    """For one warp. A cycle moves one word from each bank, and one register for each lane.

    A load fills two registers a cycle if every lane n reads the same as n ^ 1, or all as n ^ 2.
    NVIDIA's developer forum gives that rule for sm_70 to sm_75; it is assumed for later chips.
    """
    words, lanes = max(size // _WORD, 1), np.arange(WARP)
    paired = not store and any(
        (addresses == addresses[lanes ^ bit])[active].all() for bit in (1, 2)
    )
    cycles = 0
    for part in np.split(lanes, max(words // 2, 1) if paired else words):
        if active[part].any():
            touched = addresses[part][active[part], None] // _WORD + np.arange(words)
            cycles += np.bincount(np.unique(touched) % _BANKS).max()
    return int(cycles)


def count(
    device: Device, direction: str, tiles: GpuTiles, states: int, dtype: str, gated: bool = False
) -> Traffic:
    """In the steady state: the cycles for a warp's 32 updates, and the bytes for one."""

    def first_program(chunks: int) -> Traffic:
        v = counts.abstract_operands((1, chunks * CHUNK, 1536, states), dtype, gated)
        mode, total = Mode(delta_softplus=gated, checkpoints=True), Traffic()
        (launch,) = counts.launches_of(direction, v, mode, tiles, device)
        compiled = launch.compile(capability(device))
        inputs, outputs = (
            {name: np.zeros(kind.shape, kind.dtype) for name, kind in types.items()}
            for types in (launch.inputs, launch.outputs)
        )
        grid = compiled.shared_bytes, 1, tiles.warps
        ptx.run(compiled.ptx, *grid, launch.parameters, inputs, outputs, total.add)
        return total

    short, long = first_program(2), first_program(3)
    updates = CHUNK * tiles.states * tiles.channels
    return Traffic(
        (long.shared_cycles - short.shared_cycles) * WARP / updates,
        (long.global_bytes - short.global_bytes) / updates,
    )
