"""What can be shown of the Pallas kernels with no TPU, beyond the conformance suite."""

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from mamba_scan import TileConfig, TpuTiles, compute_mamba_scan, explain, mamba_step
from mamba_scan.core import call
from mamba_scan.core.arrays import present
from mamba_scan.core.operator import Upstream
from mamba_scan.ops.mamba1.operands import Mode
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.ops.mamba1.tpu import launches
from mamba_scan.targets import tpu
from mamba_scan.tiles import DIRECTIONS, Problem, look_up
from tests.support import cases
from tests.support.emulation import emulated_tpu, imaginary_tpu

pytestmark = pytest.mark.usefixtures("on_cpu")

GENERATIONS = ["TPU v4", "TPU v5 lite", "TPU v5p", "TPU v6 lite"]


@pytest.mark.parametrize(
    ("shape", "groups", "reverse"),
    [((1, 129, 130, 3), (None, None), True), ((2, 170, 256, 3), (2, 1), False)],
    ids=["ragged", "grouped"],
)
def test_several_blocks_each_way(shape, groups, reverse):
    arrays = cases.draw(shape, cases.EVERYTHING, groups=groups)
    with emulated_tpu():
        tiles = {"seq_tile_size": 64, "dim_tile_size": 128}
        cases.assert_conforms(arrays, implementation="pallas", reverse=reverse, **tiles)


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_in_the_tpu_interpreter_with_races_detected_and_memory_poisoned(
    reverse, monkeypatch, capsys
):
    """Below the primitive, which cannot hold that interpreter's callbacks."""
    params = pltpu.InterpretParams(
        detect_races=True, uninitialized_memory="nan", num_cores_or_threads=2
    )
    monkeypatch.setattr(tpu, "INTERPRET", params)
    arrays = cases.draw((1, 65, 130, 3), cases.EVERYTHING, softplus=True)
    mode = Mode(delta_softplus=True, reverse=reverse, final_state=True, checkpoints=True)
    v, _ = call.operands(call.Settings(MAMBA1, mode, None, None), jax.device_put(arrays))
    setting = TpuTiles(64, 128), imaginary_tpu()

    results = jax.block_until_ready(launches.forward(v, mode, *setting))
    dy, dfinal = cases.cotangents(arrays)
    gradients = launches.backward(
        v, Upstream(dy, dfinal, checkpoints=results.checkpoints), mode, *setting
    )
    got = {"d" + name: np.reshape(g, arrays[name].shape) for name, g in present(gradients).items()}
    got |= {"y": results.y, "final_state": results.final_state}
    cases.assert_accurate(got, cases.expected(arrays, delta_softplus=True, reverse=reverse))
    assert "RACE DETECTED" not in capsys.readouterr().out


def lower_for(kind, function, *arguments):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    ):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("kind", "channels", "dtype", "reverse"),
    [
        (GENERATIONS[0], 256, "bfloat16", False),
        (GENERATIONS[1], 60, "float32", True),
        (GENERATIONS[2], 2560, "float16", False),
        (GENERATIONS[3], 2048, "bfloat16", True),
    ],
)
def test_a_gradient_with_every_option_lowers_to_mosaic(kind, channels, dtype, reverse):
    arrays = cases.draw((2, 1001, channels, 12), cases.EVERYTHING, dtype=dtype, groups=(2, 1))
    options = (("implementation", "pallas"), ("delta_softplus", True), ("reverse", reverse))
    text = lower_for(
        kind, lambda *v: cases._with_gradients(*v, options), arrays, *cases.cotangents(arrays)
    )
    assert text.count("@tpu_custom_call") == 2


def test_a_ragged_forward_and_a_step_lower_and_the_default_stays_xla():
    def both(arrays, implementation):
        y, state = compute_mamba_scan(
            **arrays, return_final_state=True, implementation=implementation
        )
        return y, mamba_step(state, **cases.at(arrays, 0), implementation=implementation)

    arrays = cases.draw((2, 5, 1100, 16), dtype="bfloat16")
    assert lower_for("TPU v4", lambda v: both(v, "pallas"), arrays).count("@tpu_custom_call") == 2
    assert "tpu_custom_call" not in lower_for("TPU v4", lambda v: both(v, None), arrays)


@pytest.mark.parametrize(
    ("kind", "most"), list(zip(GENERATIONS, [464, 944, 944, 944], strict=True))
)
def test_tiles_stay_within_vmem_up_to_the_stated_state_size(kind, most):
    for states in range(1, most + 1):
        problem = Problem(8, 4096, 4096, states)
        config, _ = look_up(TpuTiles, imaginary_tpu(kind), problem)
        for direction in DIRECTIONS:
            assert not getattr(config, direction).misfit(imaginary_tpu(kind), direction, problem)


def test_the_tile_keywords_override_and_are_checked():
    arrays = cases.draw((1, 5, 16, 64))
    with emulated_tpu():
        found = explain(**arrays, implementation="pallas", seq_tile_size=50, dim_tile_size=256)
        assert found.config == TileConfig("pallas", TpuTiles(64, 256), TpuTiles(64, 256))
        assert found.source == "argument"
        with pytest.raises(ValueError, match="bytes of VMEM"):
            compute_mamba_scan(
                **arrays, implementation="pallas", seq_tile_size=4096, dim_tile_size=4096
            )
        with pytest.raises(ValueError, match="bytes of VMEM"):
            explain(**arrays, implementation="pallas", seq_tile_size=4096, dim_tile_size=4096)


def test_explain_says_where_only_the_gradient_would_be_refused():
    with emulated_tpu():
        found = explain(**cases.draw((1, 5, 16, 1000)), implementation="pallas")
    assert "not for a gradient" in found.reason
