import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mamba_scan import CpuTiles, GpuTiles, TileConfig, compute_mamba_scan, explain, mamba_step
from tests.support import cases, machines, programs

pytestmark = pytest.mark.usefixtures("on_cpu")

ARRAYS = cases.draw((2, 7, 12, 3), cases.EVERYTHING)
CONFIG = TileConfig("numba", CpuTiles(1, 4, 8), CpuTiles(4, 8, 8))


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": ones(12)}, ValueError, r"x has shape \(12,\); expected \[B, L, D\] or \[L, D\]"),
        ({"x": ones(2, 12, 7)}, ValueError, r"is x \[B, D, L\]"),
        ({"a": ones(12, 3)}, ValueError, r"a has shape \(12, 3\).*D = 12.*pass a\.T"),
        (
            {"b": ones(2, 3, 7)},
            ValueError,
            r"b has shape \(2, 3, 7\).*\(2, 7, 3\).*like \[B, S, L\]",
        ),
        ({"c": ones(2, 4, 3, 7)}, ValueError, r"like \[B, G, S, L\]"),
        ({"c": ones(2, 7, 5, 3)}, ValueError, "c has shape.*divides D = 12"),
        ({"b": ones(2, 7, 0, 3)}, ValueError, "b has shape.*divides D = 12"),
        ({"delta": ones(1, 7, 12)}, ValueError, r"delta has shape.*\(2, 7, 12\)"),
        ({"z": ones(2, 12, 7)}, ValueError, "z has shape.*swapped"),
        ({"d": ones(2, 12)}, ValueError, r"d has shape.*\[D\] or \[1, D\]"),
        ({"initial_state": ones(2, 12, 3)}, ValueError, "initial_state has shape.*swapped"),
        ({"mask": ones(7, dtype=bool)}, ValueError, r"mask has shape.*\[B, L\]"),
        ({"a": ones(3, 12, dtype="complex64")}, TypeError, "a has type complex64.*real"),
        ({"x": ones(2, 7, 12, dtype="int32")}, TypeError, "x has type int32; expected float32"),
        ({"segment_ids": ones(2, 7)}, TypeError, "segment_ids has type float32"),
        ({"mask": ones(2, 7)}, TypeError, "mask has type float32"),
        ({"b": None}, TypeError, "b is a NoneType"),
        ({"d": [1.0] * 12}, TypeError, "d is a list"),
        ({"implementation": "cuda"}, ValueError, "implementation is 'cuda'.*'triton'"),
        ({"implementation": "triton"}, ValueError, "'triton' cannot serve.*runs on cuda"),
        ({"implementation": "xla", "config": CONFIG}, ValueError, "tiles for 'numba'"),
        ({"config": CONFIG.forward}, TypeError, "config is a CpuTiles"),
        ({"config": {"states": 2}}, TypeError, "config is a dict"),
        ({"seq_tile_size": 0}, ValueError, "seq_tile_size is 0"),
        ({"dim_tile_size": 1.5}, TypeError, "dim_tile_size is 1.5"),
        ({"reverse": jnp.array(True)}, TypeError, "reverse is a.*expected bools.*static"),
        ({"sequence_axis": "time"}, ValueError, "sequence_axis is 'time'.*shard_map"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        compute_mamba_scan(**ARRAYS | change)


def test_errors_of_a_step_speak_of_its_own_arguments():
    arrays = cases.at(cases.draw((2, 7, 12, 3)), 0)
    with pytest.raises(ValueError, match=r"^state has shape \(2, 12, 3\).*swapped"):
        mamba_step(ones(2, 12, 3), **arrays)
    with pytest.raises(ValueError, match=r"b has shape \(2, 4\); expected \[B, S\]"):
        mamba_step(ones(2, 3, 12), **arrays | {"b": ones(2, 4)})


def test_other_spellings_of_the_same_call():
    respelled = {
        "x": np.asfortranarray(ARRAYS["x"]),
        "b": np.repeat(ARRAYS["b"], 2, 1)[:, ::2],
        "a": ARRAYS["a"].astype("float64"),
        "d": ARRAYS["d"][None],
        "delta_bias": ARRAYS["delta_bias"][None],
        "mask": ARRAYS["mask"].astype("int64"),
    }
    got = compute_mamba_scan(**ARRAYS | respelled, seq_tile_size=64, dim_tile_size=128)
    np.testing.assert_array_equal(got, compute_mamba_scan(**ARRAYS))


def test_ids_that_differ_only_above_32_bits():
    ids = np.broadcast_to(np.arange(7) // 3, (2, 7))
    got, want = (compute_mamba_scan(**ARRAYS | {"segment_ids": v}) for v in (ids << 32, ids))
    np.testing.assert_array_equal(got, want)


def test_float64_is_computed_in_float64_by_xla():
    with jax.enable_x64():
        arrays = cases.draw((2, 40, 12, 3), cases.EVERYTHING)
        arrays["x"] = arrays["x"].astype("float64")
        got, want = cases.run(arrays), cases.expected(arrays)
        assert explain(**arrays).implementation == "xla"
        with pytest.raises(ValueError, match="x is float64"):
            compute_mamba_scan(**arrays, implementation="numba")
    for name in ("y", "final_state", "dx"):
        assert got[name].dtype == np.float64
        assert cases.error(got[name], want[name]) < 1e-13
    assert got["da"].dtype == np.float32


def test_float32_stays_on_the_kernels_when_64_bits_are_enabled():
    with jax.enable_x64():
        cases.assert_conforms(ARRAYS | {"a": ARRAYS["a"].astype("float64")}, implementation="numba")


def test_explain():
    abstract = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), ARRAYS)
    found = explain(**abstract, reverse=True)
    assert (found.implementation, found.config.implementation) == ("numba", "numba")
    assert found.source in ("measured", "modelled")
    assert str(found.config.backward) in str(found)
    given = explain(**ARRAYS, config=CONFIG, device=jax.devices("cpu")[0])
    assert (given.config, given.source) == (CONFIG, "argument")
    for other in explain(**ARRAYS, device="tpu"), explain(**ARRAYS, implementation="xla"):
        assert (other.implementation, other.config, other.source) == ("xla", None, None)
    with pytest.raises(ValueError, match="slots needs a pool"):
        explain(**cases.draw((2, 7, 12, 3)), slots=ones(2, 7, dtype="int32"))
    with pytest.raises(TypeError, match="revers"):
        explain(**ARRAYS, revers=True)


