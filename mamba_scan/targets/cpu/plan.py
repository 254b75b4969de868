"""What the handler must know of a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from mamba_scan.targets.cpu.emit import Int, IntLike
from mamba_scan.targets.cpu.memory import Arena, Buffer

N = TypeVar("N", int, Int)
Buffers = tuple[tuple[str, str], ...]
"""The name and type of each buffer, in order."""


class Sizes(NamedTuple, Generic[N]):
    """Left to run time: the first three axes of `x`, and the entries of a pool."""

    batch: N
    length: N
    channels: N
    """Or heads."""
    entries: N | int = 0


@dataclass(frozen=True)
class Plan(ABC):
    """All that a kernel is specialised on. A subclass adds fields, which its `repr` must show."""

    name: str
    inputs: Buffers
    """`x` is first."""
    outputs: Buffers
    """One that has the name of an input is that input, overwritten."""

    @abstractmethod
    def shape(self, name: str, sizes: Sizes[N]) -> Sequence[N | int]:
        """Of a buffer. The handler refuses any other."""

    @abstractmethod
    def accepts(self, sizes: Sizes[Int]) -> Int:
        """Whether the kernel is right for these sizes."""

    @abstractmethod
    def tasks(self, sizes: Sizes[Int]) -> Int:
        """How many pieces of work there are, which threads take in any order."""

    @abstractmethod
    def cost(self, sizes: Sizes[Int]) -> IntLike:
        """Of all tasks, in about a third of a nanosecond. Small calls take fewer threads."""

    @abstractmethod
    def trace(self, sizes: Sizes[Int], buffers: dict[str, Buffer], task: Int, arena: Arena) -> None:
        """Emits the code of one task."""
