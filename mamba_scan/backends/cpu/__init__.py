"""The `"numba"` back end: SIMD kernels, compiled at run time by Numba's LLVM."""

import functools

import jax
from jax import Array

from mamba_scan._operands import (
    WEIGHTS,
    Mode,
    Operands,
    Problem,
    Results,
    as_gradients,
    from_gradients,
    gradient_types,
    present,
    result_types,
)
from mamba_scan.backends._shared import sum_by_group
from mamba_scan.backends._unavailable import Unavailable
from mamba_scan.backends.cpu import library, machine, xla_abi
from mamba_scan.backends.cpu.plan import Plan, Sizes
from mamba_scan.tiles import CPU_LANES, CpuTiles, Device

PLATFORM = "cpu"


@functools.cache
def probe() -> Device:
    host = machine.host()
    if not (host.is_arm or host.triple.startswith("x86_64")) or "windows" in host.triple:
        raise Unavailable(f"it needs x86-64 or AArch64, on Linux or macOS; this is {host.triple}.")
    xla_abi.check_header()
    return host.device


def forward(v: Operands, mode: Mode, tiles: CpuTiles, device: Device) -> Results:
    kernel = "step" if v.x.shape[1] == 1 else "forward"
    return Results(**_run(kernel, present(v), result_types(v, mode), mode, tiles))


def backward(
    v: Operands, upstream: Results, mode: Mode, tiles: CpuTiles, device: Device
) -> Operands:
    types = as_gradients(gradient_types(v))
    outputs = _run("backward", present(v) | present(upstream), types, mode, tiles)
    dv = from_gradients(outputs)
    return dv._replace(b=sum_by_group(dv.b, v.b.shape[-2]), c=sum_by_group(dv.c, v.c.shape[-2]))


def _run(
    direction: str,
    inputs: dict[str, Array],
    outputs: dict[str, jax.ShapeDtypeStruct],
    mode: Mode,
    tiles: CpuTiles,
) -> dict[str, Array]:
    host = machine.host()

    def stored(dtype: object) -> str:
        return "float32" if dtype == "float16" and not host.converts_float16 else str(dtype)

    problem = Problem.of(Operands(*(inputs[name] for name in Operands._fields[:5])))
    plan = Plan(
        direction,
        inputs=tuple((name, stored(value.dtype)) for name, value in inputs.items()),
        outputs=tuple((name, stored(kind.dtype)) for name, kind in outputs.items()),
        shared_weights=tuple(name for name in WEIGHTS if name in inputs and len(inputs[name]) == 1),
        mode=mode,
        tiles=tiles,
        states=problem.states,
        b_groups=inputs["b"].shape[-2],
        c_groups=inputs["c"].shape[-2],
        ragged=problem.band_width % tiles.channels != 0,
        lanes=CPU_LANES[host.family],
    )
    sizes = Sizes(*inputs["x"].shape)
    types = [jax.ShapeDtypeStruct(plan.shape(name, sizes), dtype) for name, dtype in plan.outputs]
    in_place = {}
    if mode.step:
        in_place[list(inputs).index("initial_state")] = list(outputs).index("final_state")
    target = library.custom_call_target(plan, host)
    run = jax.ffi.ffi_call(target, types, input_output_aliases=in_place)
    results = run(*(inputs[name].astype(dtype) for name, dtype in plan.inputs))
    return {
        name: result.astype(kind.dtype)
        for (name, kind), result in zip(outputs.items(), results, strict=True)
    }
