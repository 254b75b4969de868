from collections.abc import Callable, Iterator
from typing import Any

import pytest

from mamba_scan.bench import Case, Host, Run, Side, Truth, device_lock


@pytest.fixture(autouse=True, scope="session")
def _device_to_ourselves() -> Iterator[None]:
    with device_lock():
        yield


@pytest.fixture
def measure(benchmark: Any) -> Callable[[str, Case], None]:
    """Checks a side against float64, and then times it. Each call waits for the device."""

    def run(side: str, case: Case) -> None:
        work, entry = case.work(), Run(Side.of(side), case, Host())
        entry.host.load(work)
        entry.prepare(Truth.of(case, work))
        assert entry.facts["correct"], entry.facts["error"]
        benchmark.group = f"{','.join(map(str, case.shape))} {case.mode} {case.dtype}"
        benchmark.extra_info.update(entry.facts)
        program = entry.host.programs[entry.key]
        program.run(2)
        benchmark(program.run, 1)

    return run
