"""Ids are SHAPE-MODE-TYPE-SIDE, whatever is installed, so saved runs stay comparable."""

from collections.abc import Callable

import pytest

from benchmarks import peers
from mamba_scan.bench import Case, operator_named, options_of

Measure = Callable[[str, Case], None]

SHAPES = ["1x16x64x16", "8x1024x128x16", "8x1024x128x128", "1x2048x1536x16"]
MIDDLE = (8, 1024, 128, 16)


def case(shape: str, mode: str, dtype: str) -> Case:
    batch, length, channels, states = map(int, shape.split("x"))
    return Case(batch, length, channels, states, mode, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", ["fwd", "bwd", "fwd_bwd"])
@pytest.mark.parametrize("shape", SHAPES)
def test_default(measure: Measure, shape: str, mode: str, dtype: str) -> None:
    measure("default", case(shape, mode, dtype))


@pytest.mark.parametrize("side", ["xla", "reference", *peers.NAMES])
@pytest.mark.parametrize("dtype", ["float32"])
@pytest.mark.parametrize("mode", ["fwd", "fwd_bwd"])
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_others(measure: Measure, shape: str, mode: str, dtype: str, side: str) -> None:
    if side in peers.NAMES and side not in peers.installed():
        pytest.skip("not installed")
    measure(f"benchmarks.peers:{side}" if side in peers.NAMES else side, case(shape, mode, dtype))


@pytest.mark.parametrize("option", options_of(operator_named("mamba1")))
@pytest.mark.parametrize("mode", ["fwd", "fwd_bwd"])
def test_option(measure: Measure, mode: str, option: str) -> None:
    measure("default", Case(*MIDDLE, mode, options=(option,)))


@pytest.mark.parametrize(
    "side", ["default", "benchmarks.peers:plain_step"], ids=["default", "plain"]
)
@pytest.mark.parametrize("batch", [1, 64])
def test_step(measure: Measure, batch: int, side: str) -> None:
    measure(side, Case(batch, 1, 1536, 16, "step"))
