"""A call of any operator, as its keywords: read from a file, and traced for its types."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import mamba_scan
from mamba_scan._files import BadInput
from mamba_scan.core import call
from mamba_scan.core.operator import Operator
from mamba_scan.core.samples import arrays_and_switches, has_steps
from mamba_scan.tiles import Problem

MOST_INPUT_BYTES = 16 << 30
"""Of the arrays in an `.npz` file, unpacked."""

Keywords = dict[str, Any]


def function(op: Operator, step: bool = False) -> Callable[..., Any]:
    return getattr(mamba_scan, op.functions[step])


def result_types(op: Operator, given: Keywords) -> dict[str, jax.ShapeDtypeStruct]:
    """Of `y` and `state`. Raises what the call would."""
    arrays, switches = arrays_and_switches(given)
    settings = switches | {"return_final_state": True, "implementation": "reference"}
    y, state = jax.eval_shape(functools.partial(function(op), **settings), **arrays)
    return {"y": y, "state": state}


def problem(op: Operator, given: Keywords) -> Problem:
    settings, arrays = call.parse(op, given)
    return op.problem(jax.eval_shape(lambda arrays: call.operands(settings, arrays)[0], arrays))


def read_npz(op: Operator, path: Path) -> Keywords:
    """With a batch axis, float32 for float64, and none of the switches that are off."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if size > (limit := min(MOST_INPUT_BYTES, psutil.virtual_memory().available)):
                raise ValueError(f"it unpacks to {size:,} bytes, and the limit here is {limit:,}.")
            given: Keywords = {name: _as_passed(value) for name, value in saved.items()}
        for name in (*op.switches, "reverse", "return_final_state"):
            if name in given and (value := _as_switch(given.pop(name))):
                given[name] = value
        result_types(op, given)
    except Exception as error:  # a damaged archive raises almost anything
        raise BadInput(f"{path} does not hold the arguments of {op.name}: {error}") from None
    if not op.batch_shape(given["x"]):
        for name, value in arrays_and_switches(given)[0].items():
            if has_steps(op, name, value) or (name == "initial_state" and "slots" not in given):
                given[name] = value[None]
    return given


def _as_passed(value: np.ndarray) -> np.ndarray:
    if value.dtype == "V2":  # NumPy saves bfloat16 as two anonymous bytes
        return value.view(jnp.bfloat16)
    return value.astype("float32") if value.dtype == "float64" else value


def _as_switch(value: np.ndarray) -> Any:
    return tuple(value.tolist()) if value.ndim else value.item()
