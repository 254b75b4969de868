"""From the arguments of a public function to its results, for any operator."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mamba_scan.core import primitives, sequence_parallel, sharding, slots
from mamba_scan.core.arrays import usual_promotion
from mamba_scan.core.checks import check_shapes, check_type, wrong_shape
from mamba_scan.core.choice import Implementation, Request
from mamba_scan.core.documents import find_restarts, narrowed_ids
from mamba_scan.core.operator import Mode, Operands, Operator
from mamba_scan.tiles import TileConfig

_CHOICES = ("implementation", "config", "seq_tile_size", "dim_tile_size")
_SWITCHES = ("reverse", "return_final_state")
_LABELS = ("segment_ids", "mask", "slots")
"""The arrays that say which sequence, if any, each step belongs to."""


class Keywords(TypedDict, total=False):
    """Those that every function over a sequence takes, for the overloads of its result."""

    initial_state: ArrayLike | None
    segment_ids: ArrayLike | None
    mask: ArrayLike | None
    slots: ArrayLike | None
    reverse: bool
    sequence_axis: Hashable | None
    implementation: Implementation | None
    config: TileConfig | None


@dataclass(frozen=True)
class Settings:
    """All of a call but its arrays."""

    op: Operator
    mode: Mode
    request: Request
    sequence_axis: Hashable | None

    @property
    def state_name(self) -> str:
        """The argument that holds the state, or the pool."""
        return "state" if self.mode.step else "initial_state"

    # An eager call finds this faster than it would pass static arguments to one jitted function.
    @cached_property
    def jitted(self) -> Any:
        def run(arrays: dict[str, Any]) -> Any:
            return _run(self, arrays)

        run.__name__ = self.op.functions[self.mode.step]
        return jax.jit(run)


def call(op: Operator, arguments: dict[str, Any]) -> Any:
    """Takes all arguments of the operator's function by name. Those of a step include `state`."""
    settings, arrays = parse(op, arguments)
    return settings.jitted(arrays)


