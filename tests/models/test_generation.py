import jax
import numpy as np
import pytest

from mamba_scan.models import _generation
from mamba_scan.models._sampling import Sampler
from tests.models.small import TOKENS

KEY = jax.random.key(0)
PROMPTS = TOKENS[:, :4]


def test_greedy_generation_follows_the_logits(either):
    text = np.asarray(either.generate(PROMPTS, np.int64(8)))
    np.testing.assert_array_equal(text[:, :4], PROMPTS)
    np.testing.assert_array_equal(text[:, 4:], either(text).argmax(-1)[:, 3:-1])
    assert len(np.unique(text[:, 4:])) > 3

    padded = np.stack([np.r_[-1, 99, PROMPTS[0]], np.r_[PROMPTS[1], 9, 9]])
    mask = [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]
    np.testing.assert_array_equal(either.generate(padded, 8, mask=mask)[:, 6:], text[:, 4:])
    assert either.generate(TOKENS, 0).shape == TOKENS.shape


def test_a_prompt_that_is_read_in_pieces(model, monkeypatch):
    monkeypatch.setattr(_generation, "_LONGEST_PIECE", 3)
    mask = np.arange(12) < np.array([[4], [12]])
    got = model.generate(TOKENS, 8, mask=mask)[:, 12:]
    monkeypatch.undo()
    np.testing.assert_array_equal(got[0], model.generate(PROMPTS, 8)[0, 4:])
    np.testing.assert_array_equal(got[1], model.generate(TOKENS, 8)[1, 12:])


def test_under_jit_a_bad_id_gives_no_tokens(model):
    prompts = np.stack([PROMPTS[0], [1, 2, 50, 3]])
    text = jax.jit(lambda prompts: model.generate(prompts, 8))(prompts)
    np.testing.assert_array_equal(text[0], model.generate(PROMPTS, 8)[0])
    np.testing.assert_array_equal(text[1, 4:], -1)


def test_a_row_repeats_its_stop_token(model):
    free = np.asarray(model.generate(PROMPTS, 8))
    for stops in ([free[0, 6]], {free[0, 4], free[1, 8]}, [PROMPTS[0, -1]], []):
        want = free.copy()
        for row in want[:, 4:]:
            for place in np.flatnonzero(np.isin(row, list(stops)))[:1]:
                row[place:] = row[place]
        np.testing.assert_array_equal(model.generate(PROMPTS, 8, stop_tokens=stops), want)


def test_the_work_ends_when_every_row_has_stopped(model):
    picks = []

    class Counting(Sampler):
        def pick(self, logits, position):
            jax.debug.callback(picks.append, position)
            return super().pick(logits, position)

    stops = _generation.stop_table(model.generate(PROMPTS, 3)[:, -1], 50)
    _generation.generate(model, PROMPTS, None, 500, Counting(), stops)
    assert 0 < len(picks) <= 3


def test_new_lengths_and_counts_seldom_compile(model, caplog):
    model.generate(np.ones((2, 1), int), 1)
    with jax.log_compiles():
        for length in range(1, 65):
            model.generate(np.ones((2, length), int), 3 * length, stop_tokens=range(length % 9))
        jax.jit(lambda: 7)()  # one that must be counted
    assert 1 <= caplog.text.count("Finished XLA compilation") <= 3


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 5),
        ({"top_k": np.int64(3)}, 3),
        ({"top_p": 0.6}, 2),
        ({"top_p": 0.66}, 3),
        ({"top_p": 1e-50}, 1),
        ({"top_k": 3, "top_p": 0.8}, 2),
    ],
)
def test_sampling_follows_the_distribution(options, kept):
    shares = np.array([0.15, 0.4, 0.08, 0.25, 0.12])
    sampler = Sampler.checked(2, options.get("top_k"), options.get("top_p"), KEY)
    drawn = jax.jit(Sampler.pick)(sampler, np.tile(2 * np.log(shares), (4000, 1)), 0)
    want, got = np.where(shares >= np.sort(shares)[-kept], shares, 0), np.bincount(drawn, None, 5)
    np.testing.assert_allclose(got / 4000, want / want.sum(), atol=0.03)
    np.testing.assert_array_equal(got > 0, want > 0)


def test_sampling_tends_to_greedy(model):
    greedy = model.generate(PROMPTS, 8)
    for temperature in (1e-6, 1e-38, 1e-300, 0):
        text = model.generate(PROMPTS, 8, temperature=temperature, key=KEY)
        np.testing.assert_array_equal(text, greedy)
    assert len(np.unique(model.generate(PROMPTS, 100, temperature=np.inf, key=KEY))) > 40


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": 1}, ValueError, "key"),
        ({"key": KEY}, ValueError, "temperature"),
        ({"top_p": 0.5}, ValueError, "temperature"),
        ({"temperature": np.nan, "key": KEY}, ValueError, "temperature is nan"),
        ({"temperature": 1, "key": KEY, "top_p": 0}, ValueError, "top_p is 0"),
        ({"temperature": 1, "key": KEY, "top_k": 0}, ValueError, "top_k is 0"),
        ({"max_new_tokens": -1}, ValueError, "negative"),
        ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens is 2.5"),
        ({"stop_tokens": [50]}, ValueError, "stop_tokens has the id 50"),
        ({"stop_tokens": "</s>"}, TypeError, "stop_tokens has type"),
        ({"tokens": TOKENS[:, :0]}, ValueError, "empty"),
    ],
)
def test_bad_input(model, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(**{"tokens": TOKENS, "max_new_tokens": 3} | options)
