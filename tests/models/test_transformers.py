"""Against transformers' own models, live. Needs PyTorch: pytest -m torch"""

import json

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from mamba_scan.models import MambaLM
from mamba_scan.models._weights import stored
from tests.models.small import TOKENS, assert_same, assert_same_bits, small_model
from tests.support import cases

pytestmark = pytest.mark.torch
HEADS = {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16}


def perturbed(module):
    import torch

    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module.eval()


def their_model(family, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 3, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    return perturbed(transformers.AutoModelForCausalLM.from_config(config))


def their_logits(model, tokens):
    import torch

    return model(torch.tensor(tokens), use_cache=False).logits.detach().numpy()


@pytest.mark.parametrize(
    ("family", "settings", "shard_size"),
    [
        ("mamba", {}, "1GB"),
        ("mamba", {"tie_word_embeddings": False, "use_bias": True}, "20KB"),
        ("falcon_mamba", {"mixer_rms_eps": 0.01, "time_step_rank": 4}, "1GB"),
        ("mamba2", HEADS | {"n_groups": 2, "use_bias": True}, "20KB"),
        ("mamba2", HEADS | {"time_step_limit": (0.01, 0.3), "tie_word_embeddings": True}, "1GB"),
    ],
)
def test_logits_gradients_and_greedy_tokens(tmp_path, family, settings, shard_size):
    import torch

    theirs = their_model(family, **settings)
    theirs.save_pretrained(tmp_path, max_shard_size=shard_size)
    ours = MambaLM.from_pretrained(tmp_path)
    tokens = np.random.default_rng(0).integers(2, 100, (2, 70))

    output = theirs(torch.tensor(tokens), labels=torch.tensor(tokens), use_cache=False)
    output.loss.backward()
    assert_same(ours(tokens), output.logits.detach().numpy())

    def loss(model):
        logits = model(tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    got = stored(jax.jit(jax.grad(loss))(ours))
    want = {name: parameter.grad.numpy() for name, parameter in theirs.named_parameters()}
    assert got.keys() == want.keys()
    for name, gradient in want.items():
        assert cases.error(got[name], gradient) < 1e-4, name

    # Without their cache, since their one-token step leaves out time_step_limit.
    text = theirs.generate(torch.tensor(tokens[:, :9]), max_new_tokens=20, use_cache=False)
    np.testing.assert_array_equal(ours.generate(tokens[:, :9], 20), text)


def test_the_block_of_jamba():
    import torch
    from transformers.models.jamba import modeling_jamba

    sizes = {"mamba_d_state": 4, "mamba_dt_rank": 3, "mamba_proj_bias": True}
    config = modeling_jamba.JambaConfig(hidden_size=16, rms_norm_eps=1e-3, **sizes)
    theirs, ours = modeling_jamba.JambaMambaMixer(config, 0), small_model("jamba")
    weights = stored(eqx.tree_at(lambda model: model.layers, ours, ours.layers[:1]))
    theirs.load_state_dict(
        {k.partition("mixer.")[2]: torch.tensor(v) for k, v in weights.items() if "mixer" in k}
    )
    inputs = np.random.default_rng(0).standard_normal((2, 9, 16), np.float32)
    assert_same(ours.layers[0].mixer(inputs), theirs.eval()(torch.tensor(inputs)).detach().numpy())


@pytest.mark.parametrize("family", ["mamba", "falcon", "mamba2"])
def test_they_load_what_we_save(tmp_path, family):
    import transformers

    small_model(family).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(small_model(family)(TOKENS), their_logits(theirs, TOKENS))


def test_a_backbone_alone_there_and_back(tmp_path):
    import transformers

    theirs = their_model("mamba", intermediate_size=40, eos_token_id=[7, 8], use_conv_bias=False)
    theirs.backbone.save_pretrained(tmp_path)
    ours = MambaLM.from_pretrained(tmp_path)
    assert_same(ours(TOKENS), their_logits(theirs, TOKENS))
    ours.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    np.testing.assert_array_equal(their_logits(again, TOKENS), their_logits(theirs, TOKENS))
    assert again.config.eos_token_id == [7, 8]


@pytest.mark.parametrize(
    ("family", "settings", "ssm_cfg"),
    [
        ("mamba", {}, {}),
        (
            "mamba2",
            HEADS | {"tie_word_embeddings": True},
            {"layer": "Mamba2", "d_state": 8, "headdim": 16},
        ),
    ],
)
def test_a_folder_of_state_spaces(tmp_path, family, settings, ssm_cfg):
    import torch

    theirs = their_model(family, vocab_size=104, **settings).bfloat16()
    theirs.save_pretrained(tmp_path / "hf")
    weights = {k.replace("embeddings", "embedding"): v for k, v in theirs.state_dict().items()}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    config = {"d_model": 32, "n_layer": 3, "vocab_size": 100, "ssm_cfg": ssm_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ours, want = MambaLM.from_pretrained(tmp_path), MambaLM.from_pretrained(tmp_path / "hf")
    assert_same_bits(stored(ours), stored(want))
    assert_same_bits(ours(TOKENS), want(TOKENS))

    for contents, message in [({"a": Exception()}, "more than tensors"), ([], "dictionary")]:
        torch.save(contents, tmp_path / "pytorch_model.bin")
        with pytest.raises(ValueError, match=message):
            MambaLM.from_pretrained(tmp_path)
