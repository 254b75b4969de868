"""Checks the shapes of a caller's arrays, and brings them to the form of `Operands`."""

import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays
from mamba_scan.core.checks import check_shapes, wrong_shape
from mamba_scan.ops.mamba1.operands import AXES, WEIGHTS, Mode, Operands


def canonical(given: Arrays, mask: Array | None, mode: Mode) -> Operands:
    _check_shapes(given, mode.step)
    arrays, time = dict(given), given["x"].ndim - 1
    if mode.step:
        arrays |= {name: jnp.expand_dims(v, time) for name, v in given.items() if "l" in AXES[name]}
    x = arrays["x"]
    arithmetic = jnp.promote_types(x.dtype, jnp.float32)
    for name, value in arrays.items():
        if name in WEIGHTS or "float64" in (x.dtype, value.dtype):
            value = value.astype(arithmetic)
        if name in ("d", "delta_bias") and value.ndim == 2:
            value = value.squeeze(0)
        if name in WEIGHTS and x.ndim == 3:
            value = value[None]
        if name in ("b", "c") and value.ndim == x.ndim:
            value = jnp.expand_dims(value, -2)
        arrays[name] = value
    return Operands(**arrays)


def _check_shapes(arrays: Arrays, step: bool) -> None:
    def refuse(name: str, expected: str, hint: str = "") -> ValueError:
        return wrong_shape(name, shapes[name], expected, hint)

    shapes = {name: tuple(value.shape) for name, value in arrays.items()}
    x, a, time = shapes["x"], shapes["a"], "" if step else "L, "
    batch_axes = len(x) - (1 if step else 2)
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

    check_shapes(arrays, ("delta", "z"), f"[{lead}{time}D]", x)
    check_shapes(arrays, ("d", "delta_bias"), "[D] or [1, D]", (channels,), (1, channels))
