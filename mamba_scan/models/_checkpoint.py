"""Reads Hugging Face's Mamba checkpoints."""

import contextlib
import os
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import safetensors
from jax.typing import DTypeLike

from mamba_scan._files import BadInput, convert, read_json
from mamba_scan.models._config import MambaConfig

Model = TypeVar("Model")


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
        read_config(Path(huggingface_hub.hf_hub_download(source, "config.json")).parent)
        wanted = ["config.json", "model*.safetensors*", "tokenizer.json"]
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=wanted))
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"{source} is not a folder, and the hub did not supply it: {reason}"
        ) from None


def read_config(folder: Path) -> MambaConfig:
    path = folder / "config.json"
    fields = convert(read_json(path), dict, path)
    kind = fields.get("model_type")
    if kind == "mamba2" or "Mamba2" in str(fields.get("ssm_cfg")):
        raise BadInput(f"{path} is of a Mamba-2 model, which uses another scan.")
    if kind is None and "d_model" in fields:
        raise BadInput(f"{path} is in mamba_ssm's own format. Use the checkpoint that ends in -hf.")
    if kind != "mamba":
        raise BadInput(f"{path} has model_type {kind!r}; only 'mamba' is supported.")
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise BadInput(f"{path} has hidden_act {activation!r}; only 'silu' is supported.")
    return convert(fields, MambaConfig, path)


def read_weights(folder: Path, blank: Model, dtype: DTypeLike) -> Model:
    """`blank` with the checkpoint's values. Its leaves have only shapes."""
    leaves, structure = jax.tree.flatten_with_path(blank)
    wanted = {_stored_name(path): leaf.shape for path, leaf in leaves}
    with contextlib.ExitStack() as stack:
        stored = {}
        for path in _weight_files(folder):
            try:
                file = stack.enter_context(safetensors.safe_open(path, "flax"))
            except (OSError, safetensors.SafetensorError) as error:
                raise BadInput(f"{path} cannot be read: {error}") from None
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                stored[name.replace(".embedding.", ".embeddings.")] = file, name
        for problem, names in [
            ("lacks", wanted.keys() - stored.keys()),
            ("has weights that its config does not:", stored.keys() - {*wanted, "lm_head.weight"}),
        ]:
            if names:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                raise BadInput(f"{folder} {problem} {', '.join(sorted(names)[:3])}{more}.")

        def load(name: str, shape: tuple[int, ...]) -> jax.Array:
            file, key = stored[name]
            value = file.get_tensor(key)
            expected = (shape[0], 1, shape[1]) if name.endswith("conv1d.weight") else shape
            if value.shape != expected or not jnp.issubdtype(value.dtype, jnp.floating):
                found = f"{value.dtype} of shape {value.shape}"
                raise BadInput(f"{folder}: {name} is {found}; expected floats of shape {expected}.")
            precise = name.endswith(("A_log", ".D", "dt_proj.bias"))  # the scan reads float32
            return value.reshape(shape).astype(jnp.float32 if precise else dtype)

        return jax.tree.unflatten(structure, [load(*entry) for entry in wanted.items()])


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise BadInput(f"{folder} has no {single.name} or {index.name}; only safetensors is read.")
    shards = convert(read_json(index), _Index, index)["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]


def _stored_name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    if name == "lm_head":
        return "lm_head.weight"
    return f"backbone.{name}" + (
        ".weight" if name.endswith(("embeddings", "norm", "norm_f")) else ""
    )
