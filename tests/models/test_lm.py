import equinox as eqx
import jax
import numpy as np
import pytest

from tests.support import cases

TOKENS = np.random.default_rng(0).integers(50, size=(2, 12))


def assert_same(got, want):
    assert cases.error(got, np.asarray(want)) < 1e-5


def test_packed_documents_and_padding_anywhere_equal_separate_rows(model):
    first, second = model(TOKENS)
    row = np.concatenate(TOKENS)
    ids, mask = np.arange(24) // 12, np.ones(24, bool)
    holes = [0, 0, 5, 12, 13, 24]
    padded = [
        np.insert(v, holes, filler)[None] for v, filler in ((row, 7), (ids, 9), (mask, False))
    ]
    assert_same(model(row[None], segment_ids=ids[None])[0], np.concatenate([first, second]))
    got = model(padded[0], segment_ids=padded[1], mask=padded[2])
    assert_same(got[padded[2]], np.concatenate([first, second]))


def test_a_carried_state_continues_through_prefills_and_steps(model):
    @eqx.filter_jit
    def in_parts(model):
        # The first part is shorter than the convolution, and ends in padding.
        _, states = model.prefill(TOKENS[:, [0, 1, 1]], mask=np.array([[1, 1, 0]] * 2, bool))
        middle, states = model.prefill(TOKENS[:, 2:11], states)
        last, _ = model.step(TOKENS[:, 11], states)
        return model.logits(jax.numpy.concatenate([middle, last[:, None]], 1))

    assert_same(in_parts(model), model(TOKENS)[:, 2:])


def test_greedy_generation_follows_the_logits(model):
    text = model.generate(TOKENS[:, :4], 8)
    np.testing.assert_array_equal(text[:, :4], TOKENS[:, :4])
    np.testing.assert_array_equal(text[:, 4:], model(text).argmax(-1)[:, 3:-1])
    assert len(np.unique(text[:, 4:])) > 3

    padded = np.stack([np.r_[9, 9, TOKENS[0, :4]], np.r_[TOKENS[1, :4], 9, 9]])
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    np.testing.assert_array_equal(model.generate(padded, 8, mask=mask)[:, 6:], text[:, 4:])
    assert model.generate(TOKENS, 0).shape == TOKENS.shape


def test_sampling_follows_the_distribution(model):
    prompts = np.tile(TOKENS[:1], (2000, 1))
    logits = np.asarray(model(TOKENS)[0, -1])
    top = np.argsort(logits)[-3:]
    drawn = model.generate(prompts, 1, temperature=2, top_k=3, key=jax.random.key(0))[:, -1]
    shares = np.bincount(drawn, minlength=50)[top] / 2000
    np.testing.assert_allclose(shares, jax.nn.softmax(logits[top] / 2), atol=0.04)
    assert shares.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model(TOKENS[0]), ValueError, r"expected \[B, L\]"),
        (lambda model: model(TOKENS * 1.0), TypeError, "integer"),
        (lambda model: model([[3, 50]]), ValueError, "id 50; expected 0 to 49"),
        (lambda model: model.generate(TOKENS, 3, temperature=1), ValueError, "key"),
        (lambda model: model.generate(TOKENS, -1), ValueError, "negative"),
        (lambda model: model.generate(TOKENS[:, :0], 1), ValueError, "empty"),
    ],
)
def test_bad_input(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)
