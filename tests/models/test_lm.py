import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from mamba_scan.models import MambaLM, _arithmetic, _lm
from tests.models.small import CONFIGS, TOKENS, assert_same, assert_same_bits, small_model
from tests.support import cases


def test_packed_documents_and_padding_anywhere_equal_separate_rows(either):
    first, second = either(TOKENS)
    row = np.concatenate(TOKENS)
    ids, mask = np.arange(24) // 12, np.ones(24, bool)
    holes = [0, 0, 5, 12, 13, 24]
    padded = [
        np.insert(v, holes, filler)[None] for v, filler in ((row, 7), (ids, 9), (mask, False))
    ]
    assert_same(either(row[None], segment_ids=ids[None])[0], np.concatenate([first, second]))
    got = either(padded[0], segment_ids=padded[1].tolist(), mask=padded[2].tolist())
    assert_same(got[padded[2]], np.concatenate([first, second]))


def test_a_carried_state_continues_through_prefills_and_steps(either):
    # The first part is shorter than the convolution, and ends in padding.
    _, states = either.prefill(TOKENS[:, [0, 1, 1]], mask=[[1, 1, 0]] * 2)
    middle, states = either.prefill(TOKENS[:, 2:11], states)
    last, _ = either.step(TOKENS[:, 11], states)
    got = either.logits(np.concatenate([middle, last[:, None]], 1))
    assert_same(got, either(TOKENS)[:, 2:])


@pytest.mark.parametrize("scale", [1, 2**32, -(2**40)])
def test_any_cut_of_packed_rows_gives_the_whole_rows_result(model, scale):
    # Edges fall on cuts and beside them, and one lies across a piece that is all padding.
    ids = np.array([[0, 0, 0, 1, 1, 1, 1, 2, 2, 0, 0, 0], [5, 5, 5, 9, 9, 9, 9, 6, 6, 6, 6, 7]])
    mask = ids != 9
    want, states, got = model(TOKENS, segment_ids=ids, mask=mask), model.init_states(2), []
    for cut in np.arange(12).reshape(4, 3):
        options = {"segment_ids": scale * ids[:, cut], "mask": mask[:, cut]}
        hidden, states = model.prefill(TOKENS[:, cut], states, **options)
        got.append(hidden)
    assert_same(model.logits(np.concatenate(got, 1)), want)
    assert_same(model(TOKENS, segment_ids=scale * ids, mask=mask), want)


def test_a_state_without_an_id_enters_the_first_document(model):
    _, states = model.prefill(TOKENS[:, :9])
    options = {"segment_ids": np.full((2, 3), 7), "mask": np.ones((2, 3), bool)}
    hidden, states = model.prefill(TOKENS[:, 9:], states, **options)
    assert_same(model.logits(hidden), model(TOKENS)[:, 9:])

    spoilt = [state._replace(scan=state.scan * np.nan) for state in states]
    _, spoilt = model.step(TOKENS[:, 0], spoilt)
    hidden, _ = model.prefill(TOKENS[:, :3], spoilt, **options | {"segment_ids": [[8] * 3] * 2})
    assert_same(model.logits(hidden), model(TOKENS)[:, :3])


def test_a_traced_id_outside_the_vocabulary_spoils_its_row_alone(model):
    @jax.jit
    def run(tokens):
        stepped, _ = model.step(tokens[:, 3], model.init_states(2))
        return model(tokens), model.logits(stepped)

    want = run(TOKENS)
    for bad in (-1, 50):
        tokens = TOKENS.copy()
        tokens[0, 3] = bad
        for got, right in zip(run(tokens), want, strict=True):
            assert np.isnan(got[0]).all()
            np.testing.assert_array_equal(got[1], right[1])


def test_padding_may_have_any_id(model):
    mask = np.arange(12) % np.array([[3], [5]]) > 0

    def loss(model, tokens, mask):
        return (model(tokens, mask=mask) ** 2).mean()

    gradient = jax.jit(jax.value_and_grad(loss))
    want = gradient(model, np.where(mask, TOKENS, 0), mask)
    for bad in (-1, 50):
        tokens = np.where(mask, TOKENS, bad)
        assert_same_bits(gradient(model, tokens, mask), want)
        assert_same(loss(model, tokens, mask), want[0])


def test_bfloat16_under_strict_promotion(either):
    narrow = small_model(next(k for k, v in CONFIGS.items() if v == either.config), "bfloat16")
    rounded = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), narrow)
    with jax.numpy_dtype_promotion("strict"):
        _, states = narrow.prefill(TOKENS[:1, :11], segment_ids=[[3] * 11], mask=[[1] * 11])
        got = narrow.logits(narrow.step(TOKENS[:1, 11], states)[0])
        sampling = {"temperature": 1, "top_k": 3, "top_p": 0.9, "key": jax.random.key(0)}
        jax.eval_shape(lambda: narrow.generate(TOKENS, 2, **sampling))
        jax.eval_shape(jax.grad(lambda model: model(TOKENS).sum()), narrow)
    assert got.dtype == "float32"
    assert cases.error(got, np.asarray(rounded(TOKENS))[:1, 11]) < 0.05


