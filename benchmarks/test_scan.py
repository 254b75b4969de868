"""Ids are SHAPE-MODE-TYPE-SIDE, whatever is installed, so saved runs stay comparable.

`--op` chooses the operators. The shape of any but the default one starts with its name.
"""

import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pytest

from benchmarks import mamba2_peers, peers
from mamba_scan.bench import DEFAULT_OP, Case, operator_named, options_of

Measure = Callable[[str, Case], None]
Rows = Iterator[tuple[str, str, Case]]
"""An id, a side and a case."""


class Plan(NamedTuple):
    shapes: list[tuple[int, ...]]
    """Others are timed on the first two, options on the second, and steps on the last."""
    module: str
    peers: tuple[str, ...]


PLANS = {
    "mamba1": Plan(
        [(1, 16, 64, 16), (8, 1024, 128, 16), (8, 1024, 128, 128), (1, 2048, 1536, 16)],
        "benchmarks.peers",
        peers.NAMES,
    ),
    "mamba2": Plan(
        [(1, 16, 2, 32, 16), (4, 1024, 4, 64, 64), (1, 2048, 24, 64, 128)],
        "benchmarks.mamba2_peers",
        mamba2_peers.NAMES,
    ),
    "conv": Plan(
        [(1, 16, 64, 4), (8, 256, 256, 4), (1, 2048, 1536, 4)],
        "benchmarks.conv_peers",
        ("shifted_multiplies", "grouped_convolution", "jax_linear_attention"),
    ),
}
_PACKAGES = {"jax_linear_attention": "jla"} | {
    name: name for name in ("ejkernel", "mambapy", "mamba_ssm", "transformers")
}


def _prefix(op: str) -> str:
    return "" if op == DEFAULT_OP else f"{op}-"


def _name(case: Case) -> str:
    return f"{_prefix(case.op)}{'x'.join(map(str, case.shape))}-{case.mode}-{case.dtype}"


def _default(op: str, plan: Plan) -> Rows:
    for shape in plan.shapes:
        for mode in ("fwd", "bwd", "fwd_bwd"):
            for dtype in ("float32", "bfloat16"):
                case = Case.of(op, shape, mode, dtype)
                yield _name(case), "default", case


def _others(op: str, plan: Plan) -> Rows:
    for shape in plan.shapes[:2]:
        for case in (Case.of(op, shape, mode) for mode in ("fwd", "fwd_bwd")):
            for name in ("xla", "reference", *plan.peers):
                side = f"{plan.module}:{name}" if name in plan.peers else name
                yield f"{_name(case)}-{name}", side, case


def _option(op: str, plan: Plan) -> Rows:
    for mode in ("fwd", "fwd_bwd"):
        for option in options_of(operator_named(op)):
            case = Case.of(op, plan.shapes[1], mode, options=[option])
            yield f"{_prefix(op)}{mode}-{option}", "default", case


def _step(op: str, plan: Plan) -> Rows:
    for batch in (1, 64):
        case = Case.of(op, (batch, 1, *plan.shapes[-1][2:]), "step")
        yield f"{_prefix(op)}{batch}-default", "default", case
        yield f"{_prefix(op)}{batch}-plain", f"{plan.module}:plain_step", case


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    rows = {"test_default": _default, "test_others": _others, "test_option": _option}
    make = rows.get(metafunc.function.__name__, _step)
    ops = metafunc.config.getoption("op") or [DEFAULT_OP]
    found = (row for op in ops for row in make(op, PLANS[op]))
    metafunc.parametrize(("side", "case"), [pytest.param(*row, id=name) for name, *row in found])


def test_default(measure: Measure, side: str, case: Case) -> None:
    measure(side, case)


def test_others(measure: Measure, side: str, case: Case) -> None:
    if not importlib.util.find_spec(_PACKAGES.get(side.rpartition(":")[2], "jax")):
        pytest.skip("not installed")
    measure(side, case)


def test_option(measure: Measure, side: str, case: Case) -> None:
    measure(side, case)


def test_step(measure: Measure, side: str, case: Case) -> None:
    measure(side, case)
