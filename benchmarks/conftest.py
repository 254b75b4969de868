import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from benchmarks.saved_code import SavedCode
from mamba_scan.bench import Case, Host, Run, Side, Truth, device_lock
from mamba_scan.core.choice import lowering_platform
from mamba_scan.targets import TARGETS, running_on

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the saved code needs room too


@pytest.fixture(autouse=True, scope="session")
def _device_to_ourselves() -> Iterator[None]:
    with device_lock():
        yield


@pytest.fixture(scope="session")
def saved_code(pytestconfig: Any) -> Iterator[SavedCode | None]:
    """`None` where no second process can use the device, or the runs are not kept in a folder."""
    session, target = pytestconfig._benchmarksession, running_on(lowering_platform())
    if (target and TARGETS[target].exclusive) or not hasattr(session.storage, "path"):
        yield None
        return
    with contextlib.closing(SavedCode(session)) as found:
        yield found


@pytest.fixture
def measure(benchmark: Any, saved_code: SavedCode | None) -> Callable[[str, Case], None]:
    """Checks a side against float64, and then times it. Each call waits for the device."""

    def run(side: str, case: Case) -> None:
        work, entry = case.work(), Run(Side.of(side, case.op), case, Host())
        entry.host.load(work)
        entry.prepare(Truth.of(case, work))
        assert entry.facts["correct"], entry.facts["error"]
        benchmark.group = f"{case.op} {','.join(map(str, case.shape))} {case.mode} {case.dtype}"
        benchmark.extra_info.update(entry.facts, source=saved_code and saved_code.present)
        program = entry.host.programs[entry.key]
        program.run(2)
        benchmark(program.run, 1)
        if saved_code:
            saved_code.race(benchmark.fullname, entry)

    return run
