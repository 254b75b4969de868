"""Compiles a kernel to PTX, with or without a GPU."""

import functools
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from mamba_scan._source import source_digest
from mamba_scan.targets.gpu.runtime import ALIGNMENT, Compiled

_POINTERS = {
    "float32": "*fp32",
    "bfloat16": "*bf16",
    "float16": "*fp16",
    "int32": "*i32",
    "int8": "*i8",
    "bool": "*u8",
}
# JAX assembles the PTX with the user's own CUDA, so ask for the oldest version that will do.
PTX_VERSIONS = {**dict.fromkeys((80, 86, 87, 89, 90), 80), 100: 86, 103: 88, 110: 90, 120: 87}
PTX_VERSIONS[121] = 88


@functools.cache
def compile_kernel(
    kernel: Any,
    plan: Any,
    types: tuple[tuple[str, Any], ...],
    options: tuple[tuple[str, int], ...],
    capability: int,
) -> Compiled:
    """`types` has an array's element type, or Triton's name for the type of scalars."""
    given = {name: _POINTERS.get(kind, kind) for name, kind in types}
    signature = {name: given.get(name, "constexpr") for name in kernel.arg_names}
    constants = {name: None for name in kernel.arg_names if name not in given} | {"plan": plan}
    aligned = {
        (kernel.arg_names.index(name),): [["tt.divisibility", ALIGNMENT]]
        for name, kind in types
        if kind in _POINTERS
    }
    language = GluonASTSource if kernel.is_gluon() else ASTSource
    source = language(kernel, signature, constants, aligned)
    # Triton's key for its disk cache misses plain Python, such as the properties of a plan.
    key = source.hash() + source_digest(kernel.__module__, type(plan).__module__)
    source.hash = lambda: key
    settings = {
        "ptx_version": PTX_VERSIONS.get(capability),
        "enable_fp_fusion": True,
        "ptx_options": "-O0",  # Triton assembles a cubin too, which nothing here uses
    }
    built = triton.compile(source, GPUTarget("cuda", capability, 32), settings | dict(options))
    facts = built.metadata
    return Compiled(facts.name, built.asm["ptx"], facts.num_warps, facts.shared, capability)
