"""Checks the shapes of a caller's arrays, and brings them to the form of `operands`."""

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, zero_where_masked
from mamba_scan.core.checks import check_shapes, wrong_shape
from mamba_scan.ops.mamba2.operands import Mode, Operands
from mamba_scan.targets.numerics import finite


def canonical(arrays: Arrays, mask: Array | None, mode: Mode) -> Operands:
    _check_shapes(arrays, mode.step)
    x = arrays["x"]
    time, arithmetic = x.ndim - 3 + mode.step, jnp.promote_types(x.dtype, jnp.float32)

    def by_step(name: str) -> Array:
        value = arrays[name]
        if name in ("a", "delta") or "float64" in (x.dtype, value.dtype):
            value = value.astype(arithmetic)
        if name in ("b", "c") and value.ndim < x.ndim:
            value = jnp.expand_dims(value, -2)
        return jnp.expand_dims(value, time) if mode.step else value

    dt = _step_size(zero_where_masked(by_step("delta"), mask), arrays.get("delta_bias"), mode)
    dt = zero_where_masked(dt, mask)
    shared = arrays["a"].ndim == 1
    a = arrays["a"].astype(arithmetic) if shared else zero_where_masked(by_step("a"), mask)
    log_decay = zero_where_masked(dt * finite(a), mask)
    v = Operands(by_step("x"), by_step("b"), by_step("c"), dt, log_decay)
    if "d" in arrays:
        d = arrays["d"].astype(arithmetic)
        d = d if d.ndim == 2 else jnp.repeat(d[:, None], x.shape[-1], 1)
        v = v._replace(d=jnp.expand_dims(d, range(time)))
    return v._replace(z=by_step("z")) if "z" in arrays else v


def _step_size(dt: Array, bias: Array | None, mode: Mode) -> Array:
    if bias is not None:
        dt = dt + bias.astype(dt.dtype)
    if mode.delta_softplus:
        dt = jax.nn.softplus(dt)
    if mode.delta_limit is not None:
        low, high = map(float, mode.delta_limit)
        # Unlike `jnp.clip`, this passes the whole gradient where dt equals a limit.
        dt = jnp.where(dt < low, low, jnp.where(dt > high, high, dt))
    return dt


def _check_shapes(arrays: Arrays, step: bool) -> None:
    x = tuple(arrays["x"].shape)
    *steps, heads, head_size = x
    lead = "B, " * (len(steps) + step - 1) + "L, " * (not step)
    check_shapes(arrays, ["z"], f"[{lead}H, P]", x)
    check_shapes(arrays, ["delta"], f"[{lead}H]", x[:-1])
    if steps:
        check_shapes(arrays, ["a"], f"[H] or [{lead}H]", (heads,), x[:-1])
    check_shapes(arrays, ["delta_bias"] if steps else ["a", "delta_bias"], "[H]", (heads,))
    check_shapes(arrays, ["d"], "[H] or [H, P]", (heads,), (heads, head_size))

    states = arrays["b"].shape[-1:]
    for name in ("b", "c"):
        shape = tuple(arrays[name].shape)
        grouped = len(shape) == len(x)
        if not states or (shape[:-2] + shape[-1:] if grouped else shape) != (*steps, *states):
            like = f"as x is {x}" + (f" and b has S = {states[0]}" if name == "c" else "")
            raise wrong_shape(name, shape, f"[{lead}S] or [{lead}G, S], {like}")
        if grouped and (shape[-2] == 0 or heads % shape[-2] != 0):
            raise wrong_shape(name, shape, f"a number of groups G that divides H = {heads}")
