"""Turns a forward or a backward into kernel launches."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from mamba_scan._rounding import ceil_div
from mamba_scan.core.arrays import Arrays, zero_where_masked
from mamba_scan.core.operator import Results, Upstream
from mamba_scan.ops.conv.gpu.backward_kernel import mamba_scan_conv_backward
from mamba_scan.ops.conv.gpu.forward_kernel import mamba_scan_conv_forward
from mamba_scan.ops.conv.gpu.plan import Plan
from mamba_scan.ops.conv.gpu.table import COUNT, SOURCE, tabulate
from mamba_scan.ops.conv.gpu.tiles import ConvGpuTiles
from mamba_scan.ops.conv.operands import Mode, Operands, state_type
from mamba_scan.ops.conv.operator import CONV
from mamba_scan.targets.gpu.launch import Launch, launch
from mamba_scan.tiles import Device

_SEARCHED = 32  # positions in which one program looks for the ends of sequences


def forward(v: Operands, mode: Mode, tiles: ConvGpuTiles, device: Device) -> Results:
    plan, inputs = Plan.of(v, mode, tiles), _inputs(v, mode)
    span, in_place = tiles.span_length(device, CONV.problem(v)), replace(plan, in_place=True)

    def run(plan: Plan, span: int, inputs: Arrays, **outputs: Any) -> Arrays:
        return _run(mamba_scan_conv_forward, plan, span, inputs, outputs, device)

    if not (plan.pooled or mode.step):
        more = {"final_states": state_type(v)} if mode.final_state else {}
        results = run(plan, span, inputs, y=v.x, **more)
        return Results(results["y"], results.get("final_states"))
    if span >= v.x.shape[1]:
        y, states = run(in_place, span, inputs, y=v.x, states=inputs["states"]).values()
    else:
        # One program may end a sequence while another has yet to read the entry that it began from.
        (y,) = run(plan, span, inputs, y=v.x).values()
        (states,) = run(in_place, _SEARCHED, inputs | {"after": y}, states=v.pool).values()
    return Results(y, pool=states) if plan.pooled else Results(y, states)


def backward(
    v: Operands, upstream: Upstream, mode: Mode, tiles: ConvGpuTiles, device: Device
) -> Operands:
    plan, inputs, (batch, length, channels) = Plan.of(v, mode, tiles), _inputs(v, mode), v.x.shape
    span = tiles.span_length(device, CONV.problem(v), overlap=v.taps - 1)
    grad_final = upstream.grad_pool if plan.pooled else upstream.grad_final_state
    inputs |= _given(grad_y=upstream.grad_y, grad_final_states=grad_final)

    def by_span(*shape: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((batch, ceil_div(length, span), *shape), jnp.float32)

    outputs = {"grad_x": v.x, "grad_weight": by_span(v.taps, channels)} | _given(
        grad_bias=None if v.bias is None else by_span(channels), grad_states=v.pool
    )
    if v.initial_state is not None:
        outputs["grad_states"] = ShapeDtypeStruct(v.initial_state.shape, jnp.float32)
    found = _run(mamba_scan_conv_backward, plan, span, inputs, outputs, device)

    grad_bias = None if v.bias is None else found["grad_bias"].sum(1)
    grads = Operands(found["grad_x"], found["grad_weight"].sum(1), grad_bias)
    if "grad_states" not in found:
        return grads
    grad_states = _completed(found["grad_states"], grad_final, v, inputs.get("table"))
    return (
        grads._replace(pool=grad_states)
        if plan.pooled
        else grads._replace(initial_state=grad_states)
    )


def _completed(grad_states: Array, grad_final: Any, v: Operands, table: Array | None) -> Array:
    """With the gradients of the states that no step sees, which the kernel does not write."""
    if table is None:
        return grad_states
    if v.loads is not None:
        untouched = jnp.ones(len(grad_states), bool)
        untouched = untouched.at[v.loads].set(False, mode="drop", wrap_negative_indices=False)
    else:
        untouched = table[:, COUNT, 0] == 0
        grad_states = zero_where_masked(grad_states, table[:, SOURCE, 0] >= 0)
    return jnp.where(untouched[:, None, None], 0 if grad_final is None else grad_final, grad_states)


def _inputs(v: Operands, mode: Mode) -> Arrays:
    states, table = v.initial_state if v.pool is None else v.pool, tabulate(v, mode.reverse)
    return _given(x=v.x, weight=v.weight, bias=v.bias, states=states, table=table)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _run(
    kernel: Any, plan: Plan, span: int, inputs: Arrays, outputs: dict[str, Any], device: Device
) -> Arrays:
    batch, length, _ = inputs["x"].shape
    programs, scalars = batch * ceil_div(length, span) * plan.blocks, {"extent": (length, span)}
    types = {name: ShapeDtypeStruct(like.shape, like.dtype) for name, like in outputs.items()}
    return launch(Launch(kernel, plan, programs, plan.tiles.warps, scalars, inputs, types), device)
