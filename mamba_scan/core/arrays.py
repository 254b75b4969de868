"""Arrays by name, and what several back ends do with them."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")
Arrays = dict[str, Array]

FLAGS = ("mask", "restarts", "loads", "stores")
GRADIENT = "grad_"
"""Before the name of an array, that of its gradient."""


def present(arrays: Any) -> Arrays:
    """The fields of a named tuple that are not `None`."""
    return {name: value for name, value in arrays._asdict().items() if value is not None}


def pick(kind: Any, arrays: dict[str, Any]) -> Any:
    """A named tuple of those arrays that it has fields for."""
    return kind(**{name: arrays[name] for name in kind._fields if name in arrays})


def as_gradients(values: dict[str, T]) -> dict[str, T]:
    return {GRADIENT + name: value for name, value in values.items()}


def from_gradients(values: dict[str, T]) -> dict[str, T]:
    return {name.removeprefix(GRADIENT): value for name, value in values.items()}


def zero_where_masked(value: Array, mask: Array | None) -> Array:
    """Selected, not multiplied, so that a NaN at a masked step reaches nothing."""
    if mask is None:
        return value
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, value.ndim)), value, 0)


def sum_by_group(partial_sums: Array, groups: int) -> Array:
    """Adds up a gradient over blocks of channels: [B, blocks, L, S] to [B, L, G, S]."""
    batch, blocks, length, states = partial_sums.shape
    by_group = partial_sums.reshape(batch, groups, blocks // groups, length, states)
    return by_group.sum(2).swapaxes(1, 2)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Callers who make JAX strict about types or ranks mean their own code, not ours."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