@pytest.mark.parametrize("shape", [(48, 4096), (37, 4096), (5, 16)], ids=str)
def test_a_float16_product_of_few_rows(shape):
    rng = np.random.default_rng(0)
    inputs, weight = (rng.standard_normal(s).astype("float16") for s in ((2, 3, shape[1]), shape))
    got = jax.jit(_arithmetic.product)(inputs, weight)
    assert_same(got, np.float64(inputs) @ np.float64(weight).T)


@pytest.mark.parametrize("specs", [(("x",), ()), ((), ("x",))], ids=["inputs", "weight"])
def test_a_float16_product_on_an_explicit_mesh(specs):
    ones = np.ones((4, 8), "float16")
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        got = jax.jit(_arithmetic.product)(*(jax.device_put(ones, jax.P(*s)) for s in specs))
    np.testing.assert_array_equal(got, np.full((4, 4), 8))


@pytest.mark.parametrize(("weights", "kept"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_states_keep_their_types(weights, kept):
    model = small_model("mamba", weights)
    states = [
        state._replace(history=state.history.astype(kept), scan=state.scan.astype(kept))
        for state in model.init_states(2)
    ]
    after, _ = jax.eval_shape(
        lambda: jax.lax.scan(lambda states, ids: model.step(ids, states)[::-1], states, TOKENS.T)
    )
    assert after[0].history.dtype == kept


@pytest.mark.slow
def test_remat_keeps_less_and_gives_the_same_gradient(either):
    def pullback(remat):
        return jax.vjp(lambda model: (model(TOKENS, remat=remat) ** 2).mean(), either)[1]

    def kept(remat):
        leaves = jax.tree.leaves(jax.eval_shape(lambda: pullback(remat)))
        return sum(leaf.size for leaf in leaves if leaf.shape[:2] == TOKENS.shape)

    assert kept(True) < kept(False) / 2
    assert_same(*(jax.jit(lambda remat=remat: pullback(remat)(1.0))() for remat in (True, False)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_rows_stay_on_their_devices(model, kind):
    def loss(model, tokens):
        return (model(tokens, segment_ids=tokens // 25, mask=tokens % 5 > 0) ** 2).mean()

    gradient = jax.jit(jax.grad(loss))
    want = gradient(model, TOKENS)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[:2])):
        placed = jax.device_put(model, jax.P()), jax.device_put(TOKENS, jax.P("rows"))
        compiled = gradient.lower(*placed).compile()
        assert_same(compiled(*placed), want)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="this JAX always inlines")
@pytest.mark.parametrize("remat", [False, True])
def test_layers_that_stay_whole_give_the_same_gradient(model, monkeypatch, remat):
    def gradient(whole):
        monkeypatch.setattr(_lm, "_can_stay_whole", lambda: whole)
        lowered = jax.jit(jax.grad(lambda m: (m(TOKENS, remat=remat) ** 2).mean())).lower(model)
        assert ("xla_late" in lowered.as_text()) == whole
        return lowered.compile()(model)

    assert_same(gradient(True), gradient(False))


@pytest.mark.slow
def test_initial_weights(either):
    config = dataclasses.replace(either.config, num_hidden_layers=4)
    mixer = MambaLM(config, key=jax.random.key(0), dtype="bfloat16").layers[0].mixer
    assert (mixer.in_proj.weight.dtype, mixer.A_log.dtype) == ("bfloat16", "float32")
    largest = float(jnp.abs(mixer.out_proj.weight).max())
    assert largest == pytest.approx((config.channels * 4) ** -0.5, rel=0.03)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, _: m(TOKENS[0]), ValueError, r"expected \[B, L\]"),
        (lambda m, _: m(TOKENS * 1.0), TypeError, "integer"),
        (lambda m, _: m([[1, 2], [3]]), ValueError, "tokens has rows of different lengths"),
        (lambda m, _: m([[3, 50]]), ValueError, "id 50; expected 0 to 49"),
        (lambda m, _: m([[2**32 + 1]]), ValueError, "id 4294967297"),
        (lambda m, _: m.prefill([[3, -1]], mask=[[0, 1]]), ValueError, "id -1"),
        (lambda m, s: m.step(jnp.array([3, 50]), s), ValueError, "id 50"),
        (lambda m, _: m(TOKENS, mask=[[1]]), ValueError, r"mask has shape \(1, 1\)"),
        (lambda m, _: m(TOKENS, segment_ids=TOKENS * 1.0), TypeError, "segment_ids has type"),
        (lambda m, s: m.step(TOKENS[:, :1], s), ValueError, r"tokens .* expected \[B\]"),
        (lambda m, _: m.step(TOKENS[:, 0], None), ValueError, "states does not hold"),
        (lambda m, _: m.step(TOKENS[:, 0], []), ValueError, "states has 0 entries"),
        (lambda m, s: m.step(TOKENS[:, 0], s + s), ValueError, "states has 4 entries"),
        (lambda m, s: m.prefill(TOKENS, s[:1]), ValueError, "states has 1 entries"),
        (lambda m, s: m.step(TOKENS[0], s), ValueError, "states have shapes"),
        (lambda m, _: m(TOKENS, implementation="fast"), ValueError, "implementation is 'fast'"),
        (lambda m, _: MambaLM(m.config, key=jax.random.key(0), dtype=int), TypeError, "dtype"),
    ],
)
def test_bad_input(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model, model.init_states(2))
