"""XLA:GPU's real compile for H100s, with ptxas and the Triton runtime's handler, and no device."""

import functools
import math
import re
from importlib import metadata

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

from tests.support.emulation import offline_gpu

# From NVIDIA's data sheet and programming guide, in the form of XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"  driver_version: "12.6.0"  runtime_version: "12.6.0"
  cuda_compute_capability { major: 9  feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
"""


def oldest_cuda():
    """The folder of CUDA 12.6's compiler, the oldest that `jax[cuda12]` allows."""
    return metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc")


@functools.cache
def _devices(count):
    jax.devices()
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology=f"1x1x{count}"
    )
    return found.devices


def mesh(shape=(1, 1), kind=AxisType.Auto):
    devices = np.reshape(_devices(math.prod(shape)), shape)
    return Mesh(devices, ("rows", "channels"), axis_types=(kind, kind))


def placed(value, on, *spec):
    """The type of `value`, laid out on a mesh."""
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=NamedSharding(on, jax.P(*spec)))


def compile_for_h100(function, *arguments, donate=()):
    """Arguments come from `placed`."""
    options = {"xla_gpu_cuda_data_dir": str(oldest_cuda())}
    with offline_gpu(90):
        return jax.jit(function, donate_argnums=donate).lower(*arguments).compile(options)


def launches(program):
    return program.as_text().count('custom_call_target="triton_kernel_call_ffi"')


def moves(program, size):
    """The copies and transposes, fused or not, of arrays with so many elements or more."""
    found = re.findall(r"= \w+\[([\d,]+)]\S* (copy|transpose)\(", program.as_text())
    return [each for each in found if math.prod(map(int, each[0].split(","))) >= size]
