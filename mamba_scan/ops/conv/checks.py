"""Checks the shapes of a caller's arrays, and brings them to the form of `Operands`."""

import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays
from mamba_scan.core.checks import check_shapes, wrong_shape
from mamba_scan.ops.conv.operands import Mode, Operands


def canonical(given: Arrays, mask: Array | None, mode: Mode) -> Operands:
    _check_shapes(given, mode.step)
    x = jnp.expand_dims(given["x"], -2) if mode.step else given["x"]

    def as_weight(value: Array) -> Array:
        # Gradients are summed over devices in this type. A step is too short to afford the cast.
        if not mode.step or "float64" in (x.dtype, value.dtype):
            value = value.astype(jnp.promote_types(x.dtype, jnp.float32))
        return value[None] if x.ndim == 3 else value

    bias = as_weight(given["bias"].reshape(x.shape[-1])) if "bias" in given else None
    return Operands(x, as_weight(given["weight"]), bias)


def _check_shapes(arrays: Arrays, step: bool) -> None:
    x, weight = tuple(arrays["x"].shape), tuple(arrays["weight"].shape)
    channels = x[-1]
    if len(weight) != 2 or weight[1] != channels or weight[0] == 0:
        hint = ""
        if weight[1:] == (1, channels):
            hint = " It looks like [W, 1, D]: pass weight[:, 0]."
        elif weight[:-1] == (channels, 1):
            hint = " It looks like [D, 1, W]: pass weight[:, 0].T."
        elif weight[:-1] == (channels,):
            hint = " It looks like [D, W]: pass weight.T."
        elif not step and x[-2] in weight:
            hint = " Or are the last two axes of x swapped? Channels go last."
        expected = f"[W, D] with W at least 1 and D = {channels}, as x is {x}"
        raise wrong_shape("weight", weight, expected, hint)
    check_shapes(arrays, ["bias"], "[D] or [1, D]", (channels,), (1, channels))