def parse(op: Operator, arguments: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """Sorts the arguments, and deals with what JAX would lose: values, and the high bits of ids."""
    arrays = dict(arguments)
    names, defaults = _static_keywords(op)
    static = tuple(map(arrays.pop, names, defaults))
    try:
        settings = _settings(op, "state" in arrays, *static)
    except TypeError:  # the cache cannot hash one: freeze a list, or name the culprit
        settings = _settings(op, "state" in arrays, *map(_hashable, names, static))
    if isinstance(ids := arrays.get("segment_ids"), np.ndarray):
        arrays["segment_ids"] = narrowed_ids(ids)
    if isinstance(mask := arrays.get("mask"), np.ndarray) and mask.dtype.kind in "iu":
        arrays["mask"] = mask != 0
    if arrays.get("slots") is not None:
        arrays["slots"] = _checked_slots(settings, arrays)
    return settings, arrays


def _checked_slots(settings: Settings, arrays: dict[str, Any]) -> Any:
    op, mode, name = settings.op, settings.mode, settings.state_name
    if arrays.get("segment_ids") is not None or settings.sequence_axis is not None:
        raise ValueError("slots cannot be combined with segment_ids or sequence_axis.")
    if not getattr(arrays.get(name), "ndim", 0):
        raise ValueError(f"slots needs a pool: pass {name}, an array [N, {op.state_axes}].")
    return slots.check_slots(arrays["slots"], arrays.get("mask"), arrays[name].shape[0], mode.step)


def operands(settings: Settings, given: dict[str, Any]) -> tuple[Operands, Array | None]:
    """Checks the arrays. Also returns the steps whose slots are invalid, if there are slots."""
    op, mode, axis = settings.op, settings.mode, settings.sequence_axis
    optional = {*op.operands._field_defaults, *op.also_optional, *_LABELS}
    arrays = {name: v for name, v in given.items() if v is not None or name not in optional}
    for name, value in arrays.items():
        check_type(name, value)
    lead = _check_steps(op, arrays, mode)
    state_name = settings.state_name
    state, ids, mask, entries = (arrays.pop(name, None) for name in (state_name, *_LABELS))

    flags: dict[str, Any] = {"mask": None if mask is None else mask.astype(bool)}
    invalid = None
    if entries is not None:
        entries = entries[..., None] if mode.step else entries
        flags, invalid = slots.as_flags(entries, flags["mask"], state.shape[0], mode.reverse)
    elif ids is not None and axis is not None:
        flags["restarts"] = sequence_parallel.restarts(ids, flags["mask"], axis, mode.reverse)
    elif ids is not None:
        flags["restarts"] = find_restarts(ids, flags["mask"], mode.reverse)
    v = op.canonical(arrays, flags["mask"], mode)._replace(**flags, initial_state=state)
    if state is None:
        return v, None

    kind = op.state_type(v)
    if entries is None:
        check_shapes({state_name: state}, [state_name], f"[{lead}{op.state_axes}]", kind.shape)
        return v._replace(initial_state=state.astype(kind.dtype)), None
    shape = (state.shape[0], *kind.shape[len(op.batch_shape(v.x)) :])
    check_shapes({state_name: state}, [state_name], f"a pool [N, {op.state_axes}]", shape)
    if state.dtype not in (kind.dtype, jnp.float32):
        raise TypeError(f"{state_name} has type {state.dtype}; with slots, expected float32.")
    return v._replace(initial_state=None, pool=state.astype(kind.dtype)), invalid


def _check_steps(op: Operator, arrays: dict[str, Any], mode: Mode) -> str:
    """Checks the rank of `x` and the labels. Returns the batch axis as errors spell it."""
    x, step = arrays["x"], mode.step
    inner = ", ".join(op.shape[1 + step : -1])
    batch_axes = x.ndim - len(op.axes["x"]) + step
    if batch_axes not in (0, 1):
        raise wrong_shape("x", x.shape, f"[B, {inner}] or [{inner}]")
    steps = ["B"] * batch_axes + ["L"] * (not step)
    try:
        check_shapes(arrays, _LABELS, f"[{', '.join(steps)}]", x.shape[: len(steps)])
    except ValueError:
        # If `x` is the one at fault, the operator can say so.
        own = arrays.keys() - {"state", "initial_state", *_LABELS}
        op.canonical({name: arrays[name] for name in own}, None, mode)
        raise
    return "B, " * batch_axes


def _run(settings: Settings, arrays: dict[str, Any]) -> Any:
    op, mode, request, axis = settings.op, settings.mode, settings.request, settings.sequence_axis
    state: Any
    with sharding.mesh_of(arrays), usual_promotion():
        v, invalid = operands(settings, arrays)
        if invalid is not None:
            y, state = slots.run(op, v, invalid, mode, request)
            state = state.astype(arrays[settings.state_name].dtype)
        elif axis is not None:
            y, state, *_ = sequence_parallel.run(op, v, mode, request, axis)
        else:
            y, state, *_ = primitives.run(op, v, mode, request)
        y = y.squeeze(len(op.batch_shape(y))) if mode.step else y
    return (y, state) if mode.final_state else y


@cache
def _static_keywords(op: Operator) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """In the order that `_settings` takes them, and their defaults."""
    names = (*_SWITCHES, *op.switches, "sequence_axis", *_CHOICES)
    return names, tuple(getattr(op.mode, name, None) for name in names)


@lru_cache(256, typed=True)
def _settings(op: Operator, step: bool, reverse: Any, final_state: Any, *rest: Any) -> Settings:
    own = dict(zip(op.switches, rest, strict=False))
    axis, *choices = rest[len(own) :]
    mode = op.mode(reverse=bool(reverse), final_state=step or bool(final_state), step=step, **own)
    return Settings(op, mode, Request.checked(op, *choices), axis)


def _hashable(name: str, value: Any) -> Hashable:
    frozen = tuple(value) if isinstance(value, list) else value
    try:
        hash(frozen)
    except TypeError:
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected bools, names, numbers and configs "
            "as plain Python values. Under jax.jit, make it static."
        ) from None
    return frozen
