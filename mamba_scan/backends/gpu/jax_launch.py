"""Launches the kernels through jax-triton.

jax-triton 0.4.1 sends Gluon through plain Triton's passes, which undo its layouts and double its
cost. Importing this module gives our kernels, and only ours, Gluon's own passes.
"""

import warnings
from typing import Any

import jax_triton
from jax import Array
from jax_triton import triton_lib
from triton.backends.nvidia.compiler import CUDABackend

from mamba_scan.backends.gpu.launches import Launch
from mamba_scan.backends.gpu.ptx import compiler_options


def launch(call: Launch, capability: int) -> list[Array]:
    named = {*call.inputs, *call.outputs, "extent", "plan"}
    operands = [name for name in call.kernel.arg_names if name in call.inputs]
    in_place = {operands.index(name): i for i, name in enumerate(call.outputs) if name in operands}
    if in_place:  # the successor of this argument, `jax.Ref`, cannot be used in a lowering rule
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated", module=__name__)
    return jax_triton.triton_call(
        **call.inputs,
        **{name: None for name in call.kernel.arg_names if name not in named},
        extent=call.extent,
        plan=call.plan,
        kernel=call.kernel,
        name=call.kernel.__name__,
        out_type=list(call.outputs.values()),
        input_output_aliases=in_place,
        grid=call.programs,
        compute_capability=capability,
        backend_options=compiler_options(call.plan, capability),
    )


class _GluonPasses:
    """A CUDA back end on which the first two stages are those for Gluon."""

    def __init__(self, backend: CUDABackend) -> None:
        self.make_ttir = lambda module, *_: module
        self.make_ttgir = backend.gluon_to_ttgir
        self.make_llir, self.make_ptx = backend.make_llir, backend.make_ptx


def _compile_to_ptx(module: Any, backend: Any, *rest: Any) -> Any:
    ours = module.get_entry_func_name().startswith("mamba_scan_")
    return _original(module, _GluonPasses(backend) if ours else backend, *rest)


_original = triton_lib.compile_ttir_to_ptx_inplace
triton_lib.compile_ttir_to_ptx_inplace = _compile_to_ptx
