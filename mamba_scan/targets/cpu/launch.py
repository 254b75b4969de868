"""Calls a kernel from JAX."""

from typing import Any

import jax
from jax import Array

from mamba_scan.targets.cpu import library, machine
from mamba_scan.targets.cpu.plan import Buffers, Plan, Sizes


def buffers(arrays: dict[str, Any]) -> Buffers:
    """As a kernel holds them: where the processor cannot convert float16, XLA does."""
    widened = () if machine.host().converts_float16 else ("float16",)
    return tuple(
        (name, "float32" if value.dtype.name in widened else value.dtype.name)
        for name, value in arrays.items()
    )


def launch(
    plan: Plan,
    inputs: dict[str, Array],
    outputs: dict[str, Any],
    overwrites: dict[str, str] | None = None,
) -> dict[str, Array]:
    """The plan gives the outputs' shapes, and `outputs` their types.

    `overwrites` maps outputs to inputs of another name whose memory they may take.
    """
    batch, length, channels = inputs["x"].shape[:3]
    sizes = Sizes(batch, length, channels, len(inputs.get("pool", ())))
    types = [jax.ShapeDtypeStruct(plan.shape(name, sizes), dtype) for name, dtype in plan.outputs]
    sources = ((overwrites or {}).get(name, name) for name in outputs)
    in_place = {list(inputs).index(name): i for i, name in enumerate(sources) if name in inputs}
    target = library.custom_call_target(plan, machine.host())
    run = jax.ffi.ffi_call(target, types, input_output_aliases=in_place)
    results = run(*(inputs[name].astype(dtype) for name, dtype in plan.inputs))
    return {
        name: result.astype(kind.dtype)
        for (name, kind), result in zip(outputs.items(), results, strict=True)
    }
