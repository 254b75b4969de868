"""A large pool is never copied, and its far end is reached."""

import functools
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import machines, offline, operators, pools, ptx
from tests.support.emulation import emulated_gpu

CALLS = pytest.mark.parametrize("function", [pools.step, pools.scan])
XLA = pytest.param("xla", marks=pytest.mark.slow)


def call_of(function, op, implementation):
    """A function of the pool, the other arrays and the slots; and those, for one row."""
    arrays, switches = pools.draw(op, 8 * pools.chunk_of(op), rows=1)
    arrays = arrays if function is pools.scan else pools.at(arrays, slice(None), 0)
    slots = np.zeros(arrays["x"].shape[: 2 if function is pools.scan else 1], "int32")

    def run(pool, arrays, slots):
        return function(op, switches, implementation, arrays | {"initial_state": pool}, slots)

    return run, arrays.pop("initial_state")[:1], arrays, slots


def enlarged(pool, elements):
    return jax.ShapeDtypeStruct((elements // pool.size + 2, *pool.shape[1:]), pool.dtype)


def assert_in_place(program, pool):
    size, memory = pool.size * pool.dtype.itemsize, program.memory_analysis()
    assert memory.alias_size_in_bytes == size
    assert memory.temp_size_in_bytes < size / 10
    assert not offline.moves(program, pool.size)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("chosen", [None, XLA])
@CALLS
@operators.each
def test_a_donated_pool_is_not_copied_on_a_cpu(op, function, chosen):
    run, entry, *rest = call_of(function, op, chosen)
    pool = enlarged(entry, 1 << 28)
    assert_in_place(jax.jit(run, donate_argnums=0).lower(pool, *rest).compile(), pool)


@pytest.mark.usefixtures("on_cpu")
@operators.each
def test_a_pool_that_a_loop_carries_is_not_copied(op):
    run, entry, arrays, slots = call_of(pools.step, op, None)
    pool = enlarged(entry, 1 << 28)

    def decode(pool, arrays, slots):
        return jax.lax.scan(lambda pool, now: run(pool, arrays, now)[::-1], pool, slots)

    lowered = jax.jit(decode, donate_argnums=0).lower(pool, arrays, np.stack([slots] * 3))
    assert_in_place(lowered.compile(), pool)


@pytest.mark.gpu
@machines.needs_cuda_lowering
@pytest.mark.parametrize("chosen", ["triton", XLA])
@pytest.mark.parametrize("function", [pools.step, pytest.param(pools.scan, marks=pytest.mark.slow)])
@operators.each
def test_a_donated_pool_is_not_copied_on_a_gpu(op, function, chosen):
    run, entry, *rest = call_of(function, op, chosen)
    pool, place = enlarged(entry, 1 << 28), functools.partial(offline.placed, on=offline.mesh())
    program = offline.compile_for_h100(run, *jax.tree.map(place, (pool, *rest)), donate=0)
    assert_in_place(program, pool)
    if chosen == "triton":
        assert offline.launches(program)
        assert " while(" not in program.as_text(), "the host would wait for its condition"


@pytest.mark.huge
@pytest.mark.parametrize("chosen", [None, "xla"])
@operators.each
def test_a_step_at_the_last_slot_past_32_bits(op, chosen):
    run, entry, arrays, slots = call_of(pools.step, op, chosen)
    kind, run = enlarged(entry, 1 << 31), jax.jit(run, donate_argnums=0)
    want = run(jnp.ones_like(entry), arrays, slots)
    y, pool = run(jnp.ones(kind.shape, kind.dtype), arrays, slots + (kind.shape[0] - 1))
    np.testing.assert_array_equal(y, want[0])
    np.testing.assert_array_equal(pool[-1:], want[1])

    def changed(count, entry):
        return count + (entry != 1).any(), None

    assert jax.lax.scan(changed, 0, pool)[0] == 1


@pytest.mark.gpu
@operators.each
def test_an_emulated_gpu_steps_at_the_last_slot_past_32_bits(op):
    """Only the last entry exists, so the emulator refuses any other address in the pool."""
    launch = pytest.importorskip("mamba_scan.targets.gpu.launch")
    run, entry, arrays, slots = call_of(pools.step, op, "triton")
    kind, names, written = enlarged(entry, 1 << 32), [], []

    def with_last_entry(call, capability, emulate):
        names[:] = [name for name, value in call.inputs.items() if value.size == kind.size]
        whole = {name: call.inputs[name] for name in names}
        inputs = call.inputs | dict.fromkeys(names, entry)
        outputs = call.outputs | dict.fromkeys(names, kind.update(shape=entry.shape))
        return emulate(replace(call, inputs=inputs, outputs=outputs), capability) | whole

    def shifted(source, shared, programs, warps, parameters, inputs, outputs, emulate=ptx.run):
        (pool,) = names
        last = ptx.memory.GlobalMemory(inputs, outputs).address_of(pool)
        first = last - (kind.shape[0] - 1) * entry.nbytes
        parameters = [first if name == pool else name for name in parameters]
        emulate(source, shared, programs, warps, parameters, inputs, outputs)
        written.append(outputs[pool])

    with jax.default_device(jax.devices("cpu")[0]), emulated_gpu():
        want = jax.device_get(jax.jit(run)(entry, arrays, slots))
        narrowed = functools.partial(with_last_entry, emulate=launch.custom_call)
        with (
            mock.patch.object(launch, "custom_call", narrowed),
            mock.patch.object(ptx, "run", shifted),
        ):
            # The pool is never read, so it is never made.
            only_y = jax.jit(lambda *rest: run(jnp.zeros(kind.shape, kind.dtype), *rest)[0])
            y = jax.device_get(only_y(arrays, slots + (kind.shape[0] - 1)))
    np.testing.assert_array_equal(y, want[0])
    np.testing.assert_array_equal(written, [want[1]])
