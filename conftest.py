"""A bare `pytest` runs the tests. Asked to save or compare timings, it runs the benchmarks."""

import jax
import pytest

from mamba_scan.ops import OPERATORS

_TIMING = ("benchmark_compare", "benchmark_autosave", "benchmark_save", "benchmark_only")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--op", action="append", choices=OPERATORS, help="to benchmark; repeatable")


def pytest_configure(config: pytest.Config) -> None:
    bare = config.args_source != pytest.Config.ArgsSource.ARGS
    if bare and any(config.getoption(name, None) for name in _TIMING):
        config.args = [str(config.rootpath / "benchmarks")]
    if not any("benchmarks" in argument for argument in config.args):
        jax.config.update("jax_num_cpu_devices", 4)  # for the sharding tests
