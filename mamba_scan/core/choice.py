"""Chooses the back end and the tiles for a call."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from mamba_scan.core.operator import Operator
from mamba_scan.targets import TARGETS, running_on
from mamba_scan.targets.unavailable import Unavailable
from mamba_scan.tiles import DIRECTIONS, Device, Problem, TileConfig, Tiles, look_up, tuned_table

Implementation = Literal["triton", "pallas", "numba", "xla", "reference"]
IMPLEMENTATIONS = get_args(Implementation)
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

_DEFAULTS = {target.default_on: name for name, target in TARGETS.items()}
_LARGEST = 1 << 30  # offsets are 64-bit, but steps and programs are counted in 32

_warned: set[str] = set()


class Request(NamedTuple):
    """What the caller asked for."""

    implementation: str | None = None
    config: TileConfig | None = None
    tile_steps: int | None = None
    tile_channels: int | None = None

    @classmethod
    def checked(
        cls, op: Operator, implementation: Any, config: Any, steps: Any, channels: Any
    ) -> "Request":
        if implementation not in (None, *IMPLEMENTATIONS):
            names = ", ".join(map(repr, IMPLEMENTATIONS))
            raise ValueError(
                f"implementation is {implementation!r}; expected None or one of {names}."
            )
        for name, size in (("seq_tile_size", steps), ("dim_tile_size", channels)):
            if size is not None and not isinstance(size, int | np.integer):
                raise TypeError(f"{name} is {size!r}; expected an int or None.")
            if size is not None and size < 1:
                raise ValueError(f"{name} is {size}; expected a positive size.")
        if config is None:
            return cls(implementation, None, steps, channels)
        if not isinstance(config, TileConfig):
            kind = type(config).__name__
            raise TypeError(f"config is a {kind}; expected a mamba_scan.TileConfig.")
        if config.forward.op != op.name:
            raise ValueError(
                f"config has tiles for {config.forward.op!r}, and this is {op.name!r}."
            )
        if implementation not in (None, config.implementation):
            raise ValueError(
                f"config has tiles for {config.implementation!r}, but implementation is "
                f"{implementation!r}."
            )
        return cls(config.implementation, config, steps, channels)


@dataclass(frozen=True)
class Explanation:
    """Which back end serves a call, with which tiles, and why."""

    implementation: str
    reason: str
    config: TileConfig | None = None
    source: str | None = None
    """Where the tiles come from: "argument", "tuned", "measured" or "modelled"."""
    device: Device | None = None
    curable: bool = field(default=False, repr=False)
    """Whether something could be done to give this call a faster back end."""

    def __str__(self) -> str:
        lines = [f"{self.implementation}: {self.reason}"]
        if self.config and self.device:
            lines += [
                f"{self.source} tiles for {self.device.kind}:",
                f"  forward   {self.config.forward}",
                f"  backward  {self.config.backward}",
            ]
        return "\n".join(lines)

    def tiles(self, direction: str, problem: Problem) -> Tiles:
        """Raises a `ValueError` if the device has no room for them."""
        assert self.device
        tiles = getattr(self.config, direction)
        if fault := tiles.misfit(self.device, direction, problem):
            name = self.implementation
            raise ValueError(f"implementation={name!r} cannot serve this call: {fault}")
        return tiles


def lowering_platform(device: Any = None) -> str:
    """The name that lowering gives a device's platform, where "gpu" is "cuda" or "rocm"."""
    device = device or jax.default_device.value or jax.default_backend()
    platform = device if isinstance(device, str) else device.platform
    if platform != "gpu":
        return platform
    amd = jax.default_backend() == "gpu" and "rocm" in jax.devices()[0].client.platform_version
    return "rocm" if amd else "cuda"


