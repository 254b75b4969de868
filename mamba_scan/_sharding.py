"""Gives each device its own batch rows and channels to scan, whatever kind of mesh it is on.

Manual axes    already local; operands are cast to vary alike, and JAX derives the sums
Explicit axes  the layout is read from the type of `x`, and the work enters `shard_map`
Auto axes      the layout is known only to the compiler, so `custom_partitioning` asks it
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from mamba_scan._operands import GRADIENT, axes_of

Arrays = dict[str, Array]
Types = dict[str, Any]
"""Anything with a shape, by name. A gradient's name starts with `GRADIENT`."""


class Layout:
    """Splits batch and channel axes as `x` is split, and no others."""

    def __init__(self, x: Any) -> None:
        self.mesh = x.sharding.mesh
        *self.batch, _, self.channel = (*x.sharding.spec, *[None] * x.ndim)[: x.ndim]
        names = (self.channel,) if isinstance(self.channel, str) else self.channel or ()
        self.channel_shards = math.prod(self.mesh.shape[name] for name in names)
        self.batch_shape = x.shape[:-2]

    def spec(self, name: str, shape: tuple[int, ...]) -> PartitionSpec:
        sizes = zip(self.batch, self.batch_shape, shape, strict=False)
        batch = [axis if size == full else None for axis, full, size in sizes]
        split = "dgh" if self.splits_groups(name, shape) else "d"
        return PartitionSpec(*batch, *(self.channel if i in split else None for i in axes_of(name)))

    def sharding(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(name, shape))

    def splits_groups(self, name: str, shape: tuple[int, ...]) -> bool:
        return _is_grouped(name) and shape[-2] % self.channel_shards == 0

    def localise(
        self, run: Callable[[Arrays], Arrays], inputs: Types
    ) -> Callable[[Arrays], Arrays]:
        """`run` on one shard. Where shards share a group, each holds all of `b` or `c`."""
        shared = [
            name
            for name, value in inputs.items()
            if _is_grouped(name) and not self.splits_groups(name, value.shape)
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


def conform(arrays: Arrays) -> Arrays:
    """Lays every array out like `x`. JAX transposes these casts into the gradients' sums."""
    axes = frozenset().union(*map(_varying, arrays.values()))
    arrays = {name: vary(value, axes) for name, value in arrays.items()}
    mesh = _widest_mesh(arrays)
    if not mesh.explicit_axes:
        return arrays
    x = jax.typeof(arrays["x"])
    layout = Layout(x.update(sharding=NamedSharding(mesh, x.sharding.spec)))
    return {
        name: jax.sharding.reshard(value, layout.sharding(name, value.shape))
        for name, value in arrays.items()
    }


def vary(value: Array, axes: frozenset[Any]) -> Array:
    missing = tuple(sorted(axes - _varying(value)))
    return jax.lax.pcast(value, missing, to="varying") if missing else value


def output_types(x: Any, outputs: Types) -> Types:
    """The abstract values of `outputs`, given that of `x`."""
    layout = Layout(x)
    return {
        name: x.update(
            shape=t.shape, dtype=t.dtype, weak_type=False, sharding=layout.sharding(name, t.shape)
        )
        for name, t in outputs.items()
    }


def on_explicit_shards(run: Callable[[Arrays], Arrays], arrays: Arrays, outputs: Types) -> Arrays:
    x = jax.typeof(arrays["x"])
    if not x.sharding.mesh.explicit_axes:
        return run(arrays)
    layout = Layout(x)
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


def on_auto_shards(run: Callable[[Arrays], Arrays], arrays: Arrays, outputs: Types) -> Arrays:
    inputs = {name: jax.typeof(value) for name, value in arrays.items()}

    def flat(run: Callable[[Arrays], Arrays]) -> Callable[..., tuple[Array, ...]]:
        def call(*values: Array) -> tuple[Array, ...]:
            results = run(dict(zip(inputs, values, strict=True)))
            return tuple(results[name] for name in outputs)

        return call

    def partition(mesh: Any, input_types: Any, _: Any) -> tuple[Any, ...]:
        layout = Layout(input_types[list(inputs).index("x")])
        ins, outs = (
            tuple(layout.sharding(name, t.shape) for name, t in types.items())
            for types in (inputs, outputs)
        )
        return mesh, flat(layout.localise(run, inputs)), outs, ins

    def factors(name: str, shape: tuple[int, ...]) -> str:
        sizes = enumerate(zip(inputs["x"].shape[:-2], shape, strict=False))
        batch = [f"b{i}" if size == full else f"one{i}" for i, (full, size) in sizes]
        return " ".join([*batch, *axes_of(name)])

    rule = " -> ".join(
        ", ".join(factors(name, t.shape) for name, t in types.items())
        for types in (inputs, outputs)
    )
    whole = tuple(dict.fromkeys(f for f in rule.replace(",", "").split() if f in ("l", "s", "k")))
    op = custom_partitioning(flat(run))
    op.def_partition(partition, sharding_rule=rule, need_replication_factors=whole)
    return dict(zip(outputs, op(*arrays.values()), strict=True))


def _is_grouped(name: str) -> bool:
    return name.removeprefix(GRADIENT) in ("b", "c")


def _varying(value: Array) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying


def _widest_mesh(arrays: Any) -> Any:
    meshes = (jax.typeof(value).sharding.mesh for value in jax.tree.leaves(arrays))
    return max(
        meshes, key=lambda mesh: len(mesh.axis_names), default=jax.sharding.get_abstract_mesh()
    )
