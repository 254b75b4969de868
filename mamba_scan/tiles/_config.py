"""What tiles are, and what they are chosen for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from mamba_scan._rounding import ceil_div

DIRECTIONS = ("forward", "backward")


@dataclass(frozen=True)
class Device:
    """The chip that a back end runs on."""

    implementation: str
    kind: str
    """The model, such as "NVIDIA H100 80GB HBM3". Measured tiles hold for one kind."""
    family: str
    """The instruction set, such as "sm_90" or "avx2". Modelled tiles hold for a family."""
    cores: int
    """CPUs, a GPU's multiprocessors, or a TPU's cores."""


@dataclass(frozen=True)
class Problem:
    """The sizes of a call: all that the choice of back end and tiles may depend on."""

    batch: int
    length: int
    channels: int
    """Of all heads together."""
    states: int
    """The states of a channel, or a convolution's taps."""
    dtype: str = "float32"
    """The type of `x`."""
    bands: int = 1
    """Equal runs of channels, each within one group of every grouped array."""
    head_size: int = 1
    """The channels of a head."""
    has_slots: bool = False
    has_float64_state: bool = False

    @property
    def band_width(self) -> int:
        return self.channels // self.bands

    @property
    def heads(self) -> int:
        return self.channels // self.head_size

    def blocks(self, channels: int) -> int:
        """How many blocks of so many channels cover every band of every row."""
        return self.batch * self.bands * ceil_div(self.band_width, channels)


@dataclass(frozen=True)
class Tiles(ABC):
    """How one back end cuts one operator into pieces. A subclass adds fields, all integers.

    Any tiles that can be constructed are right for every input; only speed differs.
    """

    op: ClassVar[str]
    implementation: ClassVar[str]
    kernel_version: ClassVar[int] = 1
    """Raised when the kernels change so much that earlier timings no longer rank their tiles."""

    @classmethod
    @abstractmethod
    def by_rule(cls, device: Device, direction: str, problem: Problem) -> Self:
        """Good tiles for any call that no table lists."""

    @classmethod
    @abstractmethod
    def candidates(
        cls, device: Device, direction: str, problem: Problem
    ) -> Iterable[tuple[int, ...]]:
        """The fields of the tiles that the tuner tries. It skips those that are no valid tiles."""

    @classmethod
    @abstractmethod
    def tuning_shapes(cls) -> list[tuple[int, ...]]:
        """What is tuned by default, the most used first."""

    @classmethod
    def too_thin(cls, problem: Problem) -> bool:
        """Whether the call gives each task so little to do that `xla` is faster."""
        return False

    def fit(self, device: Device, direction: str, problem: Problem) -> Self:
        """Narrowed where they are larger than the call, or would leave cores idle."""
        return self

    def balanced(self, device: Device, direction: str, problem: Problem) -> Self:
        """Adapted to the call by a model of the chip. Tiles that were timed are spared this."""
        return self

    def resized(self, steps: int | None, channels: int | None) -> Self | None:
        """With `seq_tile_size` and `dim_tile_size`, or `None` if these tiles ignore them."""
        return None

    def misfit(self, device: Device, direction: str, problem: Problem) -> str | None:
        """Why the device has no room for these tiles, if so."""
        return None

    def waste(self, device: Device, direction: str, problem: Problem) -> str | None:
        """Why the compiler's counts show that these tiles are not worth timing, if so."""
        return None

    def check_range(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        if type(value) is not int:
            raise TypeError(f"{name} is {value!r}; expected an int.")
        if not least <= value <= most:
            raise ValueError(f"{name} is {value}; expected {least} to {most}.")

    def check_power_of_two(self, name: str, least: int, most: int) -> None:
        self.check_range(name, least, most)
        if (value := getattr(self, name)).bit_count() != 1:
            raise ValueError(f"{name} is {value}; expected a power of two.")


@dataclass(frozen=True)
class TileConfig:
    """The tiles of both directions, for one back end of one operator."""

    implementation: str
    forward: Tiles
    backward: Tiles

    def __post_init__(self) -> None:
        kinds = Tiles.__subclasses__()
        fitting = [kind for kind in kinds if kind.implementation == self.implementation]
        if not fitting:
            names = ", ".join(sorted({repr(kind.implementation) for kind in kinds}))
            raise ValueError(
                f"implementation is {self.implementation!r}; those with tiles are {names}."
            )
        for direction in DIRECTIONS:
            if type(tiles := getattr(self, direction)) not in fitting:
                raise TypeError(
                    f"{direction} is a {type(tiles).__name__}; {self.implementation!r} takes "
                    f"{' or '.join(f'mamba_scan.{kind.__name__}' for kind in fitting)}."
                )
            fitting = [type(tiles)]

    def with_part(self, direction: str, tiles: Tiles) -> "TileConfig":
        parts = {"forward": self.forward, "backward": self.backward, direction: tiles}
        return TileConfig(self.implementation, **parts)
