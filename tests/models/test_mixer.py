import equinox as eqx
import jax
import numpy as np
import pytest

from mamba_scan import compute_mamba_scan
from mamba_scan.models import Mamba2Config, Mamba2Mixer
from tests.models.small import assert_same

INPUTS = np.random.default_rng(0).standard_normal((2, 10, 16), np.float32)
IDS = np.array([[0, 0, 0, 0, 0, 1, 1, 1, 1, 1], [4, 4, 9, 4, 4, 4, 4, 9, 5, 5]])


def test_reverse_turns_the_whole_block_and_carries_its_state(either):
    mixer = either.layers[0].mixer

    @jax.jit(static_argnums=0)
    def run(reverse, inputs, ids, state):
        return mixer.prefill(inputs, state, segment_ids=ids, mask=ids != 9, reverse=reverse)

    want, final = run(False, INPUTS[:, ::-1], IDS[:, ::-1], mixer.init_state(2))
    late, state = run(True, INPUTS[:, 5:], IDS[:, 5:], mixer.init_state(2))
    early, state = run(True, INPUTS[:, :5], IDS[:, :5], state)
    assert_same((np.concatenate([early, late], 1)[:, ::-1], state), (want, final))


@pytest.mark.slow
def test_an_implementation_reaches_every_operator(either):
    mixer, state = either.layers[0].mixer, either.layers[0].mixer.init_state(2)

    def both(implementation):
        def run():
            stepped = mixer.step(INPUTS[:, 0], state, implementation=implementation)
            return mixer(INPUTS, implementation=implementation), stepped

        return jax.jit(run).lower()

    assert "custom_call" not in both("reference").as_text()
    assert_same(both("reference").compile()(), both(None).compile()())


def test_a_stand_in_needs_only_the_keywords_in_use(model):
    def doubled(
        *arrays, z, delta_bias, delta_softplus, initial_state, return_final_state, segment_ids, mask
    ):
        options = {"z": z, "delta_bias": delta_bias, "delta_softplus": delta_softplus}
        y, state = compute_mamba_scan(*arrays, **options, return_final_state=True)
        return 2 * y, state

    mixer = model.layers[0].mixer
    got, plain = jax.jit(lambda: (mixer(INPUTS, scan=doubled), mixer(INPUTS)))()
    assert_same(got, 2 * plain - mixer.out_proj.bias)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda mixer: mixer(INPUTS[0]), ValueError, r"expected \[B, L, 16\]"),
        (lambda mixer: mixer.step(INPUTS, mixer.init_state(2)), ValueError, r"expected \[B, 16\]"),
        (lambda mixer: mixer.step(INPUTS[:, 0], None), TypeError, "state is a NoneType"),
    ],
)
def test_bad_input(either, call, error, message):
    with pytest.raises(error, match=message):
        call(either.layers[0].mixer)


def test_the_gated_norm_is_taken_by_group():
    config = Mamba2Config(hidden_size=2, head_dim=1, n_groups=2, layer_norm_epsilon=0)
    blank = jax.eval_shape(lambda: Mamba2Mixer(config, key=jax.random.key(0)))
    mixer = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), blank)
    mixer = eqx.tree_at(lambda mixer: mixer.out_proj.weight, mixer, np.eye(4, dtype=np.float32))

    def scan(x, *_, **__):
        return np.array([3, 4, 30, 40], np.float32).reshape(x.shape), None

    got = jax.jit(lambda: mixer(np.ones((1, 1, 2), np.float32), scan=scan))()
    assert_same(got[0, 0], np.array([0.848528, 1.131371, 0.848528, 1.131371]))
