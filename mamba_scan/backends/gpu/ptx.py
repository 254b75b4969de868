"""Compiles a launch to PTX, with or without a GPU."""

import functools
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource

from mamba_scan.backends.gpu.launches import Launch
from mamba_scan.backends.gpu.plan import Plan

_POINTERS = {"float32": "*fp32", "bfloat16": "*bf16", "float16": "*fp16", "int32": "*i32"}
# JAX assembles the PTX with the user's own CUDA, so ask for the oldest version that will do.
_PTX_VERSIONS = {**dict.fromkeys((80, 86, 87, 89, 90, 100, 120), 87), 103: 88, 110: 90, 121: 88}


class Compiled(NamedTuple):
    ptx: str
    shared_bytes: int


def compiler_options(plan: Plan, capability: int) -> dict[str, Any]:
    return {
        "num_warps": plan.tiles.warps,
        "ptx_version": _PTX_VERSIONS.get(capability),
        "enable_fp_fusion": True,
    }


def compile_launch(launch: Launch, capability: int) -> Compiled:
    arrays = launch.inputs | launch.outputs
    pointers = tuple((name, _POINTERS[value.dtype.name]) for name, value in arrays.items())
    return _compile(launch.kernel, launch.plan, pointers, capability)


@functools.cache
def _compile(
    kernel: Any, plan: Plan, pointers: tuple[tuple[str, str], ...], capability: int
) -> Compiled:
    given = {**dict(pointers), "extent": ("i32", "i32")}
    signature = {name: given.get(name, "constexpr") for name in kernel.arg_names}
    constants = {name: None for name in kernel.arg_names if name not in given} | {"plan": plan}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name, _ in pointers}
    built = triton.compile(
        GluonASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        # Triton assembles a cubin too, which nothing here uses.
        options=compiler_options(plan, capability) | {"ptx_options": "-O0"},
    )
    return Compiled(built.asm["ptx"], built.metadata.shared)
