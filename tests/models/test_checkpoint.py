import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mamba_scan.models import MambaLM
from tests.models.small import CONFIGS, assert_same_bits, small_model


@pytest.mark.parametrize(
    ("dtype", "shards"), [("float32", 1), ("bfloat16", 3), ("float16", 1), ("float64", 2)]
)
def test_any_float_type_sharded_or_not(model, save, dtype, shards):
    stored = jnp.dtype(dtype)
    loaded = MambaLM.from_pretrained(
        save(lambda v: {k: w.astype(stored) for k, w in v.items()}, shards)
    )
    for got, want in zip(jax.tree.leaves(loaded), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(
            got, np.asarray(want).astype(stored).astype("float32"), strict=True
        )


def without(name):
    return lambda weights: {k: v for k, v in weights.items() if k != name}


def test_tied_embeddings_and_a_narrow_type(save):
    loaded = MambaLM.from_pretrained(
        save(without("lm_head.weight"), tie_word_embeddings=True), "bfloat16"
    )
    assert loaded.lm_head is None
    assert (loaded.embeddings.dtype, loaded.layers[0].mixer.A_log.dtype) == ("bfloat16", "float32")


def test_a_name_on_the_hub(model, save, monkeypatch):
    folder, asked = save(), []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: folder / file)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or folder
    )
    np.testing.assert_array_equal(MambaLM.from_pretrained("some/model").norm_f, model.norm_f)
    assert asked == ["some/model"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "jamba"}, "model_type 'jamba'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rms_norm": False}, "rms_norm False"),
        ({"num_hidden_layers": 100_000}, "num_hidden_layers is 100000; .* to 1,024"),
        ({"vocab_size": 10**400}, "vocab_size"),
        ({"layer_norm_epsilon": float("nan")}, "layer_norm_epsilon is nan"),
        ({"edit": without("lm_head.weight")}, "lacks lm_head.weight"),
        ({"edit": lambda v: v | {"norm_f.weight": np.ones(16)}}, "norm_f.weight under two names"),
        ({"edit": lambda v: v | {"lm_head.weight": np.ones((50, 16), "i1")}}, "weight is I8"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"state_size": "four"}, r"\$.state_size"),
        (
            {"state_size": 8},
            r"x_proj.weight is float32 of shape \(9, 32\); expected floats of shape \(17, 32\)",
        ),
        ({"num_hidden_layers": 1}, "weights that its config does not: backbone.layers.1"),
        ({"edit": without("backbone.layers.1.mixer.D")}, "lacks backbone.layers.1.mixer.D"),
    ],
)
def test_what_is_missing_or_unsupported_is_named(save, change, message):
    with pytest.raises(ValueError, match=message):
        MambaLM.from_pretrained(save(**change))


def test_missing_and_damaged_files(save):
    folder = save(shards=2)
    (folder / "model-1.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"model-1\.safetensors cannot be read"):
        MambaLM.from_pretrained(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"has none of model\.safetensors"):
        MambaLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="is not a folder"):
        MambaLM.from_pretrained(folder / "elsewhere")


def test_a_trained_head_is_used_whatever_the_config_says(model, save):
    assert_same_bits(MambaLM.from_pretrained(save(tie_word_embeddings=True)), model)


@pytest.mark.parametrize("dropped", [None, "backbone.embeddings.weight"])
def test_a_tied_head_stays_tied_under_either_name(model, save, dropped):
    def edit(weights):
        return without(dropped)(weights) | {"lm_head.weight": np.asarray(model.embeddings)}

    loaded = MambaLM.from_pretrained(save(edit, tie_word_embeddings=True))
    assert loaded.lm_head is None
    np.testing.assert_array_equal(loaded.embeddings, model.embeddings)


def test_names_without_backbone(model, save):
    folder = save(lambda v: {k.removeprefix("backbone."): w for k, w in v.items()}, shards=2)
    assert_same_bits(MambaLM.from_pretrained(folder), model)


def test_the_index_says_which_copy_counts(model, save):
    folder = save(shards=2)
    first, second = (folder / f"model-{i}.safetensors" for i in range(2))
    own = {path: load_file(path) for path in (first, second)}
    for path, other in [(first, second), (second, first)]:
        save_file(own[path] | {name: 0 * stale for name, stale in own[other].items()}, path)
    assert_same_bits(MambaLM.from_pretrained(folder), model)

    index = folder / "model.safetensors.index.json"
    for places, message in [
        ({"other": first.name}, "lacks other, which .* places there"),
        ({"other": "../model.safetensors"}, "outside its folder"),
    ]:
        index.write_text(json.dumps({"weight_map": places}))
        with pytest.raises(ValueError, match=message):
            MambaLM.from_pretrained(folder)


