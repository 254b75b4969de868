"""Chooses the back end and tiles for a call, and runs it.

A back end with kernels is a module with:

    PLATFORM                                     what it runs on, as JAX names it
    probe() -> Device                            or raises `Unavailable`, with the reason
    forward(v, mode, tiles, device)              -> Results
    backward(v, upstream, mode, tiles, device)   -> Operands

Its arrays have one batch axis and no size of zero. Weights have one row, or one for each batch row.
"""

import importlib
import math
import warnings
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan._operands import Mode, Operands, Problem, Results
from mamba_scan.backends import xla
from mamba_scan.backends._unavailable import Unavailable
from mamba_scan.tiles import Device, TileConfig, Tiles, look_up, misfit, resized_for_tpu

_KERNEL_MODULES = {"triton": "gpu", "pallas": "tpu", "numba": "cpu"}
_DEFAULTS = {"cuda": "triton", "cpu": "numba"}
IMPLEMENTATIONS = (*_KERNEL_MODULES, "xla", "reference")
_LARGEST = 1 << 30  # offsets are 64-bit, but steps and programs are counted in 32

_warned: set[str] = set()


class Request(NamedTuple):
    """What the caller asked for."""

    implementation: str | None = None
    config: TileConfig | None = None
    tpu_steps: int | None = None
    tpu_channels: int | None = None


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
    """Whether an install would give this call a faster back end."""

    def __str__(self) -> str:
        lines = [f"{self.implementation}: {self.reason}"]
        if self.config and self.device:
            lines += [
                f"{self.source} tiles for {self.device.kind}:",
                f"  forward   {self.config.forward}",
                f"  backward  {self.config.backward}",
            ]
        return "\n".join(lines)


def kernel_module(implementation: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_KERNEL_MODULES[implementation]}")


def lowering_platform(device: Any = None) -> str:
    """The name that lowering gives a device's platform, where "gpu" is "cuda" or "rocm"."""
    device = device or jax.default_device.value or jax.default_backend()
    platform = device if isinstance(device, str) else device.platform
    if platform != "gpu":
        return platform
    return "rocm" if "rocm" in jax.devices("gpu")[0].client.platform_version else "cuda"


def choose(request: Request, problem: Problem, platform: str, export: bool = False) -> Explanation:
    name, reason = request.implementation, "asked for by name"
    if name is None:
        if export:
            return Explanation("xla", "an exported function must run anywhere")
        name, reason = _DEFAULTS.get(platform, "xla"), f"the default on {platform}"
    if name not in _KERNEL_MODULES:
        return Explanation(name, reason)
    try:
        device = _probe(name, problem, platform)
    except Unavailable as refusal:
        message = f"{name!r} cannot serve this call: {refusal}"
        if request.implementation:
            raise ValueError(f"implementation={message}") from None
        return Explanation("xla", message, curable=refusal.curable)
    config, source = (request.config, "argument") if request.config else look_up(device, problem)
    if name == "pallas" and (request.tpu_steps or request.tpu_channels):
        config, source = (
            resized_for_tpu(config, request.tpu_steps, request.tpu_channels),
            "argument",
        )
    return Explanation(name, reason, config, source, device)


def warn_if_curable(choice: Explanation) -> None:
    if choice.curable and choice.reason not in _warned:
        _warned.add(choice.reason)
        warnings.warn(f"mamba_scan is using its slower 'xla' path. {choice.reason}", stacklevel=2)


def forward(choice: Explanation, v: Operands, mode: Mode) -> Results:
    if choice.config is None or v.x.size * v.a.size == 0:
        return xla.forward(v, mode)
    batch = _Batch(v)
    run = kernel_module(choice.implementation).forward
    flat = run(jax.tree.map(batch.flatten, v), mode, _tiles(choice, "forward", v), choice.device)
    return jax.tree.map(batch.restore, flat)


def backward(choice: Explanation, v: Operands, upstream: Results, mode: Mode) -> Operands:
    if choice.config is None or v.x.size * v.a.size == 0:
        return xla.backward(v, upstream, mode)
    batch = _Batch(v)
    run = kernel_module(choice.implementation).backward
    flat = jax.tree.map(batch.flatten, (v, upstream))
    return jax.tree.map(
        batch.restore, run(*flat, mode, _tiles(choice, "backward", v), choice.device)
    )


def _tiles(choice: Explanation, direction: str, v: Operands) -> Tiles:
    assert choice.device
    tiles = getattr(choice.config, direction)
    if fault := misfit(tiles, choice.device, direction, v.a.shape[-2]):
        raise ValueError(
            f"implementation={choice.implementation!r} cannot serve this call: {fault}"
        )
    return tiles


def _probe(name: str, problem: Problem, platform: str) -> Device:
    module = kernel_module(name)
    if platform != module.PLATFORM:
        raise Unavailable(f"it runs on {module.PLATFORM}, and the call is for {platform}.")
    if problem.dtype == "float64":
        raise Unavailable("its arithmetic is float32, and x is float64.")
    sizes = problem.batch, problem.length, problem.channels, problem.states
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise Unavailable("it needs sizes that are known, not symbolic.")
    if max(problem.length, problem.batch * problem.channels) > _LARGEST:
        raise Unavailable(f"L and B * D must each be at most {_LARGEST:,}.")
    return module.probe()


class _Batch:
    """Turns any number of batch axes into one, and back."""

    def __init__(self, v: Operands) -> None:
        self.shape = v.x.shape[:-2]

    def flatten(self, value: Array) -> Array:
        lead, rest = value.shape[: len(self.shape)], value.shape[len(self.shape) :]
        if math.prod(lead) == 1:
            return value.reshape(1, *rest)
        return jnp.broadcast_to(value, self.shape + rest).reshape(math.prod(self.shape), *rest)

    def restore(self, value: Array) -> Array:
        return value.reshape(self.shape + value.shape[1:])
