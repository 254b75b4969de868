"""XLA's real compile for one H100 and for four."""

import jax
import pytest
from jax.sharding import AxisType

from mamba_scan.ops import OPERATORS
from mamba_scan.targets.gpu import runtime
from tests.support import machines, offline, operators, programs

pytestmark = [pytest.mark.gpu, machines.needs_cuda_lowering]

MESHES = [
    pytest.param((1, 1), AxisType.Auto, id="one"),
    pytest.param((2, 2), AxisType.Auto, id="four-auto", marks=pytest.mark.slow),
    pytest.param((2, 2), AxisType.Explicit, id="four-explicit"),
    pytest.param((1, 1), AxisType.Explicit, id="one-explicit", marks=pytest.mark.slow),
]


def layer(op, length, mesh, options=(), time=slice(None)):
    shape = (8, length, *op.usual_shape[2:])
    arrays, function = operators.draw(op, shape, {*op.options, *options} - {"groups"}, "bfloat16")

    def placed(name, value):
        spec = operators.spec(op, name, value, "rows", None, "channels")
        if time == 0 and operators.has_steps(op, name, value):
            spec, value = (spec[0], *spec[2:]), value[:, 0]
        return offline.placed(value, mesh, *spec)

    return {name: placed(name, value) for name, value in arrays.items()}, function


def gradient(op, mesh):
    arrays, function = layer(op, 256, mesh)

    def both(arrays, dy):
        y, pull_back = jax.vjp(lambda v: function(**v), arrays)
        return y, pull_back(dy)

    return offline.compile_for_h100(both, arrays, arrays["x"]), arrays["x"].size // mesh.size


@pytest.mark.parametrize(("shape", "kind"), MESHES)
@operators.each
def test_a_gradient_runs_our_kernels_on_arrays_where_they_lie(op, shape, kind):
    program, size = gradient(op, offline.mesh(shape, kind))
    assert offline.launches(program) >= 2
    assert not offline.moves(program, size)
    assert programs.collectives(program) <= {"all-reduce"}


@pytest.mark.parametrize(("shape", "kind"), MESHES)
@operators.each
def test_a_donated_step_is_one_launch_in_place(op, shape, kind):
    mesh = offline.mesh(shape, kind)
    arrays, function = layer(op, 1, mesh, ["initial_state"], time=0)
    state, step = arrays.pop("initial_state"), operators.step_of(op, function)
    program = offline.compile_for_h100(lambda s, v: step(s, **v), state, arrays, donate=0)
    assert offline.launches(program) == 1
    assert not offline.moves(program, arrays["x"].size // mesh.size)
    assert not programs.collectives(program)
    shard_bytes = state.size * state.dtype.itemsize // mesh.size
    assert program.memory_analysis().alias_size_in_bytes == shard_bytes


def test_a_planted_transpose_is_seen():
    x = offline.placed(jax.ShapeDtypeStruct((8, 64, 128), "float32"), offline.mesh())
    assert offline.moves(offline.compile_for_h100(lambda x: x.mT, x), x.size)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="it assembles no PTX while compiling")
def test_bad_ptx_fails_the_compile(monkeypatch):
    def spoilt(kernel, *rest, serialise=runtime.serialise):
        return serialise(kernel._replace(ptx=kernel.ptx.replace("ret;", "nonsense;")), *rest)

    monkeypatch.setattr(runtime, "serialise", spoilt)
    with pytest.raises(jax.errors.JaxRuntimeError, match="nonsense"):
        gradient(OPERATORS["mamba1"], offline.mesh())
