"""One of two processes on loopback that check a sharded gradient against the unsharded one."""

import sys

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

from mamba_scan import compute_mamba_scan
from mamba_scan.core import proof
from mamba_scan.targets import TARGETS
from tests.support import programs
from tests.support.transforms import ARGUMENTS, assert_close, grad

port, rank = map(int, sys.argv[1:])
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
if rank == 1:  # it proves its kernels while the other does not
    TARGETS["numba"] = TARGETS["numba"]._replace(needs_proof=True)

mesh = jax.make_mesh((2, 2), ("rows", "channels"), (AxisType.Auto,) * 2)
wide = P("rows", None, "channels")
specs = (wide, P(None, "channels"), P("rows"), P("rows"), wide, P("channels"))
arguments = [
    jax.make_array_from_callback(value.shape, NamedSharding(mesh, spec), value.__getitem__)
    for value, spec in zip(ARGUMENTS, specs, strict=True)
]
program = jax.jit(grad(compute_mamba_scan)).lower(*arguments).compile()
whole = jax.device_get(jax.jit(grad(compute_mamba_scan))(*ARGUMENTS))
for got, want in zip(program(*arguments), whole, strict=True):
    for shard in got.addressable_shards:
        assert_close(shard.data, want[shard.index])
assert programs.kernel_inputs(program) == {(2, 35, 4)}
assert proof._verdict.cache_info().misses == rank
print(*programs.kernels(program), *programs.collectives(program))
