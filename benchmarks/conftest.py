import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from benchmarks.saved_code import SavedCode
from mamba_scan.bench import Case, Host, Run, Side, Truth, device_lock
from mamba_scan.core.choice import lowering_platform
from mamba_scan.targets import TARGETS, running_on

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the saved code needs room too

_UNCHECKED = Truth({}, {}, {})
_MAX_TIME = 0.2  # seconds a benchmark; the plugin's 1 would be half of a run


def pytest_itemcollected(item: pytest.Item) -> None:
    if "--benchmark-max-time" not in str(item.config.invocation_params.args):
        item.add_marker(pytest.mark.benchmark(max_time=_MAX_TIME))


@pytest.fixture(autouse=True, scope="session")
def _device_to_ourselves() -> Iterator[None]:
    with device_lock():
        yield


@pytest.fixture(scope="session")
def saved_code(request: Any, _device_to_ourselves: None) -> Iterator[SavedCode | None]:
    """`None` where no second process can use the device, or the runs are not kept in a folder."""
    session, target = request.config._benchmarksession, running_on(lowering_platform())
    if (target and TARGETS[target].exclusive) or not hasattr(session.storage, "path"):
        yield None
        return
    with contextlib.closing(SavedCode(session)) as found:
        yield found
        if request.session.exitstatus != pytest.ExitCode.INTERRUPTED:
            found.confirm()


@pytest.fixture
def measure(benchmark: Any, saved_code: SavedCode | None) -> Callable[[str, Case], None]:
    """Checks a side's results, and then times it. Each call waits for the device."""

    def measure(side: str, case: Case) -> None:
        run = Run(Side.of(side, case.op), case, Host())
        only_judging = saved_code and saved_code.only_judging
        if only_judging and run.side.function is not None:
            pytest.skip("a peer cannot break the limit")
        run.host.load(case.work())
        with ThreadPoolExecutor() as threads:  # the saved code compiles meanwhile
            found = saved_code and threads.submit(saved_code.rivals, benchmark.fullname, run)
            run.prepare(_UNCHECKED)
            rivals = found.result() if found else []
        if not (only_judging and rivals and saved_code.agrees(rivals[0], run)):
            assert not _truth(case).fault(run.outputs, run.floor)

        benchmark.group = f"{case.op} {','.join(map(str, case.shape))} {case.mode} {case.dtype}"
        benchmark.extra_info.update(run.facts, source=saved_code and saved_code.present)
        program = run.host.programs[run.key]
        program.run(2)
        benchmark(program.run, 1)
        for rival in rivals:
            saved_code.race(rival, run)

    return measure


@functools.lru_cache(1)  # the sides of a case follow one another
def _truth(case: Case) -> Truth:
    return Truth.of(case, case.work())
