"""How often the tools are wrong on this machine.

python -m benchmarks.verdicts
    In `bench`, one side meets itself 100 times, and 100 times a copy that takes 15% longer.
python -m benchmarks.verdicts pytest [ARGUMENT...]
    One run is saved. Then 10 runs of the same code, and 10 that take 30% longer, are held to 10%.
    The arguments go to pytest: `-k` makes the 21 runs shorter.
"""

import collections
import functools
import subprocess
import sys
import tempfile
import time

from mamba_scan.bench import ROUNDS, Case, device_lock, interleave
from mamba_scan.bench._host import Host, JaxProgram
from mamba_scan.bench._statistics import contrast

_RUN = JaxProgram.run


def run_slowly(program: JaxProgram, calls: int, by: float) -> None:
    start = time.perf_counter()
    _RUN(program, calls)
    end = start + (time.perf_counter() - start) * (1 + by)
    while time.perf_counter() < end:
        pass


def pytest_configure() -> None:
    """As a plugin, this module plants the slowdown."""
    JaxProgram.run = functools.partialmethod(run_slowly, by=0.3)


def of_bench() -> None:
    host = Host()
    host.load(Case(8, 512, 128, 16).work())
    for name in ("before", "itself", "15% slower"):
        host.prepare(name, {})
    planted = host.programs["15% slower"]
    vars(planted)["run"] = functools.partial(run_slowly, planted, by=0.15)
    with device_lock():
        for name in ("itself", "15% slower"):
            sides = {key: lambda key=key: host.sample(key) for key in ("before", name)}
            runs = (contrast(*interleave(sides, ROUNDS).values()) for _ in range(100))
            print(name, dict(collections.Counter(run["verdict"] for run in runs)))


def of_pytest(arguments: list[str]) -> None:
    outcomes: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        pytest = [sys.executable, "-m", "pytest", f"--benchmark-storage={folder}", *arguments]
        if _outcome("saved", [*pytest, "--benchmark-autosave"]) != "passed":
            sys.exit(1)
        compare = [*pytest, "--benchmark-compare", "--benchmark-compare-fail=median:10%"]
        for _ in range(10):
            for name, plugin in (("unchanged", []), ("30% slower", ["-p", __spec__.name])):
                outcomes[f"{name}, {_outcome(name, [*compare, *plugin])}"] += 1
    print(dict(outcomes))


def _outcome(name: str, command: list[str]) -> str:
    """A run that stops for any other reason than a regression has not caught one."""
    start = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    regressions = done.stdout.count("has failed")
    outcome = "failed" if regressions else "broken" if done.returncode else "passed"
    if outcome == "broken":
        print(done.stdout)
    seconds = time.monotonic() - start
    print(f"{name}: {outcome} in {seconds:.0f} s, with {regressions} regressions", flush=True)
    return outcome


if __name__ == "__main__":
    if sys.argv[1:2] == ["pytest"]:
        of_pytest(sys.argv[2:])
    else:
        of_bench()
