import jax
import numpy as np
import pytest

from tests.models.small import TOKENS, assert_same, assert_same_bits


def entry(pool, index):
    return jax.tree.map(lambda entries: np.asarray(entries)[index], pool)


def test_sequences_in_a_pool_equal_rows_of_their_own(either):
    (first, second), want = TOKENS, np.asarray(either(TOKENS))
    pool = jax.tree.map(lambda entries: entries.at[1].set(7), either.init_states(4))
    before = entry(pool, [1, 2])

    tokens = [[*first[:2], -1, *second[:5]]]
    early, pool = either.prefill(tokens, pool, slots=[[3, 3, -1, 0, 0, 0, 0, 0]])
    stepped, pool = either.step([second[5], 99, first[2]], pool, slots=[0, -1, 3])
    tokens = [[*second[6:9], *first[3:8]]]
    late, pool = either.prefill(tokens, pool, slots=[[0, 0, 0, 3, 3, 3, 3, 3]])

    early, stepped, late = map(np.asarray, (early[0], stepped, late[0]))
    assert_same(either.logits(np.r_[early[:2], stepped[2:], late[3:]]), want[0, :8])
    assert_same(either.logits(np.r_[early[3:], stepped[:1], late[:3]]), want[1, :9])
    assert_same_bits(entry(pool, [1, 2]), before)


def test_traced_faults_harm_only_their_own_sequences(model):
    @jax.jit
    def run(tokens, slots):
        hidden, pool = model.prefill(tokens, model.init_states(3), slots=slots)
        return model.logits(hidden)[0], pool

    logits, pool = run(np.array([[50, 1, 2, *TOKENS[0, :3]]]), np.array([[0, 0, 3, 1, 1, 1]]))
    assert np.isnan(logits[:3]).all()
    assert_same(logits[3:], model(TOKENS)[0, :3])
    assert_same_bits(entry(pool, [2]), entry(model.init_states(1), [0]))


@pytest.mark.parametrize("shape", [(2,), (1, 2)])
def test_a_donated_pool_is_not_copied(either, shape):
    def run(model, pool, tokens):
        return (model.step if len(shape) == 1 else model.prefill)(tokens, pool, slots=tokens)

    pool = jax.eval_shape(lambda: either.init_states(10_000))
    compiled = jax.jit(run, donate_argnums=1).lower(either, pool, np.zeros(shape, int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool[0].history.size


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, pool: m.step([1, 2], pool, slots=[0, 3]), "entry 3"),
        (lambda m, pool: m.step([1, 2], pool, slots=[0, 2**32 + 1]), "pool has 3"),
        (lambda m, pool: m.step([1, 2], pool, slots=[1, 1]), "two sequences"),
        (lambda m, pool: m.prefill([[1, 2, 3]], pool, slots=[[1, 0, 1]]), "two sequences"),
        (lambda m, pool: m.prefill([[1, 2]], pool, slots=[1]), "slots has shape"),
        (lambda m, pool: m.prefill([[1]], pool, slots=[[1]], segment_ids=[[1]]), "exclude"),
        (lambda m, _: m.prefill([[1]], slots=[[1]]), "states"),
    ],
)
def test_bad_slots(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, model.init_states(3))
