"""Checks a caller's arrays, and brings them to the canonical form of `_operands`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from mamba_scan._operands import WEIGHTS, Operands

_FLOATS = ("float32", "bfloat16", "float16", "float64")
_REQUIRED = ("x", "a", "b", "c", "delta")


def canonical(given: dict[str, Any]) -> tuple[Operands, Array | None]:
    """Returns the operands, without `restarts` as yet, and the segment ids."""
    arrays = {name: v for name, v in given.items() if v is not None or name in _REQUIRED}
    for name, value in arrays.items():
        _check_type(name, value)
    _check_shapes({name: tuple(value.shape) for name, value in arrays.items()})

    x, segment_ids = arrays["x"], arrays.pop("segment_ids", None)
    arithmetic = jnp.promote_types(x.dtype, jnp.float32)
    for name, value in arrays.items():
        if name == "mask":
            value = value.astype(bool)
        elif name in (*WEIGHTS, "initial_state") or "float64" in (x.dtype, value.dtype):
            value = value.astype(arithmetic)
        if name in ("d", "delta_bias") and value.ndim == 2:
            value = value.squeeze(0)
        if name in WEIGHTS and x.ndim == 3:
            value = value[None]
        if name in ("b", "c") and value.ndim == x.ndim:
            value = jnp.expand_dims(value, -2)
        arrays[name] = value
    return Operands(**arrays), segment_ids


def _check_type(name: str, value: Any) -> None:
    if not hasattr(value, "dtype"):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a JAX or NumPy array.")
    dtype = value.dtype
    if name == "segment_ids":
        fits, expected = jnp.issubdtype(dtype, jnp.integer), "an integer type"
    elif name == "mask":
        fits, expected = dtype == "bool" or jnp.issubdtype(dtype, jnp.integer), "bool or integers"
    else:
        fits, expected = dtype.name in _FLOATS, "float32, bfloat16, float16 or float64"
    if not fits:
        hint = " This scan is real." if jnp.issubdtype(dtype, jnp.complexfloating) else ""
        raise TypeError(f"{name} has type {dtype}; expected {expected}.{hint}")


def _check_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    def refuse(name: str, expected: str, hint: str = "") -> ValueError:
        return ValueError(f"{name} has shape {shapes[name]}; expected {expected}.{hint}")

    x, a = shapes["x"], shapes["a"]
    if len(x) not in (2, 3):
        raise refuse("x", "[B, L, D] or [L, D]", " Use jax.vmap for more batch axes.")
    *batch, length, channels = x
    lead = "B, " if batch else ""
    if len(a) != 2 or a[1] != channels:
        hint = ""
        if len(a) == 2 and a[0] == channels:
            hint = " It looks like [D, S]: pass a.T."
        elif len(a) == 2 and length in a:
            hint = f" Or is x [{lead}D, L]? Channels go last."
        raise refuse("a", f"[S, D] with D = {channels}, as x is {x}", hint)
    states = a[0]

    for name in ("b", "c"):
        shape, plain = shapes[name], (*batch, length, states)
        grouped = len(shape) == len(x) + 1
        if (shape[:-2] + shape[-1:] if grouped else shape) != plain:
            hint = ""
            if shape[-2:] == (states, length):
                came = f"[{lead}G, S, L]" if grouped else f"[{lead}S, L]"
                hint = f" It looks like {came}: pass jnp.moveaxis({name}, -1, {len(batch)})."
            raise refuse(name, f"[{lead}L, S] = {plain} or [{lead}L, G, S]", hint)
        if grouped and (shape[-2] == 0 or channels % shape[-2] != 0):
            raise refuse(name, f"a number of groups G that divides D = {channels}")

    like_x = f"[{lead}L, D]", [x]
    per_channel = "[D] or [1, D]", [(channels,), (1, channels)]
    per_step = f"[{lead}L]", [x[:-1]]
    for name, (axes, allowed) in {
        "delta": like_x,
        "z": like_x,
        "d": per_channel,
        "delta_bias": per_channel,
        "initial_state": (f"[{lead}S, D]", [(*batch, states, channels)]),
        "segment_ids": per_step,
        "mask": per_step,
    }.items():
        if name in shapes and shapes[name] not in allowed:
            shape = shapes[name]
            swapped = len(shape) > 1 and (*shape[:-2], shape[-1], shape[-2]) in allowed
            hint = " Its last two axes look swapped." if swapped else ""
            raise refuse(name, f"{axes} = {' or '.join(map(str, allowed))}", hint)
