import json
from dataclasses import asdict

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from mamba_scan.models import MambaConfig, MambaLM
from mamba_scan.models._checkpoint import _stored_name


@pytest.fixture(scope="session")
def model():
    """Small, and with weights large enough that the scan decides what it says."""
    config = MambaConfig(50, 16, 2, state_size=4, tie_word_embeddings=False, use_bias=True)
    blank, rng = (
        jax.eval_shape(lambda: MambaLM(config, key=jax.random.key(0))),
        np.random.default_rng(0),
    )

    def draw(path, leaf):
        shift = -2 * _stored_name(path).endswith(("A_log", "dt_proj.bias"))
        return jax.device_put(0.5 * rng.standard_normal(leaf.shape, "float32") + shift)

    return jax.tree.map_with_path(draw, blank)


@pytest.fixture
def save(model, tmp_path):
    def save(edit=lambda weights: weights, shards=1, **config):
        weights = {
            _stored_name(path): np.asarray(v) for path, v in jax.tree.leaves_with_path(model)
        }
        weights = edit({k: v[:, None] if "conv1d.weight" in k else v for k, v in weights.items()})
        config = asdict(model.config) | {"model_type": "mamba"} | config
        (tmp_path / "config.json").write_text(json.dumps(config))
        files = {
            name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors"
            for i, name in enumerate(weights)
        }
        for file in set(files.values()):
            save_file({k: v for k, v in weights.items() if files[k] == file}, tmp_path / file)
        if shards > 1:
            (tmp_path / "model.safetensors.index.json").write_text(
                json.dumps({"weight_map": files})
            )
        return tmp_path

    return save
