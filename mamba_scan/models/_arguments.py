"""Checks what callers give for each token, before JAX narrows it to 32 bits."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mamba_scan.models._documents import split_ids


class Packing(NamedTuple):
    """Which sequence each token belongs to."""

    ids: Array | None = None
    """[B, L, 2]: the `segment_ids`, as `split_ids` gives them."""
    mask: Array | None = None
    slots: Array | None = None

    @property
    def live(self) -> Any:
        """False at padding; `None` if there is none."""
        if self.slots is None:
            return self.mask
        mask, slots = self.mask, self.slots
        if not is_traced(mask, slots):
            mask, slots = jax.device_get((mask, slots))
        return slots >= 0 if mask is None else mask & (slots >= 0)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_packing(
    shape: tuple[int, ...], segment_ids: Any = None, mask: Any = None, slots: Any = None
) -> Packing:
    if slots is not None and segment_ids is not None:
        raise ValueError("slots and segment_ids exclude each other: slots also separate sequences.")
    if segment_ids is not None:
        segment_ids = split_ids(integers("segment_ids", segment_ids, shape))
    if mask is not None:
        mask = integers("mask", mask, shape).astype(bool)
    if slots is not None:
        slots = narrowed(integers("slots", slots, shape))
    return Packing(segment_ids, mask, slots)


def integers(name: str, values: Any, shape: tuple[int, ...] | None = None) -> Any:
    """`values` as a JAX or NumPy array. Only a mask may be boolean."""
    if not isinstance(values, Array):
        try:
            values = jnp.asarray(values) if _holds_tracers(values) else np.asarray(values)
        except ValueError:
            raise ValueError(f"{name} has rows of different lengths; pad them.") from None
    kinds = (jnp.integer, jnp.bool) if name == "mask" else (jnp.integer,)
    if values.size and not any(jnp.issubdtype(values.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} has type {values.dtype}; expected an integer type.")
    if shape is not None and values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}; expected {shape}, one for each token.")
    return values if values.size else values.astype(np.int32)


def _holds_tracers(values: Any) -> bool:
    return isinstance(values, list | tuple) and is_traced(values)


def narrowed(indices: Any) -> Any:
    """As int32. What is too large for that stays too large, instead of wrapping."""
    if indices.dtype == np.int32:
        return indices
    kind, limits = np.iinfo(indices.dtype), np.iinfo(np.int32)
    return indices.clip(max(kind.min, limits.min), min(kind.max, limits.max)).astype(np.int32)


def check_tokens(tokens: Any, axes: str, vocabulary: int, **options: Any) -> tuple[Any, Packing]:
    """`axes` is "B, L" or "B", and `options` are those of `check_packing`."""
    tokens = integers("tokens", tokens)
    if tokens.ndim != len(axes.split()):
        raise ValueError(f"tokens has shape {tokens.shape}; expected [{axes}].")
    packing = check_packing(tokens.shape, **options)
    if not is_traced(tokens, packing.mask, packing.slots):
        live = packing.live
        ids = np.asarray(tokens) if live is None else np.asarray(tokens)[live]
        check_vocabulary("tokens", ids, vocabulary)
    return narrowed(tokens), packing


def check_vocabulary(name: str, ids: np.ndarray, size: int) -> None:
    if (bad := ids[(ids < 0) | (ids >= size)]).size:
        raise ValueError(f"{name} has the id {bad[0]}; expected 0 to {size - 1}.")


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        hint = " Under jax.jit, make it static." if is_traced(value) else ""
        raise TypeError(f"{name} is {value!r}; expected an int.{hint}") from None
    if number < least:
        raise ValueError(f"{name} is {number}; it cannot be {'zero or ' * least}negative.")
    return number
