"""Against transformers' own model, live. Needs PyTorch: pytest -m torch"""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from mamba_scan.models import MambaLM
from mamba_scan.models._checkpoint import _stored_name
from tests.support import cases

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(("tied", "shard_size"), [(True, "1GB"), (False, "20KB")])
def test_logits_gradients_and_greedy_tokens(tmp_path, tied, shard_size):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MambaConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=3,
        tie_word_embeddings=tied,
        use_bias=not tied,
        eos_token_id=None,
    )
    theirs = transformers.MambaForCausalLM(config).eval()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path, max_shard_size=shard_size)
    ours, tokens = (
        MambaLM.from_pretrained(tmp_path),
        np.random.default_rng(0).integers(1, 100, (2, 70)),
    )

    output = theirs(torch.tensor(tokens), labels=torch.tensor(tokens), use_cache=False)
    output.loss.backward()
    assert cases.error(ours(tokens), output.logits.detach().numpy()) < 1e-5

    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(
            model(tokens)[:, :-1], tokens[:, 1:]
        ).mean()

    got = {
        _stored_name(path): g for path, g in jax.tree.leaves_with_path(eqx.filter_grad(loss)(ours))
    }
    want = {name: parameter.grad.numpy() for name, parameter in theirs.named_parameters()}
    assert got.keys() == want.keys()
    for name, gradient in want.items():
        assert cases.error(got[name].reshape(gradient.shape), gradient) < 1e-4, name

    text = theirs.generate(torch.tensor(tokens[:, :9]), max_new_tokens=20, do_sample=False)
    np.testing.assert_array_equal(ours.generate(tokens[:, :9], 20), text)
