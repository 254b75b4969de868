"""Is it right? Results in float64, and how far others are from them."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mamba_scan.bench import _calls
from mamba_scan.bench._cases import Arrays, Case, sha256
from mamba_scan.bench._host import JaxProgram, Work

_REFERENCE_UPDATES = 1 << 24  # past this, keeping every state for a gradient takes too much memory

OUTPUTS = ("y", "state")
"""All other results are gradients."""


@dataclass(frozen=True)
class Truth:
    """What a piece of work should give. The work, never a side's output, sets the limits."""

    arrays: Arrays
    types: dict[str, np.dtype]
    limits: dict[str, float]
    """The accuracy that the operator promises, as max error over max value."""

    @classmethod
    def of(cls, case: Case, work: Work) -> "Truth":
        types = {"d" + name: value.dtype for name, value in work["arrays"].items()} | work["types"]

        def limit(name: str) -> float:
            is_gradient, extra = name not in OUTPUTS, case.operator.extra_epsilons
            products = extra[is_gradient] * _epsilon(types["y"])
            return (5e-5 if is_gradient else 1e-5) + _epsilon(types[name]) / 2 + products

        arrays = _in_float64(case, work)
        return cls(arrays, types, {name: limit(name) for name in arrays})

    def fault(self, got: Arrays, floor: float = 0) -> str | None:
        """Names the first array that is too narrow, or off by more than its limit and `floor`."""
        for name, value in self.arrays.items():
            if name not in got:
                return f"{name} is missing"
            dtype, expected = got[name].dtype, self.types[name]
            if dtype != expected and dtype.itemsize <= expected.itemsize:
                return f"{name} is {dtype}, and should be {expected}"
            if (error := relative_error(got[name], value)) > max(floor, self.limits[name]):
                return f"{name} is off by {error:.1e} of its largest value"
        return None


def _epsilon(dtype: np.dtype) -> float:
    """Of a 16-bit type. That of float32 is part of the stated accuracy."""
    return float(jnp.finfo(dtype).eps) if dtype.itemsize == 2 else 0


def _in_float64(case: Case, work: Work) -> Arrays:
    arrays = {
        name: value.astype("float64") if jnp.issubdtype(value.dtype, jnp.floating) else value
        for name, value in work["arrays"].items()
    }
    small = arrays["x"].size * case.state <= _REFERENCE_UPDATES
    function = _calls.function(case.operator, case.mode == "step")
    scan = functools.partial(function, implementation="reference" if small else "xla")
    device = jax.devices("cpu")[0] if jax.default_backend() == "tpu" else None
    with jax.enable_x64(), jax.default_device(device):
        return JaxProgram(scan, {**work, "arrays": arrays}).outputs()


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """Max error over max value; infinite for a wrong shape, or where only one is finite."""
    if got.shape != want.shape:
        return np.inf
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return float(_distance(got, want).max(initial=0) / (scale or 1))


def difference(got: np.ndarray, other: np.ndarray) -> dict[str, Any]:
    """Bits are compared in the type of `got`, and distances in float64."""
    rounded = other.astype(got.dtype)
    same_type = other.dtype in (got.dtype, np.float64)
    facts = {"sha256": sha256(got), "reference_sha256": sha256(rounded)}
    if got.shape != other.shape:
        blank = dict.fromkeys(("different_elements", "max_abs", "mean_abs"))
        return {"equal": False, **blank, **facts}
    bits = f"u{got.itemsize}"
    different, distance = int((got.view(bits) != rounded.view(bits)).sum()), _distance(got, other)
    return {
        "equal": same_type and different == 0,
        "different_elements": different,
        "max_abs": float(distance.max()),
        "mean_abs": float(distance.mean()),
        **facts,
    }


def _distance(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    got, want = got.astype("float64"), want.astype("float64", copy=False)
    with np.errstate(invalid="ignore"):
        distance = np.abs(got - want)
    if not np.isfinite(distance).all():
        distance[~np.isfinite(distance)] = np.inf
        distance[~np.isfinite(got) & ~np.isfinite(want)] = 0
    return distance