def as_mamba_ssm(folder, ssm_cfg=(), **more):
    settings = {"d_model": 16, "n_layer": 2, "vocab_size": 47, "pad_vocab_size_multiple": 5}
    settings |= {"rms_norm": True, "fused_add_norm": True, "tie_embeddings": False}
    settings["ssm_cfg"] = {"d_state": 4, "bias": True, "dt_max": 0.2, **dict(ssm_cfg)}
    (folder / "config.json").write_text(json.dumps(settings | more))
    return folder


def test_a_config_of_mamba_ssm(model, save):
    assert_same_bits(MambaLM.from_pretrained(as_mamba_ssm(save())), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d_intermediate": 64}, "d_intermediate 64"),
        ({"attn_layer_idx": [1]}, "attn_layer_idx"),
        ({"rms_norm": False}, "rms_norm False"),
        ({"moe_cfg": {}}, "moe_cfg, which is not implemented"),
        ({"ssm_cfg": {"layer": "Mamba3"}}, "layer 'Mamba3'"),
        ({"ssm_cfg": {"layer": "Mamba2", "norm_before_gate": True}}, "norm_before_gate True"),
        ({"ssm_cfg": {"layer": "Mamba2", "D_has_hdim": True}}, "D_has_hdim True"),
        ({"ssm_cfg": {"dt_limit": [0, 1]}}, "dt_limit, which is not implemented"),
    ],
)
def test_settings_of_mamba_ssm_are_never_ignored(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        MambaLM.from_pretrained(as_mamba_ssm(tmp_path, **change))


def test_a_bin_file_without_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (as_mamba_ssm(tmp_path) / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match="pip install torch"):
        MambaLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_saved_model_loads_to_the_same_bits(tmp_path, family, dtype):
    small_model(family, dtype).save_pretrained(tmp_path / "new/folder")
    loaded = MambaLM.from_pretrained(tmp_path / "new/folder", dtype)
    assert_same_bits(loaded, small_model(family, dtype))


def test_saving_replaces_the_old_checkpoint_and_nothing_else(save):
    folder = save(shards=2)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "config.json").chmod(0o640)
    small_model("falcon").save_pretrained(folder)
    assert_same_bits(MambaLM.from_pretrained(folder), small_model("falcon"))
    modes = {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}
    usual = modes["tokenizer.json"]
    assert modes == {"config.json": 0o640, "model.safetensors": usual, "tokenizer.json": usual}


@pytest.mark.parametrize("failing", ["writing", "config.json", "model.safetensors"])
def test_a_failed_save_leaves_the_old_folder_whole(save, monkeypatch, failing):
    folder, replace = save(), Path.replace
    before = {path: path.read_bytes() for path in folder.iterdir()}

    def half_written(tensors, path, **_):
        path.write_bytes(b"half")
        raise OSError("disk full")

    def unmoved(source, target):
        if source.name == failing:
            raise OSError("disk full")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unmoved)
    if failing == "writing":
        monkeypatch.setattr("safetensors.numpy.save_file", half_written)
    with pytest.raises(OSError, match="disk full"):
        small_model("jamba").save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("infinity", ["Infinity", '"Infinity"', '{"__float__": "Infinity"}'])
def test_each_spelling_of_an_infinite_limit(tmp_path, infinity):
    small_model("mamba2").save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("0.7", infinity))
    assert MambaLM.from_pretrained(tmp_path).config.time_step_limit == (0.05, np.inf)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_heads": 5}, r"num_heads \* head_dim"),
        ({"n_groups": 3}, "n_groups is 3"),
        ({"time_step_limit": [1, 0]}, "time_step_limit"),
        ({"time_step_limit": [0, {"__float__": "NaN"}]}, "time_step_limit"),
    ],
)
def test_a_config_of_mamba2_that_cannot_be(tmp_path, change, message):
    settings = {"model_type": "mamba2", "hidden_size": 16, "head_dim": 8, "n_groups": 1}
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(ValueError, match=message):
        MambaLM.from_pretrained(tmp_path)
