"""All that a CPU kernel is specialised on. Batch, length and channels are left to run time."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from mamba_scan._operands import CHUNK, Mode, axes_of
from mamba_scan.backends.cpu.emit import Int
from mamba_scan.tiles import CpuTiles

N = TypeVar("N", int, Int)


class Sizes(NamedTuple, Generic[N]):
    batch: N
    length: N
    channels: N


@dataclass(frozen=True)
class Plan:
    direction: str
    """One of "forward", "backward" or "step"."""
    inputs: tuple[tuple[str, str], ...]
    """The name and type of each buffer, in order."""
    outputs: tuple[tuple[str, str], ...]
    shared_weights: tuple[str, ...]
    """Weights that have one row for the whole batch."""
    mode: Mode
    tiles: CpuTiles
    states: int
    b_groups: int
    c_groups: int
    ragged: bool
    """Whether a band of channels ends inside a vector."""
    lanes: int

    @property
    def bands(self) -> int:
        return math.lcm(self.b_groups, self.c_groups)

    @property
    def pass_states(self) -> int:
        return math.gcd(self.states, self.tiles.states)

    def blocks_per_band(self, sizes: Sizes[N]) -> N:
        block = self.tiles.task_channels
        return (sizes.channels // self.bands + (block - 1)) // block

    def tasks(self, sizes: Sizes[N]) -> N:
        return sizes.batch * self.bands * self.blocks_per_band(sizes)

    def shape(self, name: str, sizes: Sizes[N]) -> list[N | int]:
        if name in ("grad_b", "grad_c"):  # partial sums, one for each task
            return [
                sizes.batch,
                self.blocks_per_band(sizes) * self.bands,
                sizes.length,
                self.states,
            ]
        extent: dict[str, N | int] = {
            "b": 1 if name in self.shared_weights else sizes.batch,
            "l": sizes.length,
            "d": sizes.channels,
            "s": self.states,
            "g": self.b_groups,
            "h": self.c_groups,
            "k": (sizes.length - 1) // CHUNK,
        }
        return [extent[axis] for axis in "b" + axes_of(name)]
