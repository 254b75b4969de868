"""The processor that kernels are compiled for, and the compiler."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features

from mamba_scan.tiles import Device


@dataclass(frozen=True)
class Machine:
    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def family(self) -> str:
        if self.is_arm:
            return "neon"
        return "avx512" if self.has("avx512bw") else "avx2" if self.has("avx2") else "sse"

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def device(self) -> Device:
        return Device("numba", f"{self.name} {self.family}", self.family, os.cpu_count() or 1)

    def target(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        # A larger code model would spend a register on the address of each constant.
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.name, self.features, reloc="pic", codemodel="small", jit=True
        )

    def optimise(self, module: ir.Module) -> llvm.ModuleRef:
        target = self.target()
        module.triple, module.data_layout = self.triple, str(target.target_data)
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        # The kernels are vectorised and unrolled as written; more of either only costs time.
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(target, options)
        passes.getModulePassManager().run(parsed, passes)
        return parsed

    def compile(self, module: ir.Module) -> bytes:
        return self.target().emit_object(self.optimise(module))


@functools.cache
def host() -> Machine:
    """This processor as Numba sees it, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES apply."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    return Machine(
        llvm.get_process_triple(),
        llvm.get_host_cpu_name() if name is None else name,
        get_host_cpu_features() if features is None else features,
    )
