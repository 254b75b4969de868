"""What JAX hands to a GPU, seen by lowering for one."""

import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import pytest
import triton
import triton.language as tl

from mamba_scan import backends, compute_mamba_scan, explain, mamba_step
from mamba_scan.targets.gpu import resources
from tests.support import cases, machines, programs
from tests.support.emulation import emulated_gpu, offline_gpu
from tests.support.ptx.syntax import without_debug_information

pytestmark = pytest.mark.gpu


def gradient(arrays, implementation=None):
    return jax.value_and_grad(
        lambda v: compute_mamba_scan(**v, implementation=implementation).astype("float32").sum()
    )(arrays)


@machines.needs_cuda_lowering
@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((8, 2048, 1536, 16), ["backward", "forward"]),
        ((1, 2048, 1536, 16), ["backward", "forward", "summary", "summary"]),
    ],
    ids=["whole", "split"],
)
def test_the_launched_ptx_is_the_ptx_that_is_emulated_and_counted(shape, kernels):
    v = resources.abstract_operands(shape, "bfloat16")
    arrays = {name: getattr(v, name) for name in ("x", "b", "c", "delta", "d")}
    arrays["a"] = jax.ShapeDtypeStruct(v.a.shape[1:], v.a.dtype)
    with offline_gpu(90):
        lowered = programs.lower_for_cuda(gradient, arrays)
    assert programs.gpu_kernels(lowered) == kernels
    assert "stablehlo.pad" not in lowered.as_text()

    emulated = []
    with emulated_gpu(lambda ptx: emulated.append(ptx) or ptx):
        jax.jit(gradient, static_argnums=1).trace(arrays, "triton").lower(
            lowering_platforms=("cpu",)
        )
    launched = programs.launched_ptx(lowered)
    assert {*map(without_debug_information, launched)} == {
        *map(without_debug_information, emulated)
    }


@machines.needs_cuda_lowering
def test_a_step_aliases_its_state():
    arrays = cases.at(cases.draw((4, 1, 64, 16)), 0)
    with offline_gpu(90):
        lowered = programs.lower_for_cuda(
            lambda s, v: mamba_step(s, **v), jnp.ones((4, 16, 64)), arrays
        )
    assert programs.gpu_kernels(lowered) == ["forward"]
    assert "output_tuple_indices = [1], operand_index = 6" in lowered.as_text()


@triton.jit
def double(x, y):
    tl.store(y + tl.arange(0, 128), 2 * tl.load(x + tl.arange(0, 128)))


@machines.needs_cuda_lowering
def test_other_kernels_keep_the_passes_of_plain_triton():
    from mamba_scan.ops.mamba1.gpu.jax_launch import jax_triton

    def call(x):
        return jax_triton.triton_call(x, kernel=double, out_type=x, grid=1, compute_capability=90)

    primitive = jax.extend.core.Primitive("double")  # jax-triton cannot be jitted on JAX 0.12
    primitive.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(primitive, jax.interpreters.mlir.lower_fun(call, False))
    (ptx,) = programs.launched_ptx(programs.lower_for_cuda(primitive.bind, jnp.ones(128)))
    assert ".entry double" in ptx


ARRAYS = cases.draw((1, 5, 16, 2))


def test_an_old_gpu_gets_xla():
    with offline_gpu(75):
        found = explain(**ARRAYS, device="cuda")
        assert (found.implementation, "sm_80 or later" in found.reason) == ("xla", True)
        assert programs.gpu_kernels(programs.lower_for_cuda(gradient, ARRAYS)) == []


@pytest.mark.parametrize("version", [None, "0.5.0"])
def test_a_missing_or_untested_launcher_warns_once_with_the_cure(version, monkeypatch):
    def installed(package):
        if version is None:
            raise metadata.PackageNotFoundError(package)
        return version

    monkeypatch.setattr(metadata, "version", installed)
    monkeypatch.setattr(backends, "_warned", set())
    with offline_gpu(90):
        with pytest.warns(UserWarning, match="pip install jax-triton==0.4.1") as warnings:
            assert programs.gpu_kernels(programs.lower_for_cuda(gradient, ARRAYS)) == []
        assert len(warnings) == 1
        assert ("Python 3.12" in str(warnings[0].message)) == (sys.version_info < (3, 12))
        with pytest.raises(ValueError, match="'triton' cannot serve this call: jax-triton"):
            programs.lower_for_cuda(lambda v: gradient(v, "triton"), ARRAYS)
