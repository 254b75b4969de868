"""Matches a model's parameters with a checkpoint's tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mamba_scan._files import BadInput

Model = TypeVar("Model")
Tensors = dict[str, Callable[[], np.ndarray]]
"""For each `standard_name`, a function that reads the tensor."""

_HEAD, _EMBEDDINGS = "lm_head.weight", "backbone.embeddings.weight"
_ALIGNMENT = 64


def standard_name(name: str) -> str:
    """The name under which transformers saves this tensor of a whole language model."""
    if name == _HEAD:
        return name
    return f"backbone.{name.removeprefix('backbone.')}".replace(".embedding.", ".embeddings.")


def has_own_head(tensors: Tensors) -> bool:
    """Whether the head was trained apart from the embeddings, whatever the config says."""
    if not tensors.keys() >= {_HEAD, _EMBEDDINGS}:
        return False
    return not np.array_equal(tensors[_HEAD](), tensors[_EMBEDDINGS]())


def stored(model: Any) -> dict[str, np.ndarray]:
    """The tensors to save, in their stored shapes."""
    named = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(model)}
    return {
        name: np.ascontiguousarray(leaf).reshape(_stored_shape(name, leaf.shape))
        for name, leaf in named.items()
    }


def fill(blank: Model, tensors: Tensors, folder: Path) -> Model:
    """`blank` with the checkpoint's values. Its leaves have only shapes and types."""
    leaves, structure = jax.tree.flatten_with_path(blank)
    wanted = {_name(path): leaf for path, leaf in leaves}
    if _HEAD in tensors and _HEAD not in wanted:  # tied weights may be saved under either name
        tensors = {_EMBEDDINGS: tensors[_HEAD]} | tensors
    for problem, names in [
        ("lacks", wanted.keys() - tensors.keys()),
        ("has weights that its config does not:", tensors.keys() - {*wanted, _HEAD}),
    ]:
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise BadInput(f"{folder} {problem} {', '.join(sorted(names)[:3])}{more}.")

    def load(name: str, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        value, expected = tensors[name](), _stored_shape(name, leaf.shape)
        if value.shape != expected or not jnp.issubdtype(value.dtype, jnp.floating):
            found = f"{value.dtype} of shape {value.shape}"
            raise BadInput(f"{folder}: {name} is {found}; expected floats of shape {expected}.")
        return jax.device_put(_aligned_copy(value.reshape(leaf.shape), leaf.dtype))

    return jax.tree.unflatten(structure, [load(*entry) for entry in wanted.items()])


def _aligned_copy(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX adopts this memory as it is. NumPy puts it on huge pages, which read faster."""
    size = value.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(value.shape)
    np.copyto(copy, value, casting="unsafe")
    return copy


def _name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    is_bare_weight = name.endswith(("embeddings", "norm", "norm_f", "lm_head"))
    return standard_name(f"{name}.weight" if is_bare_weight else name)


def _stored_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], 1, shape[1]) if name.endswith("conv1d.weight") else shape
