"""Runs and lowers the GPU and TPU kernels on a machine with neither."""

import contextlib
from unittest import mock

import jax
import numpy as np

from mamba_scan.targets import gpu, tpu
from mamba_scan.tiles import Device
from tests.support import ptx

_MULTIPROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 120: 170}


def imaginary_gpu(capability):
    family = f"sm_{capability}"
    return Device("triton", f"offline {family}", family, _MULTIPROCESSORS.get(capability, 40))


@contextlib.contextmanager
def _patched(module, **replacements):
    # JAX's caches would otherwise keep programs that were lowered for the other world.
    jax.clear_caches()
    try:
        with mock.patch.multiple(module, **replacements):
            yield
    finally:
        jax.clear_caches()


def offline_gpu(capability):
    """Lowering for "cuda" needs no device, and targets this architecture."""
    return _patched(gpu, find_device=lambda: imaginary_gpu(capability))


@contextlib.contextmanager
def emulated_gpu(edit=lambda source: source, capability=90):
    """`implementation="triton"` runs its PTX on the CPU, after `edit` has seen it."""
    from mamba_scan.targets.gpu import launch

    def custom_call(call, capability):
        compiled = call.compile(capability)
        grid = compiled.shared_bytes, call.programs, call.warps
        source, parameters, types = edit(compiled.ptx), call.parameters, call.outputs

        def on_host(inputs):
            outputs = {name: np.full(t.shape, np.nan, t.dtype) for name, t in types.items()}
            inputs = {name: np.array(value, order="C") for name, value in inputs.items()}
            outputs |= {name: inputs[name] for name in outputs if name in inputs}
            ptx.run(source, *grid, parameters, inputs, outputs)
            return outputs

        return jax.pure_callback(on_host, types, call.inputs)

    with (
        _patched(gpu, PLATFORM="cpu", probe=lambda: imaginary_gpu(capability)),
        mock.patch.object(launch, "custom_call", custom_call),
    ):
        yield


def imaginary_tpu(kind="TPU v5 lite"):
    return Device("pallas", kind, "tpu", 1)


def emulated_tpu():
    """`implementation="pallas"` runs in the Pallas interpreter."""
    return _patched(tpu, PLATFORM="cpu", probe=imaginary_tpu, INTERPRET=True)
