"""The test on first use: on a new kind of device, kernels must first match the reference."""

import concurrent.futures
import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs

from mamba_scan._files import write_atomically
from mamba_scan._source import source_digest
from mamba_scan.core import samples
from mamba_scan.core.call import call
from mamba_scan.core.operator import Operator
from mamba_scan.targets import TARGETS
from mamba_scan.targets.unavailable import Unavailable
from mamba_scan.tiles import Device, Problem

CHECKED = Path(__file__).with_name("checked.json")
"""The operators that have a passing `check` record, by device kind."""

# Sharing XLA's own tuning out among processes would wait for those that are not proving anything.
_ALONE = {"xla_gpu_shard_autotuning": False}
_SLACK = 8  # epsilons of the call's type, beyond the float32 error; a fault is far larger


def prove(op: Operator, device: Device, problem: Problem) -> None:
    """Raises `Unavailable` if the kernels fail. With no device to run them on, they pass."""
    if fault := _verdict(op, device, problem.dtype, problem.has_slots):
        raise Unavailable(fault, curable=True)


@functools.cache
def _verdict(op: Operator, device: Device, dtype: str, slots: bool) -> str:
    """What is wrong with the kernels for calls of this type, with slots or without, if anything."""
    if op.name in json.loads(CHECKED.read_bytes()).get(device.kind, ()):
        return ""
    try:
        chip = jax.local_devices(backend=TARGETS[device.implementation].load().PLATFORM)[0]
    except RuntimeError:
        return ""
    path = _path(op, device, dtype, slots, chip)
    try:
        fault = json.loads(path.read_bytes())["fault"]
    except (OSError, ValueError, LookupError, TypeError):
        fault = _find_fault(op, device.implementation, dtype, slots, chip)
        if "RESOURCE_EXHAUSTED" not in fault:  # which says nothing of the kernels
            with contextlib.suppress(OSError):
                write_atomically(path, json.dumps({"fault": fault}))
    cure = f"To try again, delete {path}"
    return fault and f"its {op.name} kernels failed their first test in {dtype}: {fault}. {cure}"


def _path(op: Operator, device: Device, dtype: str, slots: bool, chip: Any) -> Path:
    kernels = op.kernels_for(device.implementation)
    assert kernels
    compiler = TARGETS[device.implementation].load().compiler()
    versions = jax.__version__, compiler, chip.client.platform_version
    key = repr((device.kind, slots, versions, source_digest(kernels.module, __name__)))
    name = f"{op.name}-{dtype}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
    return platformdirs.user_cache_path("mamba_scan") / "proofs" / name


def _find_fault(op: Operator, implementation: str, dtype: str, slots: bool, chip: Any) -> str:
    options = samples.every_option(op, slots)
    run = functools.partial(_run, op, samples.draw(op, op.ragged_shape, options, dtype), chip)
    # New threads are outside the caller's `jit`, `grad`, mesh and any other context.
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        try:
            got, want = threads.map(run, (implementation, "reference"))
        except Exception as error:
            return f"{type(error).__name__}: {str(error).strip()[:300]}"
    limit = 2e-4 + _SLACK * float(jnp.finfo(dtype).eps)
    for name, value in want.items():
        right = value.astype("float64")
        distance = np.abs(got[name].astype("float64") - right).max() / np.abs(right).max()
        if not distance <= limit:
            return f"{name} differs from the reference's by {distance:.1e} of its largest value"
    return ""


def _run(op: Operator, given: dict[str, Any], chip: Any, implementation: str) -> dict[str, Any]:
    arrays, _ = samples.arrays_and_switches(given)
    moving = [name for name, value in arrays.items() if jnp.issubdtype(value.dtype, jnp.floating)]
    settings = given | {"implementation": implementation, "return_final_state": True}

    def both(arrays: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: arrays[name] for name in moving}
        (y, state), pull_back = jax.vjp(lambda v: call(op, settings | arrays | v), inputs)
        (found,) = pull_back((arrays["x"], arrays["initial_state"]))  # any cotangents will do
        gradients = {f"the gradient of {name}": value for name, value in found.items()}
        return {"y": y, "the final state": state} | gradients | step(arrays)

    def step(arrays: dict[str, Any]) -> dict[str, Any]:
        now = {k: v for k, v in samples.at(op, arrays, 0).items() if k in (*moving, "slots")}
        now["state"] = now.pop("initial_state")
        switches = {name: given[name] for name in op.switches}
        y, state = call(op, now | switches | {"implementation": implementation})
        return {"a step's y": y, "a step's state": state}

    with jax.transfer_guard("allow"), jax.disable_jit(False), jax.set_mesh(None):
        return jax.device_get(jax.jit(both, compiler_options=_ALONE)(jax.device_put(arrays, chip)))
