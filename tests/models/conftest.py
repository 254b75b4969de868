import json
from dataclasses import asdict

import pytest
from safetensors.numpy import save_file

from mamba_scan.models._weights import stored
from tests.models.small import small_model


@pytest.fixture(scope="session")
def model():
    return small_model("mamba")


@pytest.fixture(scope="session", params=["mamba", "mamba2"])
def either(request):
    """A model with each of the two blocks."""
    return small_model(request.param)


@pytest.fixture
def save(model, tmp_path):
    def save(edit=lambda weights: weights, shards=1, **config):
        weights = edit(stored(model))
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
