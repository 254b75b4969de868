"""Gives each device its own batch rows and channels to scan, whatever kind of mesh it is on.

Manual axes    already local; operands are cast to vary alike, and JAX derives the sums
Explicit axes  the layout is read from the type of `x`, and the work enters `shard_map`
Auto axes      the layout is known only to the compiler, so `custom_partitioning` asks it
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from mamba_scan._rounding import ceil_div
from mamba_scan.core.arrays import GRADIENT, Arrays
from mamba_scan.core.operator import Operator

Types = dict[str, Any]
"""Anything with a shape, by name. A gradient's name starts with `GRADIENT`."""


class Layout:
    """Splits batch and channel axes as `x` is split, and no others.

    Rows that share a pool stay together, since any of them may name any entry.
    """

    def __init__(self, op: Operator, x: Any, pooled: bool) -> None:
        self.op, self.mesh, self.batch_shape = op, x.sharding.mesh, op.batch_shape(x)
        spec = (*x.sharding.spec, *[None] * x.ndim)
        *self.batch, _, self.channel = spec[: len(self.batch_shape) + 2]
        if pooled:
            self.batch[-1] = None
        names = (self.channel,) if isinstance(self.channel, str) else self.channel or ()
        self.channel_shards = math.prod(self.mesh.shape[name] for name in names)

    def spec(self, name: str, shape: tuple[int, ...]) -> PartitionSpec:
        sizes = zip(self.batch, self.batch_shape, shape, strict=False)
        batch = [axis if size == full else None for axis, full, size in sizes]
        split = "dgh" if self.splits_groups(name, shape) else "d"
        own = (self.channel if axis in split else None for axis in self.op.axes_of(name))
        return PartitionSpec(*batch, *own)

    def sharding(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(name, shape))

    def splits_groups(self, name: str, shape: tuple[int, ...]) -> bool:
        return _is_grouped(self.op, name) and shape[-2] % self.channel_shards == 0

    def localise(
        self, run: Callable[[Arrays], Arrays], inputs: Types
    ) -> Callable[[Arrays], Arrays]:
        """`run` on one shard. Where shards share a group, each holds all the groups."""
        shared = [
            name
            for name, value in inputs.items()
            if _is_grouped(self.op, name) and not self.splits_groups(name, value.shape)
        ]

        def own_groups(grouped: Array) -> Array:
            groups = grouped.shape[-2]
            if groups == 1:
                return grouped
            bands = math.lcm(groups, self.channel_shards)
            own = bands // self.channel_shards
            first = jax.lax.axis_index(self.channel) * own
            return jnp.take(
                grouped, (first + jnp.arange(own)) // (bands // groups), -2, mode="clip"
            )

        def local(arrays: Arrays) -> Arrays:
            outputs = run(arrays | {name: own_groups(arrays[name]) for name in shared})
            for name in shared:
                if (gradient := outputs.get(GRADIENT + name)) is not None:
                    whole = jnp.zeros_like(arrays[name], gradient.dtype)
                    (share,) = jax.vjp(own_groups, whole)[1](gradient)
                    outputs[GRADIENT + name] = jax.lax.psum(share, self.channel)
            return outputs

        return local


def mesh_of(arrays: Any) -> AbstractContextManager[Any]:
    """Makes the arrays' Explicit mesh current, for callers who have not."""
    mesh = _widest_mesh(arrays)
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else nullcontext()


def conform(op: Operator, arrays: Arrays) -> Arrays:
    """Lays every array out like `x`. JAX transposes these casts into the gradients' sums."""
    axes = frozenset().union(*map(_varying, arrays.values()))
    arrays = {name: vary(value, axes) for name, value in arrays.items()}
    mesh = _widest_mesh(arrays)
    if not mesh.explicit_axes:
        return arrays
    x = jax.typeof(arrays["x"])
    layout = Layout(op, x.update(sharding=NamedSharding(mesh, x.sharding.spec)), "pool" in arrays)
    return {
        name: jax.sharding.reshard(value, layout.sharding(name, value.shape))
        for name, value in arrays.items()
    }


def vary(value: Array, axes: frozenset[Any]) -> Array:
    missing = tuple(sorted(axes - _varying(value)))
    return jax.lax.pcast(value, missing, to="varying") if missing else value


