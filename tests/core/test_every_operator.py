"""JAX's transformations and meshes, for every operator, against its reference."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from tests.support import operators, programs
from tests.support.transforms import assert_close

pytestmark = [operators.each, pytest.mark.usefixtures("on_cpu")]


def small_call(op, options):
    """Four rows of twelve steps, and eight channels or heads."""
    return operators.draw(op, (4, 12, 8, *(min(n, 5) for n in op.ragged_shape[3:])), options)


def loss(function, arrays):
    return lambda floats: jnp.sin(function(**arrays | floats)).sum()


def twice(arrays):
    return jax.tree.map(lambda v: jnp.stack([v, v / 2]), arrays)


TRANSFORMS = {
    "vmap of grad": lambda f: lambda v: jax.vmap(jax.grad(f))(twice(v)),
    "vmap of x alone": lambda f: (
        lambda v: jax.vmap(lambda x: jax.grad(f)(v | x))(twice({"x": v["x"]}))
    ),
    "hvp": lambda f: lambda v: jax.jvp(jax.grad(f), (v,), (v,)),
    "grad of grad": lambda f: jax.grad(lambda v: jax.grad(f)(v)["x"].sum()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(op, name):
    arrays, function = small_call(op, operators.everything(op))
    floats = {k: v for k, v in arrays.items() if v.dtype == "float32"}
    reference = functools.partial(function, implementation="reference")
    got, want = (jax.jit(TRANSFORMS[name](loss(f, arrays)))(floats) for f in (function, reference))
    assert_close(got, want)


def specs(op, arrays, **axes):
    return {name: jax.P(*operators.spec(op, name, v, **axes)) for name, v in arrays.items()}


@pytest.mark.parametrize(
    "kind",
    [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)],
    ids=["auto", "explicit"],
)
def test_batch_and_channels_are_sharded_with_nothing_gathered(op, kind):
    arrays, function = small_call(op, operators.everything(op) - {"groups"})
    mesh = jax.make_mesh((2, 2), ("rows", "channels"), (kind, kind), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, specs(op, arrays, rows="rows", channels="channels"))
        program = jax.jit(operators.with_gradients(function)).lower(placed).compile()
        got = program(placed)
    assert_close(got, operators.in_float64(function, arrays))
    assert {shape[:3] for shape in programs.kernel_inputs(program)} == {(2, 12, 4)}
    assert programs.collectives(program) == {"all-reduce"}


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_one_sequence_across_devices(op, reverse):
    arrays, function = small_call(op, operators.everything(op) - {"reverse"})
    arrays["segment_ids"][1, 6:] += 1
    arrays["mask"][2, 3:8] = False
    function = functools.partial(function, reverse=reverse)
    mesh = jax.make_mesh((4,), ("time",), (AxisType.Auto,), devices=jax.devices("cpu"))

    def split(return_final_state, **arrays):
        return jax.shard_map(
            lambda v: function(**v, sequence_axis="time", return_final_state=True),
            mesh=mesh,
            in_specs=(specs(op, arrays, time="time"),),
            out_specs=(jax.P(None, "time"), jax.P()),
        )(arrays)

    got = jax.jit(operators.with_gradients(split))(arrays)
    assert_close(got, operators.in_float64(function, arrays))
