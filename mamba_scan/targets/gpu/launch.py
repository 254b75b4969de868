"""Calls a Triton or Gluon kernel from JAX."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from mamba_scan.targets.gpu import runtime
from mamba_scan.targets.gpu.chip import capability
from mamba_scan.targets.gpu.ptx import compile_kernel
from mamba_scan.tiles import Device

_recorded: ContextVar[list["Launch"] | None] = ContextVar("recorded", default=None)


@dataclass(frozen=True)
class Launch:
    """One call of a kernel, by the names of its parameters. Those that it leaves out are `None`.

    The kernel takes its inputs before its outputs, and a constant called `plan`.
    """

    kernel: Any
    plan: Any
    """All that the kernel is specialised on: a frozen dataclass."""
    programs: int
    warps: int
    scalars: Mapping[str, int | tuple[int, ...]]
    """32-bit integers, given at run time."""
    inputs: dict[str, Array]
    outputs: dict[str, ShapeDtypeStruct]
    """One that has the name of an input is that input, overwritten."""
    options: dict[str, int] = field(default_factory=dict)
    """For Triton's compiler, such as `num_stages` or `maxnreg`."""

    @property
    def parameters(self) -> list[str | int]:
        """What the kernel is passed: arrays by name, and integers."""
        given: dict[str, Any] = {name: name for name in self.inputs | self.outputs} | dict(
            self.scalars
        )
        return jax.tree.leaves([given.get(name) for name in self.kernel.arg_names])

    def compile(self, capability: int) -> runtime.Compiled:
        types = {name: value.dtype.name for name, value in (self.inputs | self.outputs).items()}
        types |= jax.tree.map(lambda _: "i32", self.scalars)
        options = self.options | {"num_warps": self.warps}
        return compile_kernel(
            self.kernel, self.plan, tuple(types.items()), tuple(options.items()), capability
        )


def launch(call: Launch, device: Device) -> dict[str, Array]:
    """The call's outputs."""
    # XLA promises nothing of an empty array's address.
    inputs = {name: v if v.size else jnp.zeros(1, v.dtype) for name, v in call.inputs.items()}
    outputs = {name: t if t.size else t.update(shape=(1,)) for name, t in call.outputs.items()}
    whole, results = replace(call, inputs=inputs, outputs=outputs), {}
    if (recorded := _recorded.get()) is None:
        results = custom_call(whole, capability(device))
    else:
        recorded.append(whole)
    return {
        name: results[name] if kind.size and results else jnp.zeros(kind.shape, kind.dtype)
        for name, kind in call.outputs.items()
    }


def custom_call(call: Launch, capability: int) -> dict[str, Array]:
    arrays = [name for name in call.parameters if isinstance(name, str)]
    operands, fresh = arrays[: len(call.inputs)], arrays[len(call.inputs) :]
    assert set(operands) == set(call.inputs), "the runtime deals out inputs first"
    # No parameter takes the buffer of an overwritten input a second time, so those go last.
    results = fresh + [name for name in operands if name in call.outputs]
    in_place = {operands.index(name): i for i, name in enumerate(results) if name in operands}
    parameters = [None if isinstance(value, str) else value for value in call.parameters]
    opaque = runtime.serialise(call.compile(capability), call.programs, parameters)
    types = [call.outputs[name] for name in results]
    run = jax.ffi.ffi_call(runtime.TARGET, types, input_output_aliases=in_place)
    values = run(*(call.inputs[name] for name in operands), opaque=opaque)
    return dict(zip(results, values, strict=True))


def launches_of(function: Callable[..., Any], *arguments: Any) -> list[Launch]:
    """The launches that a kernel's `forward` or `backward` would make. Arrays may be abstract."""
    token = _recorded.set(recorded := list[Launch]())
    try:
        jax.eval_shape(lambda *arguments: function(*arguments), *arguments)
    finally:
        _recorded.reset(token)
    return recorded
