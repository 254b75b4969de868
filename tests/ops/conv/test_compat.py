import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mamba_scan.compat import causal_conv1d_fn, causal_conv1d_update
from tests.ops.conv import cases, oracle

pytestmark = pytest.mark.usefixtures("on_cpu")

GIVEN = cases.draw((3, 9, 6, 4), (*cases.USUAL, "initial_state"))
X, STATE, WEIGHTS = GIVEN["x"].mT, GIVEN["initial_state"].mT, (GIVEN["weight"].T, GIVEN["bias"])


def expected(**more):
    want = oracle.solve(GIVEN | more, *cases.cotangents(GIVEN))
    return want["y"].mT, want["final_state"].mT


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_documents_padding_and_states_together():
    ids = np.int32([[0, 0, 1, 1, 1, 1, 2, 2, 2], [0] * 9, [0, 0, 0, 1, 1, -1, -1, -1, -1]])
    got = causal_conv1d_fn(X, *WEIGHTS, ids, STATE, True, activation="swish")
    assert_same(got, expected(segment_ids=ids, mask=ids >= 0))


def test_a_ring_longer_than_the_window():
    ring, done, outs = np.full((3, 6, 5), np.nan, "float32"), np.int32([3, 4, 12]), []
    for row, count in enumerate(done):
        ring[row][:, np.arange(count - 3, count) % 5] = STATE[row]
    for start, stop in ((0, 2), (2, 9)):
        out, ring = causal_conv1d_update(X[..., start:stop], ring, *WEIGHTS, "silu", done + start)
        outs.append(out)
    assert_same([np.concatenate(outs, 2)], expected()[:1])
    for row, count in enumerate(done + 9):
        assert_array_equal(ring[row][:, np.arange(count - 5, count) % 5], X[row, :, -5:])


def test_indices_pick_entries():
    def update(entries):
        return causal_conv1d_update(X[..., 0], STATE[::-1], *WEIGHTS, "silu", None, entries)

    first, advanced = expected()[0][0, :, 0], np.concatenate([STATE[0, :, 1:], X[0, :, :1]], 1)
    for others, filler in (([-1, -1], 0), ([1, 1], np.nan), ([3, 9], np.nan)):
        out, pool = jax.jit(update)(np.int32([2, *others]))
        assert_same([out], [np.stack([first, first * filler, first * filler])])
        assert_array_equal(pool, [STATE[2], STATE[1], advanced])
    with pytest.raises(ValueError, match="entry 3"):
        update(np.int32([0, 1, 3]))


def test_errors_speak_of_the_callers_layout():
    with pytest.raises(ValueError, match=r"weight .* \(dim, width\)"):
        causal_conv1d_fn(X, GIVEN["weight"])
    with pytest.raises(ValueError, match=r"conv_state .* at least 3"):
        causal_conv1d_update(X, STATE[..., 1:], *WEIGHTS)
    with pytest.raises(ValueError, match="'swish'"):
        causal_conv1d_fn(X, *WEIGHTS, activation="gelu")


@pytest.mark.slow
def test_both_agree_with_transformers():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    x, weight, bias, state = map(torch.tensor, (X, *WEIGHTS, X[..., 5:]))
    want = theirs.causal_conv1d_fn(x, weight, bias, activation="silu")
    assert_same([causal_conv1d_fn(X, *WEIGHTS, activation="silu")], [want])
    want = theirs.causal_conv1d_update(x[..., :2], state, weight, bias, "silu")
    assert_same(causal_conv1d_update(X[..., :2], X[..., 5:], *WEIGHTS, "silu"), (want, state))
