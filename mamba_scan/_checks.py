"""Checks a caller's arrays, and brings them to the canonical form of `_operands`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from mamba_scan._operands import AXES, WEIGHTS, Operands

_FLOATS = ("float32", "bfloat16", "float16", "float64")
_REQUIRED = ("state", "x", "a", "b", "c", "delta")


def canonical(given: dict[str, Any], step: bool = False) -> tuple[Operands, Array | None]:
    """Returns the operands, without `restarts` as yet, and the segment ids.

    The arrays of a `step` have no L, and its initial state is called "state".
    """
    arrays = {name: v for name, v in given.items() if v is not None or name in _REQUIRED}
    for name, value in arrays.items():
        _check_type(name, value)
    _check_shapes({name: tuple(value.shape) for name, value in arrays.items()}, step)
    if step:
        time = arrays["x"].ndim - 1
        arrays["initial_state"] = arrays.pop("state")
        arrays |= {
            name: jnp.expand_dims(v, time) for name, v in arrays.items() if "l" in AXES[name]
        }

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


def _check_shapes(shapes: dict[str, tuple[int, ...]], step: bool) -> None:
    def refuse(name: str, expected: str, hint: str = "") -> ValueError:
        return ValueError(f"{name} has shape {shapes[name]}; expected {expected}.{hint}")

    x, a, time = shapes["x"], shapes["a"], "" if step else "L, "
    batch_axes = len(x) - (1 if step else 2)
    if batch_axes not in (0, 1):
        raise refuse("x", f"[B, {time}D] or [{time}D]")
    *steps, channels = x
    lead = "B, " * batch_axes
    if len(a) != 2 or a[1] != channels:
        hint = ""
        if len(a) == 2 and a[0] == channels:
            hint = " It looks like [D, S]: pass a.T."
        elif len(a) == 2 and not step and x[-2] in a:
            hint = f" Or is x [{lead}D, L]? Channels go last."
        raise refuse("a", f"[S, D] with D = {channels}, as x is {x}", hint)
    states = a[0]

    for name in ("b", "c"):
        shape, plain = shapes[name], (*steps, states)
        grouped = len(shape) == len(x) + 1
        if (shape[:-2] + shape[-1:] if grouped else shape) != plain:
            hint = ""
            if not step and shape[-2:] == (states, x[-2]):
                came = f"[{lead}G, S, L]" if grouped else f"[{lead}S, L]"
                hint = f" It looks like {came}: pass jnp.moveaxis({name}, -1, {batch_axes})."
            raise refuse(name, f"[{lead}{time}S] = {plain} or [{lead}{time}G, S]", hint)
        if grouped and (shape[-2] == 0 or channels % shape[-2] != 0):
            raise refuse(name, f"a number of groups G that divides D = {channels}")

    like_x = f"[{lead}{time}D]", [x]
    per_channel = "[D] or [1, D]", [(channels,), (1, channels)]
    per_state = f"[{lead}S, D]", [(*x[:batch_axes], states, channels)]
    per_step = f"[{lead}L]", [x[:-1]]
    for name, (axes, allowed) in {
        **dict.fromkeys(("delta", "z"), like_x),
        **dict.fromkeys(("d", "delta_bias"), per_channel),
        **dict.fromkeys(("initial_state", "state"), per_state),
        **dict.fromkeys(("segment_ids", "mask"), per_step),
    }.items():
        if name in shapes and shapes[name] not in allowed:
            shape = shapes[name]
            swapped = len(shape) > 1 and (*shape[:-2], shape[-1], shape[-2]) in allowed
            hint = " Its last two axes look swapped." if swapped else ""
            raise refuse(name, f"{axes} = {' or '.join(map(str, allowed))}", hint)
