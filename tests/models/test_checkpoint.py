import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan.models import MambaLM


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
    assert loaded.generate([[1, 2]], 2).shape == (1, 4)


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
        ({"model_type": "mamba2"}, "Mamba-2"),
        ({"model_type": "falcon_mamba"}, "model_type 'falcon_mamba'"),
        ({"model_type": None, "d_model": 16}, "ends in -hf"),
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
    with pytest.raises(ValueError, match="only safetensors is read"):
        MambaLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="is not a folder"):
        MambaLM.from_pretrained(folder / "elsewhere")
