"""mamba_ssm's Mamba-2 functions, against transformers' PyTorch and against our own layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mamba_scan.compat import mamba_chunk_scan_combined, selective_state_update
from tests.ops.mamba2 import cases

pytestmark = pytest.mark.usefixtures("on_cpu")

V = cases.draw((1, 40, 4, 3, 5), ("z", "delta_bias", "groups", "initial_state", "delta_softplus"))
STEPS = {"x": V["x"], "dt": V["delta"], "B": V["b"], "C": V["c"]}
WEIGHTS = {"A": V["a"], "D": V["d"], "dt_bias": V["delta_bias"], "dt_softplus": True}
INITIAL = np.moveaxis(V["initial_state"], 1, -1)
POOL = np.random.default_rng(2).standard_normal((5, 4, 3, 5), "float32")


def scan(**more):
    return mamba_chunk_scan_combined(**STEPS | WEIGHTS | more, chunk_size=16)


def step(repeated=True, heads=True):
    """Three steps as three rows."""
    given = {name: value[0, :3] for name, value in (STEPS | {"z": V["z"]}).items()} | WEIGHTS
    if repeated:
        given |= {k: np.repeat(given[k][..., None], 3, -1) for k in ("dt", "A", "D", "dt_bias")}
        given["A"] = given["A"][..., None] * np.linspace(1, 2, 5, dtype="float32")
    if not heads:
        given |= {
            k: given[k].reshape(*given[k].shape[:-2], 12) for k in ("x", "dt", "z", "D", "dt_bias")
        }
        given["A"] = given["A"].reshape(12, 5)
    return given


@pytest.fixture
def theirs():
    torch = pytest.importorskip("torch")
    module = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")

    def call(name, given):
        tensors = {k: torch.tensor(v) if hasattr(v, "shape") else v for k, v in given.items()}
        tensors["hidden_states"] = tensors.pop("x")
        return getattr(module, name)(**tensors), tensors

    return call


def test_the_scan_agrees_with_transformers(theirs):
    more = {"initial_states": INITIAL, "dt_limit": (0.004, 0.05), "return_final_states": True}
    want, _ = theirs("mamba2_chunk_scan", STEPS | WEIGHTS | more | {"chunk_size": 16})
    for ours, expected in zip(scan(**more), want, strict=True):
        assert cases.error(ours, expected.numpy()) < 1e-5


@pytest.mark.parametrize("repeated", [True, False])
def test_the_step_agrees_with_transformers(theirs, repeated):
    given = step() if repeated else step() | {"A": np.tile(V["a"][:, None, None], (1, 3, 5))}
    want, tensors = theirs("mamba2_selective_state_update", given | {"state": POOL[:3]})
    out, state = selective_state_update(POOL[:3], **step(repeated))
    assert cases.error(out, want.numpy()) < 1e-5
    assert cases.error(state, tensors["state"].numpy()) < 1e-5


def test_the_gate_and_seq_idx():
    ids = (np.arange(40)[None] // 15) << 40
    want = cases.expected(V | {"segment_ids": ids})
    assert cases.error(scan(z=V["z"], seq_idx=ids, initial_states=INITIAL), want["y"]) < 1e-5


@pytest.mark.parametrize("initial", [None, POOL[:1], POOL], ids=["zero", "first", "each"])
def test_varlen_states(initial):
    edges = np.array([0, 1, 20, 20, 37, 37])
    out, final, states = jax.jit(
        lambda edges: scan(
            z=V["z"],
            initial_states=initial,
            cu_seqlens=edges,
            return_final_states=True,
            return_varlen_states=True,
        )
    )(edges)
    pool = np.zeros_like(POOL)
    if initial is not None:
        pool[: len(initial)] = initial
    slots = np.repeat([0, 1, 3, -1], [1, 19, 17, 3])[None]
    want = cases.expected(V | {"slots": slots, "initial_state": np.moveaxis(pool, -1, 1)})
    cases.assert_accurate({"y": out, "final_state": np.moveaxis(states, -1, 1)}, want)
    assert_array_equal(final, states[3:4])


@pytest.mark.parametrize("form", [(False, True), (True, True), (True, False)], ids=str)
def test_state_batch_indices(form):
    given, pool = step(*form), POOL if form[1] else POOL.reshape(5, 12, 5)
    pool = jnp.asarray(pool, "bfloat16")
    want, rows = selective_state_update(pool[np.array([4, 0, 1])], **given)
    update = jax.jit(lambda i: selective_state_update(pool, **given, state_batch_indices=i))

    out, new = update(np.array([4, -1, 1]))
    assert_allclose(out, want.at[1].set(0), 1e-6)
    assert_array_equal(new, pool.at[4].set(rows[0]).at[1].set(rows[2]))
    for invalid in [2, 2, 1], [5, 70, 1]:
        out, new = update(np.array(invalid))
        assert_allclose(out, want.at[:2].set(np.nan), 1e-6)
        assert_array_equal(new, pool.at[1].set(rows[2]))
        with pytest.raises(ValueError, match="names entry"):
            selective_state_update(pool, **given, state_batch_indices=np.array(invalid))


@pytest.mark.parametrize("name", ["x", "dt", "A", "B", "C", "D", "dt_bias", "initial_states"])
def test_errors_speak_of_these_arguments(name):
    value = (STEPS | WEIGHTS | {"initial_states": INITIAL})[name]
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        scan(**{name: value[None]})


@pytest.mark.parametrize("edges", [None, [0, 30, 20], [0, 41], [0]], ids=str)
def test_wrong_cu_seqlens(edges):
    with pytest.raises(ValueError, match="cu_seqlens"):
        scan(cu_seqlens=edges and np.array(edges), return_varlen_states=True)
