"""What JAX hands to a GPU, seen by lowering for one."""

import re
import zlib
from importlib import metadata

import jax
import jax.numpy as jnp
import pytest
import triton
import triton.language as tl

from mamba_scan import compute_mamba_scan, explain
from mamba_scan.core import choice
from mamba_scan.ops.mamba1.gpu import counts
from mamba_scan.targets.gpu import launch, resources, runtime
from tests.support import cases, machines, offline, operators, programs
from tests.support.emulation import emulated_gpu, offline_gpu
from tests.support.ptx.syntax import without_debug_information

pytestmark = [pytest.mark.gpu, machines.needs_cuda_lowering]

ARRAYS = cases.draw((1, 5, 16, 2))


def gradient(arrays, implementation=None):
    return jax.value_and_grad(
        lambda v: compute_mamba_scan(**v, implementation=implementation).astype("float32").sum()
    )(arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((8, 2048, 1536, 16), ["backward", "forward"]),
        ((1, 2048, 1536, 16), ["backward", "forward", "summary", "summary"]),
    ],
    ids=["whole", "split"],
)
def test_the_launched_ptx_is_the_ptx_that_is_emulated_and_counted(shape, kernels):
    v = counts.abstract_operands(shape, "bfloat16")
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


@triton.jit
def scale(x, total, factor, y, plan: tl.constexpr):
    at = tl.program_id(0) * plan + tl.arange(0, plan)
    tl.store(y + at, tl.sum(tl.load(x + at)[:, None] * tl.load(total + at)[None, :], 0) * factor)


def fields(message):
    """A protocol buffer's fields in order, as (number, integer or bytes)."""

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            byte, at = message[at], at + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    at, found = 0, []
    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        value = varint()
        if wire_type == 2:
            value, at = message[at : at + value], at + value
        found.append((number, value))
    return found


def test_our_call_matches_that_of_jax_triton_field_for_field(monkeypatch):
    # Without this constant, which Triton 3.6 lacks, jax-triton stubs out its NVIDIA back end.
    monkeypatch.setattr(triton.backends.nvidia.driver, "TMA_TF32", 11, raising=False)
    jax_triton = pytest.importorskip("jax_triton")
    kind = jax.ShapeDtypeStruct((384,), "float32")

    def theirs(x):
        options = {"num_warps": 2, "ptx_version": 80, "enable_fp_fusion": True}
        settings = {"grid": 3, "compute_capability": 90, "backend_options": options}
        return jax_triton.triton_call(
            x, x, 7, plan=128, kernel=scale, name="scale", out_type=kind, **settings
        )

    def ours(x):
        call = launch.Launch(scale, 128, 3, 2, {"factor": 7}, {"x": x, "total": x}, {"y": kind})
        return launch.custom_call(call, 90)["y"]

    def described(function):
        primitive = jax.extend.core.Primitive("scale")  # jax-triton cannot be jitted on JAX 0.12
        primitive.def_abstract_eval(lambda x: x)
        rule = jax.interpreters.mlir.lower_fun(function, False)
        jax.interpreters.mlir.register_lowering(primitive, rule)
        lowered = programs.lower_for_cuda(primitive.bind, jnp.ones(384))
        (operation,) = programs.triton_calls(lowered)
        opaque = operation.attributes["mhlo.backend_config"]["opaque"].value_bytes
        (_, call), *names = fields(zlib.decompress(opaque))
        (_, kernel), *grid_and_parameters = fields(call)
        kernel = [
            (number, without_debug_information(v.decode()) if b".version" in v else v)
            if isinstance(v, bytes)
            else (number, v)
            for number, v in fields(kernel)
            if not (isinstance(v, bytes) and b"tt.func" in v)  # source, which only a log shows
        ]
        attributes = {n: str(operation.attributes[n]) for n in operation.attributes}
        del attributes["mhlo.backend_config"]
        return names, grid_and_parameters, kernel, attributes

    assert described(ours) == described(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@operators.each
def test_the_oldest_cuda_that_jax_allows_assembles_the_kernels(op, capability):
    arrays, function = operators.draw(op, options=operators.everything(op))
    with offline_gpu(capability):
        lowered = programs.lower_for_cuda(operators.with_gradients(function), arrays)
    kernels = programs.launched_ptx(lowered)
    assert len(kernels) >= 2
    for ptx in kernels:
        assert ptx.startswith(".version 8.0")
        kernel = runtime.Compiled("", re.sub(r"\.loc\s.*", "", ptx), 1, 0, capability)
        assert resources.assemble(kernel, offline.oldest_cuda() / "bin" / "ptxas").opcodes


def test_an_old_gpu_gets_xla():
    with offline_gpu(75):
        found = explain(**ARRAYS, device="cuda")
        assert (found.implementation, "sm_80 or later" in found.reason) == ("xla", True)
        assert programs.gpu_kernels(programs.lower_for_cuda(gradient, ARRAYS)) == []


def triton_version(version):
    def installed(package):
        if version is None:
            raise metadata.PackageNotFoundError(package)
        return version

    return lambda monkeypatch: monkeypatch.setattr(metadata, "version", installed)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (triton_version(None), "Triton is not installed"),
        (triton_version("3.10.0"), "Triton 3.10.0 is untested"),
        (lambda patch: patch.setattr(runtime, "TARGET", "renamed"), "the Triton runtime"),
        (lambda patch: patch.setattr("jaxlib.gpu_triton.TritonKernel", int), "the Triton runtime"),
        (lambda patch: patch.delattr("jaxlib.gpu_triton.TritonKernelCall"), "the Triton runtime"),
    ],
)
def test_an_unknown_interface_gets_xla_and_one_warning(change, reason, monkeypatch):
    change(monkeypatch)
    monkeypatch.setattr(choice, "_warned", set())
    with offline_gpu(90):
        with pytest.warns(UserWarning, match=f"{reason}.*pip install") as warnings:
            assert programs.gpu_kernels(programs.lower_for_cuda(gradient, ARRAYS)) == []
        assert len(warnings) == 1
        with pytest.raises(ValueError, match=f"'triton' cannot serve this call: .*{reason}"):
            programs.lower_for_cuda(lambda v: gradient(v, "triton"), ARRAYS)