def output_types(op: Operator, inputs: Types, outputs: Types) -> Types:
    """The abstract values of `outputs`, given those of the inputs."""
    layout = Layout(op, x := inputs["x"], "pool" in inputs)
    return {
        name: x.update(
            shape=t.shape, dtype=t.dtype, weak_type=False, sharding=layout.sharding(name, t.shape)
        )
        for name, t in outputs.items()
    }


def on_explicit_shards(
    op: Operator, run: Callable[[Arrays], Arrays], arrays: Arrays, outputs: Types
) -> Arrays:
    x = jax.typeof(arrays["x"])
    if not x.sharding.mesh.explicit_axes:
        return run(arrays)
    layout = Layout(op, x, "pool" in arrays)
    ins, outs = (
        {name: layout.spec(name, t.shape) for name, t in types.items()}
        for types in (arrays, outputs)
    )
    local = layout.localise(run, arrays)
    return jax.shard_map(local, mesh=layout.mesh, in_specs=(ins,), out_specs=outs, check_vma=False)(
        arrays
    )


def may_be_auto_sharded(x: Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
    return not (mesh.explicit_axes or mesh.manual_axes or symbolic)


def on_auto_shards(
    op: Operator, run: Callable[[Arrays], Arrays], arrays: Arrays, outputs: Types
) -> Arrays:
    inputs = {name: jax.typeof(value) for name, value in arrays.items()}
    batch_shape = op.batch_shape(inputs["x"])

    def flat(run: Callable[[Arrays], Arrays]) -> Callable[..., tuple[Array, ...]]:
        def call(*values: Array) -> tuple[Array, ...]:
            results = run(dict(zip(inputs, values, strict=True)))
            return tuple(results[name] for name in outputs)

        return call

    def partition(mesh: Any, input_types: Any, _: Any) -> tuple[Any, ...]:
        layout = Layout(op, input_types[list(inputs).index("x")], "pool" in inputs)
        ins, outs = (
            tuple(layout.sharding(name, t.shape) for name, t in types.items())
            for types in (inputs, outputs)
        )
        return mesh, flat(layout.localise(run, inputs)), outs, ins

    def factors(name: str, shape: tuple[int, ...]) -> str:
        sizes = enumerate(zip(batch_shape, shape, strict=False))
        batch = [f"b{i}" if size == full else f"one{i}" for i, (full, size) in sizes]
        return " ".join([*batch, *op.axes_of(name)])

    rule = " -> ".join(
        ", ".join(factors(name, t.shape) for name, t in types.items())
        for types in (inputs, outputs)
    )
    split = {*"dgh", *(f"b{i}" for i in range(len(batch_shape) - ("pool" in inputs)))}
    named = dict.fromkeys(rule.replace(",", "").replace("->", "").split())
    whole = tuple(name for name in named if name not in split and not name.startswith("one"))
    function = custom_partitioning(flat(run))
    function.def_partition(partition, sharding_rule=rule, need_replication_factors=whole)
    return dict(zip(outputs, function(*arrays.values()), strict=True))


def possible_shards(op: Operator, inputs: Types, devices: int) -> Iterator[Types]:
    """The inputs of one device, in each way that the compiler might share them out."""
    batch = op.batch_shape(inputs["x"])
    divisors = [count for count in range(1, devices + 1) if devices % count == 0]

    def shard(name: str, kind: Any, rows: list[int], parts: int) -> Any:
        shape = [ceil_div(size, count) for size, count in zip(kind.shape, rows, strict=False)]
        for axis, size in zip(op.axes_of(name), kind.shape[len(batch) :], strict=True):
            grouped = math.lcm(size, parts) // parts if axis in "gh" else size
            shape.append(ceil_div(size, parts) if axis == "d" else grouped)
        return jax.ShapeDtypeStruct(shape, kind.dtype)

    for *rows, parts in itertools.product(divisors, repeat=len(batch) + 1):
        if devices % (math.prod(rows) * parts) == 0:
            types = {name: shard(name, kind, rows, parts) for name, kind in inputs.items()}
            channels = types["x"].shape[len(batch) + 1]
            if all(channels % t.shape[-2] == 0 for n, t in types.items() if _is_grouped(op, n)):
                yield types


def _is_grouped(op: Operator, name: str) -> bool:
    return op.axes_of(name)[-2:-1] in ("g", "h")


def _varying(value: Array) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying


def _widest_mesh(arrays: Any) -> Any:
    meshes = (jax.typeof(value).sharding.mesh for value in jax.tree.leaves(arrays))
    return max(
        meshes, key=lambda mesh: len(mesh.axis_names), default=jax.sharding.get_abstract_mesh()
    )
