"""JAX's rules, written once for every operator and back end.

`kernel_p` runs a forward or a backward. Its back end is chosen while lowering, when the platform
and the shard are known; its own derivative is that of the `xla` back end. `tangent_p` is the call
linearised. It runs as `xla` too, but transposes to a backward `kernel_p`, so reverse mode always
reaches the kernels.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from mamba_scan._source import source_digest
from mamba_scan.core import sharding
from mamba_scan.core.arrays import GRADIENT, Arrays, as_gradients, pick, present, usual_promotion
from mamba_scan.core.choice import PLATFORMS, Explanation, Request, choose, warn_if_curable
from mamba_scan.core.dispatch import dispatch
from mamba_scan.core.operator import Mode, Operands, Operator, Results
from mamba_scan.core.sharding import Types
from mamba_scan.targets import TARGETS
from mamba_scan.tiles import Problem

Chooser = Callable[[Problem], Explanation]


def run(op: Operator, v: Operands, mode: Mode, request: Request) -> Results:
    arrays = sharding.conform(op, present(v))
    length = op.problem(v).length
    # One chunk has no checkpoints, and XLA can crash on a sharded array that is empty.
    saves = op.chunk and (jax.export.is_symbolic_dim(length) or length > op.chunk)
    call = _Call(op, tuple(arrays), mode, request, ("checkpoints",) if saves else ())
    if request.implementation == "reference":
        values = call.run(lambda _: Explanation("reference", ""), *arrays.values())
    else:
        values = _differentiable(call, *arrays.values())
    return Results(**dict(zip(call.outputs(arrays), values, strict=True)))


@dataclass(frozen=True)
class _Call:
    """All that is static about one forward or backward. Primitives take its arrays in order."""

    op: Operator
    inputs: tuple[str, ...]
    mode: Mode
    request: Request
    residuals: tuple[str, ...]
    """What a forward that is being differentiated returns beyond its results."""

    @property
    def saving(self) -> "_Call":
        """The same forward, made to be differentiated: its last outputs are the residuals."""
        return replace(self, mode=replace(self.mode, checkpoints=bool(self.residuals), step=False))

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.inputs, values, strict=False))

    def outputs(self, inputs: Types) -> Types:
        v = pick(self.op.operands, inputs)
        if GRADIENT + "y" in inputs:
            return as_gradients(self.op.gradient_types(v))
        return self.op.result_types(v, self.mode)

    def problem(self, inputs: Types) -> Problem:
        return self.op.problem(pick(self.op.operands, inputs))

    def run(self, chooser: Chooser, *values: Array) -> list[Array]:
        def local(arrays: Arrays) -> Arrays:
            return dispatch(self.op, chooser(self.problem(arrays)), self.mode, arrays)

        arrays = self.named(values)
        with usual_promotion():
            outputs = self.outputs(arrays)
            results = sharding.on_explicit_shards(self.op, local, arrays, outputs)
        return [results[name] for name in outputs]

    def run_as_xla(self, *values: Array) -> list[Array]:
        return self.run(lambda _: Explanation("xla", "JAX can differentiate it"), *values)


def _launch(call: _Call, *values: Array) -> list[Array]:
    if call.request.implementation == "xla" or not sharding.may_be_auto_sharded(values[0]):
        return kernel_p.bind(*values, call=call, partitioned=None)

    def local(arrays: Arrays) -> Arrays:
        results = kernel_p.bind(*arrays.values(), call=call, partitioned=None)
        return dict(zip(outputs, results, strict=True))

    def partitioned(*values: Array) -> list[Array]:
        return list(sharding.on_auto_shards(call.op, local, call.named(values), outputs).values())

    with usual_promotion():
        outputs = call.outputs(call.named([jax.typeof(value) for value in values]))
    # jit must see custom_partitioning in a jaxpr before it lowers, so that rides as a parameter.
    return kernel_p.bind(*values, call=call, partitioned=jax.make_jaxpr(partitioned)(*values))


def _types(*inputs: Any, call: _Call, **_: Any) -> list[Any]:
    named = call.named(inputs)
    with usual_promotion():
        return list(sharding.output_types(call.op, named, call.outputs(named)).values())


def _lower_kernel(platform: str, ctx: Any, *values: Any, call: _Call, partitioned: Any) -> Any:
    export = ctx.module_context.lowering_parameters.for_export

    def chooser(problem: Problem) -> Explanation:
        choice = choose(call.op, call.request, problem, platform, export)
        warn_if_curable(choice)
        return choice

    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if partitioned is None or devices == 1 or export:
        return mlir.lower_fun(partial(call.run, chooser))(ctx, *values)

    def on_shards(*values: Array) -> list[Array]:
        return jaxpr_as_fun(partitioned)(*values)

    # JAX's persistent cache knows the partitioning callback only by its address, but hashes names.
    on_shards.__name__ = "shards_" + _prepare_shards(call, chooser, ctx.avals_in, devices)
    return mlir.lower_fun(jax.jit(on_shards))(ctx, *values)


def _prepare_shards(call: _Call, chooser: Chooser, inputs: Sequence[Any], devices: int) -> str:
    """A digest of all that decides the program, whichever shards the compiler picks.

    A program that comes from the cache is not partitioned again, so its kernels are loaded here.
    """
    op, facts = call.op, [repr(call)]
    modules = {__name__, op.xla_forward.__module__, *(kernels.module for kernels in op.kernels)}
    for types in sharding.possible_shards(op, call.named(inputs), devices):
        choice = chooser(call.problem(types))
        facts.append(repr(choice))
        if target := TARGETS.get(choice.implementation):
            facts.append(target.load().compiler())
            if target.in_process and jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
                with usual_promotion():
                    jax.eval_shape(partial(dispatch, op, choice, call.mode), types)
    facts.append(source_digest(*sorted(modules)))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _run_eagerly(primitive: Primitive, *values: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(primitive.bind, **params))(*values)


def _batch(
    bind: Callable[..., list[Array]],
    weights: Sequence[str],
    names: Sequence[str],
    axis: Any,
    values: Sequence[Array],
    dims: Sequence[int | None],
) -> tuple[list[Array], list[int | None]]:
    """`vmap` adds one more batch axis, of size one on the weights that it does not map."""
    if all(dim is None for dim in dims):
        outputs = bind(*values)
        return outputs, [None] * len(outputs)
    # A weight and its tangent have one name, and must keep one shape.
    mapped = {name for name, dim in zip(names, dims, strict=True) if dim is not None}
    outputs = bind(
        *(
            value[None]
            if name in weights and name not in mapped
            else batching.bdim_at_front(value, dim, axis.size, axis.explicit_mesh_axis)
            for name, value, dim in zip(names, values, dims, strict=True)
        )
    )
    return outputs, [0] * len(outputs)


def _jvp(
    run: Callable[..., list[Array]], primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[list[Array], list[Array]]:
    """`jax.jvp` with respect to the arguments whose tangent is not known to be zero."""
    moving = {i: t for i, t in enumerate(tangents) if t is not None and type(t) is not ad.Zero}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return run(*(values.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


kernel_p = Primitive("mamba_scan")
kernel_p.multiple_results = True
kernel_p.def_impl(partial(_run_eagerly, kernel_p))
kernel_p.def_abstract_eval(_types)
mlir.register_lowering(kernel_p, partial(_lower_kernel, "another platform"))
for _platform in PLATFORMS:
    mlir.register_lowering(kernel_p, partial(_lower_kernel, _platform), platform=_platform)
batching.fancy_primitive_batchers[kernel_p] = lambda *args, call, partitioned: _batch(
    partial(_launch, call), call.op.weights, call.inputs, *args
)
ad.primitive_jvps[kernel_p] = lambda *args, call, partitioned: _jvp(call.run_as_xla, *args)


# Its arguments are the forward's inputs, its residuals, and a tangent for each name in `moving`.
def _tangent(*values: Array, call: _Call, moving: tuple[str, ...]) -> list[Array]:
    count, residuals = len(call.inputs), len(call.residuals)
    tangents = dict(zip(moving, values[count + residuals :], strict=True))
    in_order = [tangents.get(name) for name in call.inputs]
    results = _jvp(call.saving.run_as_xla, values[:count], in_order)[1]
    return results[: len(results) - residuals]


def _transpose_tangent(
    cotangents: Sequence[Any], *values: Any, call: _Call, moving: tuple[str, ...]
) -> list[Array | None]:
    known = (*call.inputs, *call.residuals)
    arrays = dict(zip(known, values, strict=False))
    with sharding.mesh_of(arrays), usual_promotion():
        for name, cotangent in zip(call.outputs(arrays), cotangents, strict=True):
            if name != "final_state" or type(cotangent) is not ad.Zero:
                arrays[GRADIENT + name] = ad.instantiate_zeros(cotangent)
        mode = replace(call.mode, final_state=False, step=False)
        call = replace(call, inputs=tuple(arrays), mode=mode)
        gradients = dict(zip(call.outputs(arrays), _launch(call, *arrays.values()), strict=True))

        def cotangent_of(name: str) -> Array:
            gradient, like = gradients[GRADIENT + name], arrays[name]
            shared = [i for i, size in enumerate(like.shape) if size != gradient.shape[i]]
            return jnp.sum(gradient, shared, keepdims=True).astype(like.dtype)

        return [None] * len(known) + [
            cotangent_of(name) if ad.is_undefined_primal(tangent) else None
            for name, tangent in zip(moving, values[len(known) :], strict=True)
        ]


tangent_p = Primitive("mamba_scan_tangent")
tangent_p.multiple_results = True
tangent_p.def_impl(partial(_run_eagerly, tangent_p))
tangent_p.def_abstract_eval(_types)
mlir.register_lowering(tangent_p, mlir.lower_fun(_tangent))
batching.fancy_primitive_batchers[tangent_p] = lambda *args, call, moving: _batch(
    partial(tangent_p.bind, call=call, moving=moving),
    call.op.weights,
    (*call.inputs, *call.residuals, *moving),
    *args,
)
ad.primitive_jvps[tangent_p] = lambda *args, **params: _jvp(partial(_tangent, **params), *args)
ad.primitive_transposes[tangent_p] = _transpose_tangent


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(call: _Call, *values: Array) -> list[Array]:
    return _launch(call, *values)


@partial(_differentiable.defjvp, symbolic_zeros=True)
def _linearise(
    call: _Call, primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[list[Array], list[Array]]:
    results = _launch(call.saving, *primals)
    count = len(results) - len(call.residuals)
    moving = {name: t for name, t in call.named(tangents).items() if type(t) is not SymbolicZero}
    return results[:count], tangent_p.bind(
        *primals, *results[count:], *moving.values(), call=call, moving=tuple(moving)
    )