def choose(
    op: Operator, request: Request, problem: Problem, platform: str, export: bool = False
) -> Explanation:
    """Raises a `ValueError` if the caller named a back end that cannot serve the call."""
    name, reason = request.implementation, "asked for by name"
    if name is None and export:
        return Explanation("xla", "an exported function must run anywhere")
    if name is None:
        return _by_default(op, request, problem, platform)
    if name not in TARGETS:
        return Explanation(name, reason)
    try:
        kind, device = _probe(op, name, problem, platform)
    except Unavailable as refusal:
        raise ValueError(f"implementation={name!r} cannot serve this call: {refusal}") from None
    return Explanation(name, reason, *_tiles(kind, device, request, problem), device)


def warn_if_curable(choice: Explanation) -> None:
    if choice.curable and choice.reason not in _warned:
        _warned.add(choice.reason)
        warnings.warn(f"mamba_scan is using its slower 'xla' path. {choice.reason}", stacklevel=2)


def _by_default(op: Operator, request: Request, problem: Problem, platform: str) -> Explanation:
    """The platform's usual back end, unless another is known to be faster, or the kernels fail."""
    usual, reason = _DEFAULTS.get(platform, "xla"), f"the default on {platform}"
    if not (name := _DEFAULTS.get(platform) or running_on(platform)):
        return Explanation("xla", reason)
    try:
        kind, device = _probe(op, name, problem, platform)
        tuned = _tuned_winner(kind, device, problem)
        if not (tuned or problem.has_slots) and kind.too_thin(problem):
            return Explanation("xla", f"it is faster than {name!r} at sizes this small")
        if (winner := tuned or usual) != usual:
            reason = f"tune found it faster than {usual!r} at sizes like these"
        if winner == "xla":
            return Explanation("xla", reason)
        if TARGETS[name].needs_proof:
            from mamba_scan.core.proof import prove  # it makes calls, and so imports this module

            prove(op, device, problem)
    except Unavailable as refusal:
        if usual != "xla" or refusal.curable:
            reason = f"{name!r} cannot serve this call: {refusal}"
        return Explanation("xla", reason, curable=refusal.curable)
    return Explanation(name, reason, *_tiles(kind, device, request, problem), device)


def _tuned_winner(kind: type[Tiles], device: Device, problem: Problem) -> str | None:
    """The back end that the user's table makes the default, if it has room for this call."""
    table = tuned_table(kind, device)
    if (winner := table.winner(problem) if table else None) == kind.implementation:
        config, _ = look_up(kind, device, problem)
        if any(getattr(config, way).misfit(device, way, problem) for way in DIRECTIONS):
            return None
    return winner


def _tiles(
    kind: type[Tiles], device: Device, request: Request, problem: Problem
) -> tuple[TileConfig, str]:
    """The tiles, and their source."""
    given = request.config
    config, source = (given, "argument") if given else look_up(kind, device, problem)
    if request.tile_steps or request.tile_channels:
        sizes = request.tile_steps, request.tile_channels
        forward, backward = config.forward.resized(*sizes), config.backward.resized(*sizes)
        if forward and backward:
            return replace(config, forward=forward, backward=backward), "argument"
    return config, source


def _probe(op: Operator, name: str, problem: Problem, platform: str) -> tuple[type[Tiles], Device]:
    target = TARGETS[name].load()
    if not (kernels := op.kernels_for(name)):
        raise Unavailable(f"it has no kernels for {op.name!r}.")
    if platform != target.PLATFORM:
        raise Unavailable(f"it runs on {target.PLATFORM}, and the call is for {platform}.")
    if problem.has_slots and not kernels.takes_slots:
        raise Unavailable("it does not take slots.")
    if problem.dtype == "float64":
        raise Unavailable("its arithmetic is float32, and x is float64.")
    if problem.has_float64_state:
        raise Unavailable("it holds states in 32 bits at most, and this one is float64.")
    sizes = problem.batch, problem.length, problem.channels, problem.states
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise Unavailable("it needs sizes that are known, not symbolic.")
    if max(problem.length, problem.batch * problem.channels) > _LARGEST:
        raise Unavailable(f"L and B * D must each be at most {_LARGEST:,}.")
    return kernels.tiles, target.probe()
