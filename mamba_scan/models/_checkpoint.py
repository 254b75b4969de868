"""A checkpoint's files: finding, opening and saving them."""

import contextlib
import functools
import importlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from mamba_scan._files import BadInput, convert, read_json
from mamba_scan.models import _config_file
from mamba_scan.models._weights import Tensors, standard_name

_SAFETENSORS, _PYTORCH, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
# In transformers' order of preference.
_WEIGHT_FILES = (_SAFETENSORS, _SAFETENSORS + _INDEX, _PYTORCH, _PYTORCH + _INDEX)


class _Index(TypedDict):
    weight_map: dict[str, str]


def locate(source: str | os.PathLike) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if not isinstance(source, str) or folder.exists() or source.startswith((".", "/", "~")):
        raise BadInput(f"{source} is not a folder.")
    import huggingface_hub

    try:
        # The config comes first, so that another kind of model is refused before its download.
        _config_file.read(Path(huggingface_hub.hf_hub_download(source, _config_file.NAME)).parent)
        for weights in ("model*.safetensors*", "pytorch_model*.bin*"):
            wanted = [_config_file.NAME, weights, "tokenizer.json"]
            folder = Path(huggingface_hub.snapshot_download(source, allow_patterns=wanted))
            if any(folder.glob(weights)):
                break
        return folder
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        raise BadInput(
            f"{source} is not a folder, and the hub did not supply it: {_first_line(error)}"
        ) from None


@contextlib.contextmanager
def open_tensors(folder: Path) -> Iterator[Tensors]:
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise BadInput(f"{folder} has none of {', '.join(_WEIGHT_FILES)}.")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def contents(file: Path) -> Tensors:
            if path.name.startswith(_PYTORCH):
                return _open_pytorch(file)
            return _open_safetensors(file, stack)

        is_index = path.name.endswith(_INDEX)
        places = _read_index(path) if is_index else dict.fromkeys(contents(path), path)
        tensors: Tensors = {}
        for name, file in places.items():
            if name not in contents(file):
                raise BadInput(f"{file} lacks {name}, which {path.name} places there.")
            if standard_name(name) in tensors:
                raise BadInput(f"{path} has {standard_name(name)} under two names.")
            tensors[standard_name(name)] = contents(file)[name]
        yield tensors


def save(destination: str | os.PathLike, config: str, tensors: dict[str, np.ndarray]) -> None:
    """Writes both files aside, then moves them in. The folder's other files stay."""
    folder = Path(destination).expanduser()
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    names = _config_file.NAME, _SAFETENSORS
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as aside:
        drafts = [Path(aside, name) for name in names]
        drafts[0].write_text(config, encoding="utf-8")
        try:
            safetensors.numpy.save_file(tensors, drafts[1], metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder / _SAFETENSORS} cannot be written: {error}") from None
        shutil.copymode(*drafts)  # safetensors lets only the owner read its file
        for draft in drafts:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if (folder / draft.name).exists():
                shutil.copymode(folder / draft.name, draft)
        _move_in(drafts[0], drafts[1], folder)
    _remove_shards(folder)


def _move_in(config: Path, weights: Path, folder: Path) -> None:
    target, backup = folder / config.name, config.with_suffix(".old")
    if existed := target.exists():
        shutil.copy2(target, backup, follow_symlinks=False)
    try:
        config.replace(target)
        weights.replace(folder / weights.name)
    finally:
        if weights.exists() and not config.exists():  # stopped between the two
            backup.replace(target) if existed else target.unlink()


def _remove_shards(folder: Path) -> None:
    """Those of a checkpoint that was just replaced, which some readers would still prefer."""
    index = folder / (_SAFETENSORS + _INDEX)
    with contextlib.suppress(BadInput, OSError):
        shards = set(_read_index(index).values()) & set(folder.glob("model-*.safetensors"))
        for path in (index, *shards):
            path.unlink()


def _read_index(path: Path) -> dict[str, Path]:
    places = convert(read_json(path), _Index, path)["weight_map"]
    for file in set(places.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise BadInput(f"{path} names {file}, which is outside its folder.")
    return {name: path.parent / file for name, file in places.items()}


def _open_safetensors(path: Path, stack: contextlib.ExitStack) -> Tensors:
    try:
        file = stack.enter_context(safetensors.safe_open(path, "numpy"))
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None

    def read(name: str) -> np.ndarray:
        if (kind := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise BadInput(f"{path}: {name} is {kind}; expected floats of 16 bits or more.")
        return file.get_tensor(name)

    return {name: functools.partial(read, name) for name in file.keys()}  # noqa: SIM118 (no dict)


def _open_pytorch(path: Path) -> Tensors:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise BadInput(
            f"{path} is in PyTorch's format, and reading it needs torch: pip install torch. "
            "Or use a checkpoint in safetensors, such as one whose name ends in -hf."
        ) from None
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadInput(f"{path} is damaged, or holds more than tensors.") from None
    except Exception as error:  # a damaged archive fails in many ways
        raise BadInput(f"{path} cannot be read: {_first_line(error)}") from None
    if not isinstance(contents, dict) or not all(map(torch.is_tensor, contents.values())):
        raise BadInput(f"{path} does not hold a dictionary of tensors.")

    def read(name: str) -> np.ndarray:
        tensor = contents[name].detach()
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise BadInput(f"{path}: {name} is {tensor.dtype}; expected floats of 16 bits or more.")
        if tensor.dtype == torch.bfloat16:  # which torch cannot hand to NumPy
            return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
        return tensor.numpy()

    return {str(name): functools.partial(read, name) for name in contents}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
