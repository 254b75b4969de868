"""What is measured: a shape, a mode, and seeded or captured inputs."""

import hashlib
import math
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from mamba_scan import explain
from mamba_scan._files import BadInput
from mamba_scan._operands import Problem, Shape
from mamba_scan.bench._host import Work

MODES = ("fwd", "bwd", "fwd_bwd", "step")
DTYPES = ("float32", "bfloat16", "float16")
SWITCHES = ("delta_softplus", "reverse", "return_final_state")
OPTIONS = ("z", "delta_bias", "initial_state", "segment_ids", "mask", "groups", *SWITCHES)
_STEP_OPTIONS = ("z", "delta_bias", "delta_softplus", "groups")
_PER_STEP = ("x", "b", "c", "delta", "z")

MOST_INPUT_BYTES = 16 << 30
"""Of the arrays in an `.npz` file, unpacked."""

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    batch: int
    seq: int
    dim: int
    state: int
    mode: str = "fwd"
    dtype: str = "float32"
    options: tuple[str, ...] = ()
    """Keywords of the scan to use, or "groups" for two groups in `b` and `c`."""
    inputs: str | None = None
    """An `.npz` file whose arrays replace the random ones; see `Case.captured`."""

    def __post_init__(self) -> None:
        if not all(isinstance(size, int) and size > 0 for size in self.shape):
            raise BadInput(f"the shape is {self.shape}; expected positive integers B, L, D, S.")
        options = _STEP_OPTIONS if self.mode == "step" else OPTIONS
        for what, given, allowed in [
            ("mode", [self.mode], MODES),
            ("dtype", [self.dtype], DTYPES),
            (f"option for mode {self.mode}", self.options, options),
        ]:
            if unknown := [name for name in given if name not in allowed]:
                raise BadInput(f"{unknown[0]!r} is no {what}; expected {', '.join(allowed)}.")
        if "groups" in self.options and self.dim % 2:
            raise BadInput(f"two groups need an even D, and D is {self.dim}.")

    @classmethod
    def captured(cls, path: str | Path, mode: str = "fwd") -> "Case":
        """A call saved by `numpy.savez`, under the names of `compute_mamba_scan`'s arguments."""
        arrays, switches = _read_npz(Path(path))
        (batch, seq, dim), state = arrays["x"].shape, len(arrays["a"])
        options = tuple(name for name in OPTIONS if name in arrays | switches)
        return cls(batch, seq, dim, state, mode, arrays["x"].dtype.name, options, str(path))

    def with_options(self, *options: str) -> "Case":
        return replace(self, options=tuple(dict.fromkeys((*self.options, *options))))

    @property
    def shape(self) -> Shape:
        return self.batch, self.seq, self.dim, self.state

    @property
    def problem(self) -> Problem:
        length = 1 if self.mode == "step" else self.seq
        bands = 2 if "groups" in self.options else 1
        return Problem(self.batch, length, self.dim, self.state, self.dtype, bands)

    def work(self, seed: int = 0) -> Work:
        step = self.mode == "step"
        switches = {name: True for name in SWITCHES if name in self.options}
        if self.inputs:
            arrays, saved = _read_npz(Path(self.inputs))
            switches |= saved
        else:
            arrays = random_arrays(
                (self.batch, self.problem.length, self.dim, self.state),
                ("d", *self.options),
                dtype=self.dtype,
                groups=(2, 2) if "groups" in self.options else (None, None),
                softplus="delta_softplus" in switches,
                seed=seed,
            )
        rng = np.random.default_rng([seed, 1])
        if step:
            arrays = {name: v[:, 0] if name in _PER_STEP else v for name, v in arrays.items()}
            arrays["state"] = rng.standard_normal((self.batch, self.state, self.dim), np.float32)
        elif self.mode != "fwd":
            x = arrays["x"]
            arrays["dy"] = rng.standard_normal(x.shape, np.float32).astype(x.dtype)
            if "return_final_state" in switches:
                sizes = self.batch, self.state, self.dim
                arrays["dfinal"] = rng.standard_normal(sizes, np.float32)
        return {"mode": self.mode, "arrays": arrays, "switches": switches}

    def refusal(self) -> str | None:
        """Why even the inputs, their results and the float64 results cannot fit, if so."""
        values = self.batch * (
            self.problem.length * (self.dim + self.state) + self.state * self.dim
        )
        copies = (3 if self.mode in ("fwd", "step") else 6) + 2 * ("z" in self.options)
        needed = values * copies * (2 * jnp.dtype(self.dtype).itemsize + 8)
        if needed > (free := psutil.virtual_memory().available):
            return (
                f"needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free"
            )
        return None


def random_arrays(
    shape: Sequence[int],
    extras: Collection[str] = ("d",),
    *,
    dtype: str = "float32",
    groups: tuple[int | None, int | None] = (None, None),
    softplus: bool = False,
    seed: int = 0,
) -> Arrays:
    """Inputs from the distribution for which accuracy is stated, with the optional `extras`."""
    batch, length, channels, states = shape
    rng, wide = np.random.default_rng(seed), (batch, length, channels)

    def normal(*sizes: int | None, dtype: str = "float32") -> np.ndarray:
        values = rng.standard_normal([size for size in sizes if size is not None], np.float32)
        return values.astype(jnp.dtype(dtype), copy=False)

    dt = 1e-3 * np.exp(rng.random(wide, np.float32) * math.log(100))
    rates = np.arange(1, states + 1)[:, None] * rng.uniform(0.5, 1.5, (states, channels))
    arrays = {
        "x": normal(*wide, dtype=dtype),
        "a": -rates.astype("float32"),
        "b": normal(batch, length, groups[0], states, dtype=dtype),
        "c": normal(batch, length, groups[1], states, dtype=dtype),
        "delta": (np.log(np.expm1(dt)) if softplus else dt).astype(jnp.dtype(dtype), copy=False),
    }
    optional = {
        "d": lambda: normal(channels),
        "z": lambda: normal(*wide, dtype=dtype),
        "delta_bias": lambda: rng.random(channels, np.float32) * (0.5 if softplus else 0.01),
        "initial_state": lambda: normal(batch, states, channels),
        "segment_ids": lambda: (rng.random((batch, length)) < 0.03).cumsum(1, "int32") % 3,
        "mask": lambda: rng.random((batch, length)) < 0.9,
    }
    return arrays | {name: make() for name, make in optional.items() if name in extras}


def sha256(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _read_npz(path: Path) -> tuple[Arrays, dict[str, Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if size > (limit := min(MOST_INPUT_BYTES, psutil.virtual_memory().available)):
                raise ValueError(f"it unpacks to {size:,} bytes, and the limit here is {limit:,}.")
            # NumPy saves bfloat16 as two anonymous bytes.
            arrays = {k: v.view(jnp.bfloat16) if v.dtype == "V2" else v for k, v in saved.items()}
        switches = {name: True for name in SWITCHES if arrays.pop(name, False)}
        arrays = {k: v.astype("float32") if v.dtype == "float64" else v for k, v in arrays.items()}
        explain(**jax.tree.map(np.asarray, arrays), implementation="reference")
    except Exception as error:  # a damaged archive raises almost anything
        raise BadInput(f"{path} does not hold the arguments of a scan: {error}") from None
    if arrays["x"].ndim == 2:
        arrays = {k: v if k in ("a", "d", "delta_bias") else v[None] for k, v in arrays.items()}
    return arrays, switches
