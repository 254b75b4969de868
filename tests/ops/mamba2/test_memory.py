"""What the compiler sets aside. Nothing here runs."""

import math

import jax
import pytest

from mamba_scan import compute_mamba2_scan, mamba2_step

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.parametrize("name", ["numba", pytest.param("xla", marks=pytest.mark.slow)]),
]


def arrays(*steps, heads=24, head_size=64, states=128):
    shapes = (*steps, heads, head_size), (heads,), *[(*steps, states)] * 2, (*steps, heads)
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


def test_the_backward_keeps_a_state_every_128_steps_and_needs_little_more(name):
    def forward(*v):
        return jax.vjp(lambda *v: compute_mamba2_scan(*v, implementation=name), *v)

    def workspace(length):
        y, pull_back = jax.eval_shape(forward, *arrays(1, length))
        kept = [v.shape for v in jax.tree.leaves(pull_back) if v.size > y.size or v.ndim == 5]
        assert kept == [(1, length // 128 - 1, 128, 24, 64)]
        program = jax.jit(lambda pull_back, dy: pull_back(dy)).lower(pull_back, y).compile()
        return program.memory_analysis().temp_size_in_bytes

    short, long = workspace(1024), workspace(10_240)
    assert short <= 4 * math.prod((1024, 24, 64, 128)) / 20
    assert long <= 11 * short


@pytest.mark.parametrize("entries", [None, 64])
def test_a_donated_state_is_updated_in_place(name, entries):
    state = jax.ShapeDtypeStruct((entries or 2, 128, 24, 64), "float32")
    slots = entries and jax.ShapeDtypeStruct((2,), "int32")

    def step(state, slots, *v):
        return mamba2_step(state, *v, slots=slots, implementation=name)

    memory = (
        jax.jit(step, donate_argnums=0).lower(state, slots, *arrays(2)).compile().memory_analysis()
    )
    one_state = 4 * math.prod(state.shape[1:])
    assert memory.alias_size_in_bytes == len(state) * one_state
    assert memory.temp_size_in_bytes < (one_state if name == "numba" else 8 * one_state)
