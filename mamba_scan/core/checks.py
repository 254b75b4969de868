"""The checks of a caller's arrays that every operator makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from mamba_scan.core.operator import Shape

_FLOATS = ("float32", "bfloat16", "float16", "float64")


def check_type(name: str, value: Any) -> None:
    if not hasattr(value, "dtype"):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a JAX or NumPy array.")
    dtype = value.dtype
    if name in ("segment_ids", "slots"):
        fits, expected = jnp.issubdtype(dtype, jnp.integer), "an integer type"
    elif name == "mask":
        fits, expected = dtype == "bool" or jnp.issubdtype(dtype, jnp.integer), "bool or integers"
    else:
        fits, expected = dtype.name in _FLOATS, "float32, bfloat16, float16 or float64"
    if not fits:
        hint = " This operator is real." if jnp.issubdtype(dtype, jnp.complexfloating) else ""
        raise TypeError(f"{name} has type {dtype}; expected {expected}.{hint}")


def wrong_shape(name: str, shape: Shape, expected: str, hint: str = "") -> ValueError:
    return ValueError(f"{name} has shape {tuple(shape)}; expected {expected}.{hint}")


def check_shapes(
    arrays: Mapping[str, Any], names: Sequence[str], axes: str, *allowed: Shape
) -> None:
    """Each of these arrays, if it is present, must have one of the shapes that `axes` spells."""
    for name in names:
        if name in arrays and (shape := tuple(arrays[name].shape)) not in allowed:
            swapped = len(shape) > 1 and (*shape[:-2], shape[-1], shape[-2]) in allowed
            hint = " Its last two axes look swapped." if swapped else ""
            raise wrong_shape(name, shape, f"{axes} = {' or '.join(map(str, allowed))}", hint)
