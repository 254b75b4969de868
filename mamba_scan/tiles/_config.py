"""Tile shapes. Any that can be constructed is right for every input; only speed differs."""

from dataclasses import dataclass

from mamba_scan._operands import CHUNK

DIRECTIONS = ("forward", "backward")
WARP, TPU_LANES = 32, 128


@dataclass(frozen=True)
class Device:
    """What tiles are chosen for."""

    implementation: str
    kind: str
    """The model, such as "NVIDIA H100 80GB HBM3". Measured tiles hold for one kind."""
    family: str
    """The instruction set, such as "sm_90" or "avx2". Modelled tiles hold for a family."""
    cores: int
    """CPUs, a GPU's multiprocessors, or a TPU's cores."""


@dataclass(frozen=True)
class GpuTiles:
    """Tiles of the `"triton"` kernels. All but `warps_per_sm` are powers of two."""

    states: int
    """States that one program owns."""
    channels: int
    """Channels that one program owns."""
    thread_states: int
    """States in one thread's registers."""
    thread_channels: int
    """Channels in one thread's registers."""
    steps: int
    """Steps unrolled between two exchanges with memory."""
    warps_per_sm: int = 8
    """The sequence is split across programs until each multiprocessor has about this many warps."""

    def __post_init__(self) -> None:
        _check_power_of_two(self, "states", 1, 256)
        _check_power_of_two(self, "channels", 1, 512)
        _check_power_of_two(self, "thread_states", 1, min(self.states, 16))
        _check_power_of_two(self, "thread_channels", 1, min(self.channels, 8))
        _check_power_of_two(self, "steps", 2, CHUNK)
        _check_range(self, "warps_per_sm", 0, 64)
        if not WARP <= self.threads <= 16 * WARP:
            raise ValueError(f"{self} has {self.threads} threads a program; expected 32 to 512.")
        if self.steps < self.fewest_steps:
            raise ValueError(f"{self} needs {self.fewest_steps} steps to give each warp a share.")
        if self.thread_updates > 512:
            raise ValueError(
                f"{self} unrolls {self.thread_updates} updates a thread; expected at most 512."
            )

    @property
    def threads(self) -> int:
        return self.states // self.thread_states * (self.channels // self.thread_channels)

    @property
    def warps(self) -> int:
        return self.threads // WARP

    @property
    def fewest_steps(self) -> int:
        """With fewer, several warps would stage the same inputs at the same address."""
        return 2 if self.warps == 1 else max(2, self.threads // min(self.states, self.channels))

    @property
    def thread_updates(self) -> int:
        """State updates that a thread makes in one trip of the unrolled loop."""
        return self.thread_states * self.thread_channels * self.steps


@dataclass(frozen=True)
class CpuTiles:
    """Tiles of the `"numba"` kernels. All are powers of two."""

    states: int
    """States held in registers at once. If this does not divide S, a smaller power of two does."""
    channels: int
    """Channels held in registers at once."""
    task_channels: int
    """Channels that a thread takes at a time."""

    def __post_init__(self) -> None:
        _check_power_of_two(self, "states", 1, 8)
        _check_power_of_two(self, "channels", 4, 64)
        _check_power_of_two(self, "task_channels", self.channels, 4096)


@dataclass(frozen=True)
class TpuTiles:
    """Tiles of the `"pallas"` kernels: the block of `x` that is in VMEM at a time."""

    steps: int
    """A multiple of 32."""
    channels: int
    """A multiple of 128."""

    def __post_init__(self) -> None:
        for name, unit in (("steps", CHUNK), ("channels", TPU_LANES)):
            _check_range(self, name, unit, 1 << 16)
            if getattr(self, name) % unit:
                raise ValueError(f"{name} is {getattr(self, name)}; expected a multiple of {unit}.")


Tiles = GpuTiles | CpuTiles | TpuTiles
TILE_TYPES: dict[str, type[Tiles]] = {"triton": GpuTiles, "numba": CpuTiles, "pallas": TpuTiles}


@dataclass(frozen=True)
class TileConfig:
    """The tiles of both directions, for one back end."""

    implementation: str
    forward: Tiles
    backward: Tiles

    def __post_init__(self) -> None:
        if self.implementation not in TILE_TYPES:
            raise ValueError(
                f"implementation is {self.implementation!r}; those with tiles are "
                f"{', '.join(map(repr, TILE_TYPES))}."
            )
        expected = TILE_TYPES[self.implementation]
        for direction in DIRECTIONS:
            if not isinstance(tiles := getattr(self, direction), expected):
                raise TypeError(
                    f"{direction} is a {type(tiles).__name__}; {self.implementation!r} takes "
                    f"mamba_scan.{expected.__name__}."
                )

    def with_part(self, direction: str, tiles: Tiles) -> "TileConfig":
        parts = {"forward": self.forward, "backward": self.backward, direction: tiles}
        return TileConfig(self.implementation, **parts)


def _check_range(tiles: Tiles, name: str, least: int, most: int) -> None:
    value = getattr(tiles, name)
    if type(value) is not int:
        raise TypeError(f"{name} is {value!r}; expected an int.")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; expected {least} to {most}.")


def _check_power_of_two(tiles: Tiles, name: str, least: int, most: int) -> None:
    _check_range(tiles, name, least, most)
    if (value := getattr(tiles, name)).bit_count() != 1:
        raise ValueError(f"{name} is {value}; expected a power of two.")
