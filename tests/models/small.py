"""Small models, with weights large enough that the scan decides what they say."""

import functools

import jax
import numpy as np

from mamba_scan.models import Mamba2Config, MambaConfig, MambaLM
from tests.support import cases

TOKENS = np.random.default_rng(0).integers(50, size=(2, 12))
_SHARED = {"state_size": 4, "tie_word_embeddings": False, "use_bias": True}
CONFIGS = {
    "mamba": MambaConfig(50, 16, 2, **_SHARED),
    "falcon": MambaConfig(50, 16, 2, time_step_rank=3, mixer_rms_eps=1e-3, **_SHARED),
    "jamba": MambaConfig(
        50, 16, 2, time_step_rank=3, mixer_rms_eps=1e-3, mixer_norm_weights=True, **_SHARED
    ),
    "mamba2": Mamba2Config(
        50, 16, 2, head_dim=8, n_groups=2, time_step_limit=(0.05, 0.7), **_SHARED
    ),
}


@functools.cache
def small_model(family, dtype="float32"):
    blank = jax.eval_shape(lambda: MambaLM(CONFIGS[family], key=jax.random.key(0), dtype=dtype))
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        shift = -2 * jax.tree_util.keystr(path).endswith(("A_log", "dt_proj.bias", "dt_bias"))
        values = 0.5 * rng.standard_normal(leaf.shape, "float32") + shift
        return jax.device_put(values.astype(leaf.dtype))

    return jax.tree.map_with_path(draw, blank)


def assert_same(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert cases.error(ours, np.asarray(theirs, np.float64)) < 1e-5


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
