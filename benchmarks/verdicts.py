"""How often the A/B is wrong on this machine: python -m benchmarks.verdicts

One side meets itself 100 times, and 100 times a copy that is planted with 15% more time.
"""

import collections
import time

from mamba_scan.bench import ROUNDS, Case, device_lock, interleave
from mamba_scan.bench._host import Host, JaxProgram
from mamba_scan.bench._statistics import contrast


def slow_down(program: JaxProgram, by: float) -> None:
    def run(calls: int) -> None:
        start = time.perf_counter()
        JaxProgram.run(program, calls)
        end = start + (time.perf_counter() - start) * (1 + by)
        while time.perf_counter() < end:
            pass

    vars(program)["run"] = run


def main() -> None:
    host = Host()
    host.load(Case(8, 512, 128, 16).work())
    for name in ("before", "itself", "15% slower"):
        host.prepare(name, {})
    planted = host.programs["15% slower"]
    assert isinstance(planted, JaxProgram)
    slow_down(planted, 0.15)
    with device_lock():
        for name in ("itself", "15% slower"):
            sides = {key: lambda key=key: host.sample(key) for key in ("before", name)}
            runs = (contrast(*interleave(sides, ROUNDS).values()) for _ in range(100))
            print(name, dict(collections.Counter(run["verdict"] for run in runs)))


if __name__ == "__main__":
    main()
