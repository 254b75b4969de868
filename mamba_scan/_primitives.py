"""JAX's rules for the scan, written once for every back end.

`kernel_p` runs a forward or a backward. Its back end is chosen while lowering, when the platform
and the shard are known; its own derivative is that of the `xla` back end. `tangent_p` is the scan
linearised. It runs as `xla` too, but transposes to a backward `kernel_p`, so reverse mode always
reaches the kernels.
"""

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

from mamba_scan import _sharding, backends
from mamba_scan._operands import (
    GRADIENT,
    WEIGHTS,
    Mode,
    Operands,
    Problem,
    Results,
    as_gradients,
    gradient_types,
    present,
    result_types,
)
from mamba_scan._sharding import Arrays, Types
from mamba_scan.backends import Explanation, Request, reference

_XLA = Explanation("xla", "JAX can differentiate it")


def scan(v: Operands, mode: Mode, request: Request) -> Results:
    arrays = _sharding.conform(present(v))
    call = _Call(tuple(arrays), mode, request)
    if request.implementation == "reference":
        outputs = _sharding.on_explicit_shards(
            lambda local: present(reference.forward(Operands(**local), mode)),
            arrays,
            call.outputs(arrays),
        )
        return Results(**outputs)
    return Results(*_differentiable(call, *arrays.values()))


@dataclass(frozen=True)
class _Call:
    """All that is static about one forward or backward. Primitives take its arrays in order."""

    inputs: tuple[str, ...]
    mode: Mode
    request: Request

    @property
    def is_backward(self) -> bool:
        return "y" in self.inputs

    @property
    def saving(self) -> "_Call":
        """The same forward, made to be differentiated: its last output is the checkpoints."""
        return replace(self, mode=replace(self.mode, checkpoints=True, step=False))

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.inputs, values, strict=False))

    def outputs(self, inputs: Types) -> Types:
        v = _pick(Operands, inputs)
        return as_gradients(gradient_types(v)) if self.is_backward else result_types(v, self.mode)

    def run(self, choose: Callable[[Problem], Explanation], *values: Array) -> list[Array]:
        def local(arrays: Arrays) -> Arrays:
            v = _pick(Operands, arrays)
            choice = choose(Problem.of(v))
            if not self.is_backward:
                return present(backends.forward(choice, v, self.mode))
            gradients = backends.backward(choice, v, _pick(Results, arrays), self.mode)
            return as_gradients(present(gradients))

        arrays = self.named(values)
        outputs = self.outputs(arrays)
        results = _sharding.on_explicit_shards(local, arrays, outputs)
        return [results[name] for name in outputs]

    def run_as_xla(self, *values: Array) -> list[Array]:
        return self.run(lambda _: _XLA, *values)


def _pick(kind: Any, arrays: Types) -> Any:
    return kind(**{name: arrays[name] for name in kind._fields if name in arrays})


def _launch(call: _Call, *values: Array) -> list[Array]:
    if call.request.implementation == "xla" or not _sharding.may_be_auto_sharded(values[0]):
        return kernel_p.bind(*values, call=call, partitioned=None)

    def local(arrays: Arrays) -> Arrays:
        results = kernel_p.bind(*arrays.values(), call=call, partitioned=None)
        return dict(zip(outputs, results, strict=True))

    def partitioned(*values: Array) -> list[Array]:
        return list(_sharding.on_auto_shards(local, call.named(values), outputs).values())

    outputs = call.outputs(call.named([jax.typeof(value) for value in values]))
    # jit must see custom_partitioning in a jaxpr before it lowers, so that rides as a parameter.
    return kernel_p.bind(*values, call=call, partitioned=jax.make_jaxpr(partitioned)(*values))


def _types(*inputs: Any, call: _Call, **_: Any) -> list[Any]:
    return list(_sharding.output_types(inputs[0], call.outputs(call.named(inputs))).values())


def _lower_kernel(platform: str, ctx: Any, *values: Any, call: _Call, partitioned: Any) -> Any:
    export = ctx.module_context.lowering_parameters.for_export

    def choose(problem: Problem) -> Explanation:
        choice = backends.choose(call.request, problem, platform, export)
        backends.warn_if_curable(choice)
        return choice

    run: Callable[..., Any] = partial(call.run, choose)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if partitioned is not None and devices > 1 and not export:
        run = jaxpr_as_fun(partitioned)
    return mlir.lower_fun(run)(ctx, *values)


def _run_eagerly(primitive: Primitive, *values: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(primitive.bind, **params))(*values)


def _batch(
    bind: Callable[..., list[Array]],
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
            if name in WEIGHTS and name not in mapped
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
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(kernel_p, partial(_lower_kernel, _platform), platform=_platform)
batching.fancy_primitive_batchers[kernel_p] = lambda *args, call, partitioned: _batch(
    partial(_launch, call), call.inputs, *args
)
ad.primitive_jvps[kernel_p] = lambda *args, call, partitioned: _jvp(call.run_as_xla, *args)


# Its arguments are the forward's inputs, the checkpoints, and a tangent for each name in `moving`.
def _tangent(*values: Array, call: _Call, moving: tuple[str, ...]) -> list[Array]:
    count = len(call.inputs)
    tangents = dict(zip(moving, values[count + 1 :], strict=True))
    in_order = [tangents.get(name) for name in call.inputs]
    return _jvp(call.saving.run_as_xla, values[:count], in_order)[1][:-1]


def _transpose_tangent(
    cotangents: Sequence[Any], *values: Any, call: _Call, moving: tuple[str, ...]
) -> list[Array | None]:
    count = len(call.inputs)
    dy, *dfinal = cotangents
    dfinal = [cotangent for cotangent in dfinal if type(cotangent) is not ad.Zero]
    upstream = Results(ad.instantiate_zeros(dy), *dfinal)._replace(checkpoints=values[count])
    arrays = call.named(values) | present(upstream)
    call = replace(
        call, inputs=tuple(arrays), mode=replace(call.mode, final_state=False, step=False)
    )
    with _sharding.mesh_of(arrays):
        gradients = dict(zip(call.outputs(arrays), _launch(call, *arrays.values()), strict=True))

        def cotangent_of(name: str) -> Array:
            gradient, like = gradients[GRADIENT + name], arrays[name]
            shared = [i for i, size in enumerate(like.shape) if size != gradient.shape[i]]
            return jnp.sum(gradient, shared, keepdims=True).astype(like.dtype)

        return [None] * (count + 1) + [
            cotangent_of(name) if ad.is_undefined_primal(tangent) else None
            for name, tangent in zip(moving, values[count + 1 :], strict=True)
        ]


tangent_p = Primitive("mamba_scan_tangent")
tangent_p.multiple_results = True
tangent_p.def_impl(partial(_run_eagerly, tangent_p))
tangent_p.def_abstract_eval(_types)
mlir.register_lowering(tangent_p, mlir.lower_fun(_tangent))
batching.fancy_primitive_batchers[tangent_p] = lambda *args, call, moving: _batch(
    partial(tangent_p.bind, call=call, moving=moving), (*call.inputs, "checkpoints", *moving), *args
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
    *outputs, checkpoints = _launch(call.saving, *primals)
    moving = {name: t for name, t in call.named(tangents).items() if type(t) is not SymbolicZero}
    return outputs, tangent_p.bind(
        *primals, checkpoints, *moving.values(), call=call, moving=tuple(moving)
    )