def test_calls_too_thin_for_the_kernels_go_to_xla():
    rows = cases.draw((600, 2, 3, 1), cases.EVERYTHING)
    assert explain(**rows).implementation == "xla"
    assert explain(**rows, implementation="numba").implementation == "numba"
    assert explain(**cases.draw((600, 2, 3, 2))).implementation == "numba"
    cases.assert_conforms(rows)
    for shape, wanted in {(1, 1, 64): "xla", (9, 1, 64): "numba", (1, 99, 3): "xla"}.items():
        assert explain(ones(*shape), ones(4, shape[2]), op="conv").implementation == wanted


@pytest.mark.parametrize("device", ["H100", "sm_90", "CPU", "", 0])
def test_explain_refuses_what_is_no_platform(device):
    with pytest.raises(ValueError, match=r"device is .*'cpu', 'cuda', 'rocm', 'tpu', 'gpu'"):
        explain(**ARRAYS, device=device)


def test_a_traced_flag_to_a_step_is_named():
    step = jax.jit(mamba_step)
    with pytest.raises(TypeError, match=r"^delta_softplus is a.*static"):
        step(ones(2, 3, 12), **cases.at(cases.draw((2, 1, 12, 3)), 0), delta_softplus=True)


def test_a_config_reaches_the_kernel():
    def lowered(config):
        return jax.jit(lambda v: compute_mamba_scan(**v, config=config)).lower(ARRAYS).as_text()

    assert lowered(CONFIG) != lowered(None) == lowered(explain(**ARRAYS).config)


