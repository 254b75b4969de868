"""`config.json`, as transformers writes it and as mamba_ssm does."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from mamba_scan._files import BadInput, convert, read_json
from mamba_scan._rounding import round_up
from mamba_scan.models._config import Config, Mamba2Config, MambaConfig

NAME = "config.json"

# transformers has no such model. Under a name of its own, it is not mistaken for another there.
_WEIGHTED_NORMS = "mamba_with_weighted_norms"
_ARCHITECTURES = {
    "mamba": "MambaForCausalLM",
    "falcon_mamba": "FalconMambaForCausalLM",
    "mamba2": "Mamba2ForCausalLM",
    _WEIGHTED_NORMS: "MambaLM",
}

# Settings that change what a model computes, with the values of each that are implemented.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (None,),
    "rms_norm": (True,),
    "rmsnorm": (True,),
    "d_intermediate": (0, None),
    "attn_layer_idx": ([], None),
    "d_ssm": (None,),
    "D_has_hdim": (False,),
}
# transformers has written `norm_before_gate: true` for models that it, too, runs the other way.
_ONLY_IN_MAMBA_SSM = _ONLY | {"norm_before_gate": (False,), "layer": ("Mamba1", "Mamba2")}

# mamba_ssm's names for our fields, then its settings for initialisation and speed.
_RENAMED = {
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "residual_in_fp32": "residual_in_fp32",
    "norm_epsilon": "layer_norm_epsilon",
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "expand": "expand",
    "bias": "use_bias",
    "conv_bias": "use_conv_bias",
    "dt_rank": "time_step_rank",
    "headdim": "head_dim",
    "ngroups": "n_groups",
    "dt_limit": "time_step_limit",
}
_WITHOUT_EFFECT = {
    *("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "conv_init", "A_init_range"),
    *("fused_add_norm", "use_fast_path", "use_mem_eff_path", "chunk_size", "attn_cfg"),
}


def read(folder: Path) -> Config:
    path = folder / NAME
    settings = convert(read_json(path), dict, path)
    is_mamba_ssm = settings.get("model_type") is None and "d_model" in settings
    kind, fields = (_from_mamba_ssm if is_mamba_ssm else _from_transformers)(settings, path)
    if isinstance(limit := fields.get("time_step_limit"), list):
        fields["time_step_limit"] = [_bound(value) for value in limit]
    return convert(fields, kind, path)


def as_json(config: Config, dtype: str) -> str:
    fields = dataclasses.asdict(config)
    if isinstance(config, Mamba2Config):
        family = "mamba2"
        fields |= {
            "num_heads": config.heads,
            "time_step_limit": [*map(float, config.time_step_limit)],
        }
        if config.time_step_limit == (0, math.inf):  # the default; strict JSON has no infinity
            del fields["time_step_limit"]
    elif fields.pop("mixer_norm_weights"):
        family = _WEIGHTED_NORMS
    elif config.mixer_rms_eps is not None:
        family = "falcon_mamba"
    else:
        family = "mamba"
        del fields["mixer_rms_eps"]
    if fields.get("intermediate_size") is None:
        fields.pop("intermediate_size", None)
    for name in fields.keys() & {"layer_norm_epsilon", "mixer_rms_eps"}:
        fields[name] = float(fields[name])  # transformers refuses an int there
    heading = {"model_type": family, "architectures": [_ARCHITECTURES[family]], "dtype": dtype}
    return json.dumps(heading | fields, indent=2, default=lambda number: number.item()) + "\n"


def _from_transformers(settings: dict[str, Any], path: Path) -> tuple[type[Config], dict[str, Any]]:
    family = settings.get("model_type")
    _require({"model_type": family}, {"model_type": tuple(_ARCHITECTURES)}, path)
    _require(settings, _ONLY, path)
    if family == "mamba2":
        return Mamba2Config, settings
    if family == "mamba":
        _require(settings, {"mixer_rms_eps": (None,)}, path)
        return MambaConfig, settings
    norms = {"mixer_rms_eps": 1e-6, "mixer_norm_weights": family == _WEIGHTED_NORMS}
    return MambaConfig, norms | settings


def _from_mamba_ssm(settings: dict[str, Any], path: Path) -> tuple[type[Config], dict[str, Any]]:
    settings |= convert(settings.pop("ssm_cfg", None) or {}, dict, path)
    _require(settings, _ONLY_IN_MAMBA_SSM, path)
    multiple = convert(settings.pop("pad_vocab_size_multiple", 8), int, path)
    kind: type[Config] = Mamba2Config if settings.get("layer") == "Mamba2" else MambaConfig
    ours = {field.name for field in dataclasses.fields(kind)}
    renamed = {theirs: name for theirs, name in _RENAMED.items() if name in ours}
    if unknown := settings.keys() - renamed.keys() - _ONLY_IN_MAMBA_SSM.keys() - _WITHOUT_EFFECT:
        raise BadInput(f"{path} has {', '.join(sorted(unknown))}, which is not implemented.")
    defaults = dict(vocab_size=50277, num_hidden_layers=64, n_groups=1, tie_word_embeddings=True)
    fields: dict[str, Any] = defaults | {renamed[k]: v for k, v in settings.items() if k in renamed}
    vocabulary = convert(fields["vocab_size"], int, path)
    fields["vocab_size"] = round_up(vocabulary, max(multiple, 1))
    return kind, fields


def _require(settings: dict[str, Any], implemented: dict[str, tuple[Any, ...]], path: Path) -> None:
    for name, values in implemented.items():
        if name in settings and settings[name] not in values:
            allowed = " or ".join(map(repr, values))
            raise BadInput(f"{path} has {name} {settings[name]!r}; only {allowed} is implemented.")


def _bound(value: Any) -> Any:
    """Infinity has been written bare, as a string, and as `{"__float__": "Infinity"}`."""
    if isinstance(value, dict):
        value = value.get("__float__", value)
    return float(value) if value in ("Infinity", "-Infinity", "inf", "-inf") else value
