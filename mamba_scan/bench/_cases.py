"""What is measured: an operator, a shape, a mode, and seeded or captured inputs."""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from mamba_scan._files import BadInput
from mamba_scan.bench import _calls
from mamba_scan.bench._host import Work
from mamba_scan.core import samples
from mamba_scan.core.operator import Operator, Shape
from mamba_scan.ops import OPERATORS
from mamba_scan.tiles import Problem

DEFAULT_OP = "mamba1"
MODES = ("fwd", "bwd", "fwd_bwd", "step")
DTYPES = ("float32", "bfloat16", "float16")
FINAL_STATE = "return_final_state"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    """One call to time or check. `Case.of` takes a shape as the command line spells it."""

    batch: int
    seq: int
    dim: int
    """The channels, or the heads of an operator that has them."""
    state: int
    """The states, or a convolution's taps."""
    mode: str = "fwd"
    dtype: str = "float32"
    options: tuple[str, ...] = ()
    """Keywords of the operator to use, or "groups" for two groups in `b` and `c`."""
    inputs: str | None = None
    """An `.npz` file whose arrays replace the random ones; see `Case.captured`."""
    op: str = DEFAULT_OP
    head_size: int | None = None

    def __post_init__(self) -> None:
        _check_shape(self.operator, self.shape)
        options = options_of(self.operator, self.mode)
        for what, given, allowed in [
            ("mode", [self.mode], MODES),
            ("dtype", [self.dtype], DTYPES),
            (f"option for mode {self.mode} of {self.op}", self.options, options),
        ]:
            if unknown := [name for name in given if name not in allowed]:
                raise BadInput(f"{unknown[0]!r} is no {what}; expected {', '.join(allowed)}.")
        if "groups" in self.options and self.dim % 2:
            axis = self.operator.shape[2]
            raise BadInput(f"two groups need an even {axis}, and {axis} is {self.dim}.")
        if {"slots", "segment_ids"} <= {*self.options}:
            raise BadInput("the options slots and segment_ids exclude each other.")

    @classmethod
    def of(
        cls,
        op: str,
        shape: Sequence[int],
        mode: str = "fwd",
        dtype: str = "float32",
        options: Sequence[str] = (),
    ) -> "Case":
        _check_shape(operator_named(op), shape)
        batch, seq, dim, *head, state = shape
        return cls(batch, seq, dim, state, mode, dtype, tuple(options), None, op, *head)

    @classmethod
    def tiny(cls, op: str = DEFAULT_OP) -> "Case":
        return cls.of(op, [2] * len(operator_named(op).shape))

    @classmethod
    def captured(cls, path: str | Path, mode: str = "fwd", op: str = DEFAULT_OP) -> "Case":
        """A call saved by `numpy.savez`, under the names of the operator's arguments."""
        operator = operator_named(op)
        given = _calls.read_npz(operator, Path(path))
        shape = (*given["x"].shape, _calls.problem(operator, given).states)
        options = [name for name in options_of(operator) if name in given]
        return replace(cls.of(op, shape, mode, given["x"].dtype.name, options), inputs=str(path))

    def with_options(self, *options: str) -> "Case":
        return replace(self, options=tuple(dict.fromkeys((*self.options, *options))))

    @property
    def operator(self) -> Operator:
        return operator_named(self.op)

    @property
    def shape(self) -> Shape:
        head = () if self.head_size is None else (self.head_size,)
        return self.batch, self.seq, self.dim, *head, self.state

    @property
    def problem(self) -> Problem:
        return self.operator.problem_of(self._call_shape, self.dtype, self.options)

    @property
    def _call_shape(self) -> Shape:
        return (self.batch, 1, *self.shape[2:]) if self.mode == "step" else self.shape

    def row(self) -> dict[str, Any]:
        """As a record spells it."""
        return asdict(self) | {"options": list(self.options)}

    def work(self, seed: int = 0) -> Work:
        op, step, rng = self.operator, self.mode == "step", np.random.default_rng([seed, 1])
        if self.inputs:
            given = _calls.read_npz(op, Path(self.inputs))
        else:
            given = samples.draw(op, self._call_shape, self.options, self.dtype, seed)
        if FINAL_STATE in self.options:
            given[FINAL_STATE] = True
        arrays, switches = samples.arrays_and_switches(given)
        types = _calls.result_types(op, given)

        def drawn(name: str) -> np.ndarray:
            return samples.normal(rng, *types[name].shape, dtype=types[name].dtype.name)

        if step:
            arrays = samples.at(op, arrays, 0)
            arrays["state"] = arrays.pop("initial_state") if "slots" in arrays else drawn("state")
        elif self.mode != "fwd":
            arrays["dy"] = drawn("y")
            if FINAL_STATE in switches:
                arrays["dfinal"] = drawn("state")
        parameters = inspect.signature(_calls.function(op, step)).parameters.values()
        return {
            "mode": self.mode,
            "function": op.functions[step],
            "positional": [each.name for each in parameters if each.kind < each.KEYWORD_ONLY],
            "arrays": arrays,
            "switches": switches,
            "types": {name: kind.dtype for name, kind in types.items()},
        }

    def outline(self) -> dict[str, Any]:
        """The keywords of the call over a sequence, with shapes and types in place of arrays."""
        given = samples.draw(self.operator, (1, 1, *self.shape[2:]), self.options, self.dtype)
        for name, value in samples.arrays_and_switches(given)[0].items():
            lead: Shape = (self.batch,) if name == "initial_state" else ()
            if samples.has_steps(self.operator, name, value):
                lead = self.batch, self.seq
            given[name] = jax.ShapeDtypeStruct((*lead, *value.shape[len(lead) :]), value.dtype)
        return given

    def refusal(self) -> str | None:
        """Why even the inputs, their results and the float64 results cannot fit, if so."""
        length, channels = self.problem.length, self.problem.channels
        values = self.batch * (length * (channels + self.state) + self.state * channels)
        copies = (3 if self.mode in ("fwd", "step") else 6) + 2 * ("z" in self.options)
        needed = values * copies * (2 * jnp.dtype(self.dtype).itemsize + 8)
        if needed > (free := psutil.virtual_memory().available):
            return (
                f"needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free"
            )
        return None


def operator_named(name: str) -> Operator:
    if name not in OPERATORS:
        raise BadInput(f"{name!r} is no operator; expected {', '.join(OPERATORS)}.")
    return OPERATORS[name]


def options_of(op: Operator, mode: str = "fwd") -> tuple[str, ...]:
    common = ("slots",) if mode == "step" else (*samples.OPTIONS, FINAL_STATE)
    return (*op.options, *common)


def sha256(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _check_shape(op: Operator, shape: Sequence[int]) -> None:
    if len(shape) != len(op.shape) or not all(isinstance(n, int) and n > 0 for n in shape):
        given, letters = ",".join(map(str, shape)), ",".join(op.shape)
        raise BadInput(f"the shape is {given}; {op.name} takes positive integers {letters}.")