def test_configs_are_frozen_and_checked():
    with pytest.raises(dataclasses.FrozenInstanceError):
        CONFIG.forward = CONFIG.backward
    for make, error, message in [
        (lambda: TileConfig("xla", CONFIG.forward, CONFIG.forward), ValueError, "with tiles"),
        (lambda: TileConfig("triton", CONFIG.forward, CONFIG.forward), TypeError, "GpuTiles"),
        (lambda: CpuTiles(3, 8, 8), ValueError, "states is 3; expected a power of two"),
        (lambda: CpuTiles(2, 16, 8), ValueError, "task_channels is 8; expected 16 to"),
        (lambda: CpuTiles(2.0, 8, 8), TypeError, "expected an int"),
        (lambda: GpuTiles(16, 16, 4, 2, 64), ValueError, "steps is 64"),
        (lambda: GpuTiles(16, 4, 4, 2, 8), ValueError, "8 threads"),
        (lambda: GpuTiles(64, 16, 8, 1, 4), ValueError, "needs 8 steps"),
        (lambda: GpuTiles(64, 256, 16, 8, 32), ValueError, "unrolls 4096"),
    ]:
        with pytest.raises(error, match=message):
            make()


@pytest.mark.parametrize("length", [256, 384, 1000])
@pytest.mark.parametrize("name", ["numba", "xla"])
def test_memory(name, length):
    shape = batch, length, channels, states = 2, length, 256, 16
    arrays = cases.draw(shape)

    def scan(arrays):
        return compute_mamba_scan(**arrays, implementation=name)

    residuals = jax.eval_shape(lambda v: jax.vjp(scan, v)[1], arrays)
    kept = sum(leaf.size for leaf in jax.tree.leaves(residuals))
    inputs = sum(value.size for value in arrays.values())
    assert kept - inputs <= batch * length // 32 * states * channels

    backward = jax.jit(lambda pull_back, dy: pull_back(dy)).lower(residuals, arrays["x"]).compile()
    assert backward.memory_analysis().temp_size_in_bytes < 4 * np.prod(shape) / 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numba", "xla"])
def test_ten_times_the_length_takes_at_most_eleven_times_the_memory(name):
    def needed(length):
        gradient = jax.grad(lambda v: compute_mamba_scan(**v, implementation=name).sum())
        arrays = cases.draw((2, length, 64, 16))
        memory = jax.jit(gradient).lower(arrays).compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    assert needed(5120) <= 11 * needed(512)


def test_options_write_no_extra_array():
    arrays = cases.draw((2, 1024, 256, 16), cases.EVERYTHING, groups=(2, 2))
    options = {"delta_softplus": True, "reverse": True}
    forward = jax.jit(lambda v: compute_mamba_scan(**v, **options)).lower(arrays).compile()
    assert forward.memory_analysis().temp_size_in_bytes < arrays["x"].nbytes / 20


def test_a_step_updates_a_donated_state_in_place():
    arrays, state = cases.at(cases.draw((4, 1, 64, 16)), 0), jnp.ones((4, 16, 64))
    step = jax.jit(lambda state, v: mamba_step(state, **v), donate_argnums=0)
    program = step.lower(state, arrays).compile()
    assert programs.kernels(program) == ["step"]
    assert "copy(" not in program.as_text()

    _, want = mamba_step(state, **arrays)
    np.testing.assert_array_equal(state, 1)
    address = state.unsafe_buffer_pointer()
    _, got = step(state, arrays)
    assert got.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(got, want)


def test_a_step_has_gradients():
    arrays = cases.draw((2, 1, 12, 3), ("d", "z", "initial_state"))
    (dy, dfinal), now = cases.cotangents(arrays), cases.at(arrays, 0)
    _, pull_back = jax.vjp(lambda state, v: mamba_step(state, **v), now.pop("initial_state"), now)
    dstate, gradients = pull_back((dy[:, 0], dfinal))
    got = {"dinitial_state": dstate, "dx": gradients["x"][:, None], "da": gradients["a"]}
    cases.assert_accurate(got, cases.expected(arrays))


def test_back_ends_are_imported_only_when_used():
    source = "import sys, mamba_scan; print(*{'numba', 'llvmlite', 'triton'} & set(sys.modules))"
    assert machines.run_python(source) == ""
