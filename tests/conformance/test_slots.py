"""Slots, for every operator and back end."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from mamba_scan.ops import OPERATORS
from tests.support import cases, programs
from tests.support.pools import (
    ENTRIES,
    assert_conforms,
    at,
    by_step,
    chunk_edges,
    chunk_of,
    draw,
    expected,
    scan,
    separately,
    solve,
    starting_at,
    step,
)
from tests.support.transforms import assert_close, twice

slow = pytest.mark.slow


@pytest.fixture(params=OPERATORS)
def op(request):
    return OPERATORS[request.param]


def on(*names, quick=("numba",)):
    def marks(name):
        return [slow] * (name not in quick) + [pytest.mark.gpu] * (name == "triton")

    choices = [pytest.param(name, marks=marks(name)) for name in names]
    return pytest.mark.parametrize("implementation", choices, indirect=True)


everywhere = on("numba", "xla", "triton")


def single_tokens(length, k):
    return starting_at(length, (1, 2, 3, length - 2, length - 1), (), (5, 6, length - 6))


def padding(length, k):
    """Before, inside and between sequences, for a whole chunk, and for a whole row."""
    slots = starting_at(length, (9, 2 * k + 5), (), (k + 3,))
    slots[0, :4] = slots[0, k - 2 : 2 * k + 2] = slots[1] = slots[2, k - 3 : k + 3] = -1
    slots[2, 7:9] = slots[2, -4:] = -ENTRIES
    return slots


@everywhere
@pytest.mark.parametrize("pattern", [chunk_edges, single_tokens, padding])
def test_each_sequence_runs_from_and_to_its_entry(op, implementation, pattern):
    arrays, switches = draw(op)
    slots = pattern(arrays["x"].shape[1], chunk_of(op))
    assert_conforms(op, switches, implementation, arrays, slots)


@on("numba", "xla", "triton", "reference", quick=())
def test_in_reverse_with_16_bits_and_no_options(op, implementation):
    arrays, _ = draw(op, options=(), dtype="bfloat16")
    length, k, switches = arrays["x"].shape[1], chunk_of(op), (("reverse", True),)
    slots = starting_at(length, (k - 1, k, k + 1), (2 * k,), (5, 6))
    slots[1, k - 2 : k + 2] = slots[2, -3:] = -1
    got = solve(scan, op, switches, implementation, arrays, slots)
    for name, value in expected(op, switches, arrays, slots).items():
        assert cases.error(got[name], value) < 4 * float(jnp.finfo("bfloat16").eps), name


@everywhere
def test_a_nan_in_the_pool_harms_only_its_sequence(op, implementation):
    arrays, switches = draw(op)
    slots = chunk_edges(arrays["x"].shape[1], chunk_of(op))
    clean = jax.device_get(solve(scan, op, switches, implementation, arrays, slots))
    harmed = [slots[0, 0], slots[1, chunk_of(op)], 0, *np.setdiff1d(np.arange(ENTRIES), slots)]
    arrays["initial_state"][harmed] = np.nan
    got = jax.device_get(solve(scan, op, switches, implementation, arrays, slots))
    assert np.isnan(got["y"][0, 0]).all()
    spared_steps, spared_entries = ~np.isin(slots, harmed), np.setdiff1d(slots, harmed)
    for name in ("y", *("d" + name for name in by_step(arrays))):
        np.testing.assert_array_equal(got[name][spared_steps], clean[name][spared_steps], name)
    for name in ("final_state", "dinitial_state"):
        np.testing.assert_array_equal(got[name][spared_entries], clean[name][spared_entries], name)


@everywhere
def test_traced_invalid_sequences_get_nan_and_change_nothing(op, implementation):
    arrays, switches = draw(op)
    slots = starting_at(arrays["x"].shape[1], (10, 20, 30), (40,), (50, 60))
    slots[0, 20:30], slots[1, 40:], slots[2, :50] = slots[0, 0], slots[2, -1], ENTRIES
    invalid = np.isin(slots, (slots[0, 0], slots[2, -1], ENTRIES))
    got = jax.tree.map(np.array, solve(scan, op, switches, implementation, arrays, slots))
    assert np.isnan(got["y"][invalid]).all()
    got["y"][invalid] = 0
    cases.assert_accurate(got, expected(op, switches, arrays, np.where(invalid, -1, slots)))


@everywhere
def test_a_stream_cut_anywhere_equals_one_call(op, implementation):
    arrays, switches = draw(op)
    length, k = arrays["x"].shape[1], chunk_of(op)
    slots = starting_at(length, (k, k + 9), (2,), (k + 1,))
    outputs, pool = [], arrays["initial_state"]
    for first, stop in itertools.pairwise((0, 2, k + 9, length)):
        # Padding gives each piece the same shape, and so one compile.
        piece = np.where((first <= np.arange(length)) & (np.arange(length) < stop), slots, -1)
        got = solve(scan, op, switches, implementation, arrays | {"initial_state": pool}, piece)
        outputs, pool = [*outputs, got["y"]], np.asarray(got["final_state"])
    got = {"y": sum(outputs), "final_state": pool}
    cases.assert_accurate(got, expected(op, switches, arrays, slots))


@everywhere
def test_steps_advance_the_entries_that_they_name(op, implementation):
    arrays, switches = draw(op)
    slots = np.full(arrays["x"].shape[:2], -1, "int32")
    slots[:, :3] = [[23, 23, 23], [0, -1, 0], [-1, 5, 7]]
    advance = jax.jit(functools.partial(step, op, switches, implementation))
    y, pool = np.zeros_like(arrays["x"]), arrays["initial_state"]
    for t in range(3):
        y[:, t], pool = advance(at_time(arrays, t, pool), slots[:, t])
    cases.assert_accurate({"y": y, "final_state": pool}, expected(op, switches, arrays, slots))

    for wrong in ([4, 2, 4], [ENTRIES, 2, 2**31 - 1]):
        y, after = advance(at_time(arrays, 0, pool), np.int32(wrong))
        assert np.isnan(y[::2]).all()
        assert np.isfinite(y[1]).all()
        assert np.unique(np.nonzero(after != pool)[0]).tolist() == [2]


def at_time(arrays, t, pool):
    return at(arrays, slice(None), t) | {"initial_state": pool}


UNIT = {
    "mamba1": lambda x: {"x": x[..., None], "a": np.full((1, 1), -np.log(2), "float32")},
    "mamba2": lambda x: {"x": x[..., None, None], "a": np.full(1, -np.log(2), "float32")},
}


def unit(op, x, pool):
    """Each step halves the state and adds `x`."""
    if op.name not in UNIT:
        pytest.skip("it has no decay")
    arrays = UNIT[op.name](x := np.float32(x))
    ones = dict.fromkeys(("b", "c", "delta"), np.ones((*x.shape, 1), "float32"))
    shape = (-1, *[1] * len(op.axes["initial_state"]))
    return arrays | ones | {"initial_state": np.float32(pool).reshape(shape)}


@on("numba", "xla", "triton", quick=())
def test_known_faults(op, implementation):
    arrays = unit(op, range(1, 8), [0, 4, 8])
    y, pool = scan(op, (), implementation, arrays, np.array([0, 0, 0, 1, 1, 1, 2]))
    np.testing.assert_allclose(y.ravel(), [1, 2.5, 4.25, 6, 8, 10, 11], 1e-5)
    np.testing.assert_allclose(pool.ravel(), [4.25, 10, 11], 1e-5)
    y, pool = step(op, (), implementation, unit(op, [1, 9, 9], [2, 4, 8]), np.array([1, -1, -1]))
    np.testing.assert_allclose(y.ravel(), [3, 0, 0], 1e-5)
    np.testing.assert_allclose(pool.ravel(), [2, 3, 8], 1e-5)


def small(op, rows=2):
    arrays, switches = draw(op, 7, (), rows=rows)
    slots = starting_at(7, *[(2, 3), (5,), (), (1,)][:rows])
    slots[1, 1] = -1
    return jax.tree.map(jnp.asarray, arrays), switches, slots


def grad(f):
    return jax.grad(lambda arrays, slots: sum(jnp.sin(v).sum() for v in f(arrays, slots)))


def jvp(f):
    return lambda arrays, slots: jax.jvp(functools.partial(f, slots=slots), (arrays,), (arrays,))


def over_slots(f):
    return lambda arrays, slots: jax.vmap(f, (None, 0))(arrays, jnp.stack([slots, slots[::-1]]))


def grad_of_vmap(f):
    return grad(lambda arrays, slots: jax.vmap(f, (0, None))(jax.tree.map(twice, arrays), slots))


def second_derivative(f):
    def of_pool(arrays, slots):
        def gradient(pool):
            return grad(f)(arrays | {"initial_state": pool}, slots)["initial_state"]

        return jax.grad(lambda pool: jnp.sin(gradient(pool)).sum())(arrays["initial_state"])

    return of_pool


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    "transform",
    [over_slots, *(pytest.param(t, marks=slow) for t in (jvp, grad_of_vmap, second_derivative))],
)
def test_transformations(op, transform):
    arrays, switches, slots = small(op)
    got, want = (
        jax.jit(transform(functools.partial(function, op, switches, chosen)))(arrays, slots)
        for function, chosen in ((scan, None), (separately, "reference"))
    )
    assert_close(got, want)


@slow
@pytest.mark.usefixtures("on_cpu")
def test_a_step_has_gradients(op):
    arrays, switches, _ = small(op)
    slots = np.int32([5, 2])

    def one_step(function, arrays, slots):
        if function is step:
            return step(op, switches, None, at(arrays, slice(None), 0), slots)
        return scan(op, switches, None, at(arrays, slice(None), slice(1)), slots[:, None])

    got, want = (jax.jit(grad(functools.partial(one_step, f)))(arrays, slots) for f in (step, scan))
    assert_close(got, want)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("kind", "rows"), [(AxisType.Auto, None), pytest.param(AxisType.Explicit, "rows", marks=slow)]
)
def test_each_device_keeps_its_own_channels_of_the_pool(op, kind, rows):
    arrays, switches, slots = small(op)
    run = functools.partial(scan, op, switches, None)
    mesh = jax.make_mesh((2, 2), ("rows", "channels"), (kind, kind), devices=jax.devices("cpu"))
    channels = [None] * (1 + op.axes["initial_state"].index("d")) + ["channels"]
    specs = {"x": (rows, None, "channels"), "initial_state": channels}

    def placed(value, spec):
        return jax.device_put(value, NamedSharding(mesh, jax.P(*spec)))

    given = {name: placed(v, specs.get(name, ())) for name, v in arrays.items()}
    given = given, placed(slots, (rows,))
    program = jax.jit(run).lower(*given).compile()
    y, pool = program(*given)
    assert_close((y, pool), jax.jit(run)(arrays, slots))
    assert pool.sharding.is_equivalent_to(given[0]["initial_state"].sharding, pool.ndim)
    assert rows or not programs.collectives(program)
    if rows:
        want = jax.jit(grad(run))(arrays, slots)
        with jax.set_mesh(mesh):
            assert_close(jax.jit(grad(run))(*given), want)


@slow
@pytest.mark.usefixtures("on_cpu")
def test_under_shard_map_each_device_has_a_pool_of_its_own(op):
    arrays, switches, slots = small(op)
    slots = np.stack([slots[0], slots[0]])
    run = functools.partial(scan, op, switches, None)
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    split, pool = jax.P("rows"), arrays["initial_state"]
    arrays["initial_state"] = jnp.concatenate([pool, -pool])
    specs = {n: split if n in (*by_step(arrays), "initial_state") else jax.P() for n in arrays}
    local = jax.shard_map(run, mesh=mesh, in_specs=(specs, split), out_specs=split)
    whole = slots + np.int32([[0], [ENTRIES]])
    assert_close(jax.jit(grad(local))(arrays, slots), jax.jit(grad(run))(arrays, whole))


@pytest.mark.usefixtures("on_cpu")
def test_a_mask_hides_steps_whatever_their_slots(op):
    arrays, switches, slots = small(op)
    hidden = np.where(slots < 0, 1 << 40, slots.astype("int64"))
    got = scan(op, switches, None, arrays | {"mask": slots >= 0}, hidden)
    assert_close(got, scan(op, switches, None, arrays, slots))


@pytest.mark.usefixtures("on_cpu")
def test_many_rows_find_their_duplicates_too(op):
    arrays, switches = draw(op, 1, (), rows=300)
    slots = np.full(300, -1, "int8")
    slots[[0, 100, 200, 299]] = 3, 4, 100, 3
    run = jax.jit(functools.partial(step, op, switches, None))
    y, pool = run(at(arrays, slice(None), 0), slots)
    assert np.unique(np.isnan(y).nonzero()[0]).tolist() == [0, 200, 299]
    assert np.unique(np.nonzero(pool != arrays["initial_state"])[0]).tolist() == [4]


@pytest.mark.usefixtures("on_cpu")
def test_an_empty_pool_serves_only_padding(op):
    arrays, switches, slots = small(op)
    arrays["initial_state"] = arrays["initial_state"][:0]
    y, pool = jax.jit(functools.partial(scan, op, switches, None))(arrays, slots)
    assert len(pool) == 0
    assert np.isnan(y[slots >= 0]).all()
    assert not y[slots < 0].any()


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([[0] * 7, [ENTRIES] * 7], f"entry {ENTRIES}, and the pool has {ENTRIES}"),
        ([[0] * 7, [1 << 32] * 7], "entry 4294967296"),
        ([[0] * 7, [0] * 7], "entry 0 in two sequences"),
        ([[0] * 7, [1, 1, 2, -1, 1, 1, 1]], "entry 1 in two sequences"),
        ([0] * 7, r"slots has shape \(7,\); expected \[B, L\]"),
    ],
)
def test_known_invalid_slots_are_refused(op, slots, message):
    arrays, switches, _ = small(op)
    with pytest.raises(ValueError, match=message):
        scan(op, switches, None, arrays, np.array(slots))


def test_other_refusals(op):
    arrays, switches, slots = small(op)
    pool = arrays["initial_state"]
    for change, message in [
        ({"segment_ids": slots}, "cannot be combined"),
        ({"sequence_axis": "time"}, "cannot be combined"),
        ({"initial_state": None}, "needs a pool"),
        ({"initial_state": pool[..., 1:]}, r"expected a pool \[N"),
    ]:
        with pytest.raises(ValueError, match=message):
            scan(op, switches, None, arrays | change, slots)
    with pytest.raises(TypeError, match="slots has type float32"):
        scan(op, switches, None, arrays, np.float32(slots))
    with pytest.raises(ValueError, match="entry 3 in two sequences"):
        step(op, switches, None, at(arrays, slice(None), 0), jnp.array([3, 3]))
    if op.name in UNIT:
        with pytest.raises(TypeError, match="expected float32"):
            scan(op, switches, None, arrays | {"initial_state": pool.astype("bfloat16")}, slots)


@on("pallas", quick=("pallas",))
def test_pallas_refuses_slots_by_name(implementation):
    arrays, switches, slots = small(op := OPERATORS["mamba1"])
    with pytest.raises(ValueError, match=r"'pallas'.*does not take slots"):
        scan(op, switches, implementation, arrays, slots)
