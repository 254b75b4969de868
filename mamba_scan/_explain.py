"""`explain`: how a call would be served."""

import inspect
from dataclasses import replace
from typing import Any, Literal

import jax

import mamba_scan
from mamba_scan.core import call
from mamba_scan.core.arrays import usual_promotion
from mamba_scan.core.choice import PLATFORMS, Explanation, choose, lowering_platform
from mamba_scan.ops import OPERATORS


def explain(
    *arrays: Any,
    op: Literal["mamba1", "mamba2", "conv"] = "mamba1",
    device: jax.Device | Literal["cpu", "cuda", "gpu", "rocm", "tpu"] | None = None,
    **keywords: Any,
) -> Explanation:
    """Says which back end and tiles a call would use, and why, without making the call.

    On a kind of GPU that is new to the kernels, this runs their one-time test, as the call would.

    Args:
        *arrays, **keywords: the call's own arguments. Arrays may be `jax.ShapeDtypeStruct`s.
        op: `"mamba1"` for `compute_mamba_scan`, `"mamba2"` for `compute_mamba2_scan`, or `"conv"`
            for `causal_conv1d`.
        device: a device, or the name of a platform. By default that of `x`, or else JAX's.

    Raises:
        ValueError, TypeError: where the call would, or for an unknown `op` or `device`.
    """
    if op not in OPERATORS:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(map(repr, OPERATORS))}.")
    names = (*PLATFORMS, "gpu")
    if not (device is None or isinstance(device, jax.Device) or device in names):
        raise ValueError(
            f"device is {device!r}; expected a jax.Device or one of {', '.join(map(repr, names))}."
        )
    operator = OPERATORS[op]
    bound = inspect.signature(getattr(mamba_scan, operator.functions[0])).bind(*arrays, **keywords)
    settings, given = call.parse(operator, bound.arguments)
    # One sequence across devices is served as each device's part of it is.
    local = replace(settings, sequence_axis=None)
    with usual_promotion():
        v, _ = jax.eval_shape(lambda arrays: call.operands(local, arrays), given)
    if (
        device is None
        and isinstance(x := given["x"], jax.Array)
        and not isinstance(x, jax.core.Tracer)
    ):
        device = next(iter(x.devices()))
    problem = operator.problem(v)
    found = choose(operator, settings.request, problem, lowering_platform(device))
    if found.config is None:
        return found
    found.tiles("forward", problem)
    try:
        found.tiles("backward", problem)
    except ValueError as refusal:
        return replace(found, reason=f"{found.reason}, but not for a gradient: {refusal}")
    return found
