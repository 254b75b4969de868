"""Where candidates are compiled, checked and timed: in workers, so that each fails alone."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from mamba_scan import TileConfig
from mamba_scan.bench import Case, Host, Truth, Worker, describe, interleave
from mamba_scan.targets import TARGETS
from mamba_scan.tiles import Device, Tiles

HANG_SECONDS = 120.0
_MOST_WORKERS = 8
_HEAT_SAMPLE = 0.005  # seconds


class Track:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.dropped: dict[Tiles, str] = {}
        self.truth: Truth | None = None
        """Of the case of the latest races, where it has been computed."""
        self.exclusive = TARGETS[device.implementation].exclusive
        self.count = 1 if self.exclusive else min(_usable_cpus(), _MOST_WORKERS)
        self.hosts = [self._new_host() for _ in range(self.count)]

    def close(self) -> None:
        for host in self.hosts:
            host.close()

    def host(self, index: int = 0) -> Any:
        """One that works, though it may have lost what it held."""
        if not getattr(self.hosts[index], "alive", True):
            self.hosts[index] = self._new_host()
        return self.hosts[index]

    def enter(
        self, case: Case, configs: dict[Tiles, TileConfig], has_time: Callable[[], bool]
    ) -> list[Tiles]:
        """Compiles candidates in parallel while there is time. Returns those that pass parity."""
        self.configs = configs
        self.places: dict[Tiles, int] = {}
        self.move_to(case)
        waiting = iter(configs)
        threads = concurrent.futures.ThreadPoolExecutor(self.count + 1)
        try:
            truth = threads.submit(Truth.of, case, self.work)
            admit = functools.partial(self._admit, case, waiting, truth.result, has_time)
            list(threads.map(admit, range(self.count)))
            self.truth = truth.result()
        finally:
            list(waiting)  # on Ctrl-C, no thread takes another
            threads.shutdown(wait=False)
        return [tiles for tiles in configs if tiles in self.places]

    def move_to(self, case: Case) -> None:
        """Later races are on this case."""
        self.work = case.work()
        self.truth = None
        self.holding: dict[Any, set[Tiles]] = {}

    def race(self, candidates: list[Tiles], rounds: int) -> dict[Tiles, list[float]]:
        samplers = {tiles: functools.partial(self._sample, tiles) for tiles in candidates}
        return interleave(samplers, rounds, failed=self._drop)

    def _admit(
        self,
        case: Case,
        waiting: Iterator[Tiles],
        truth: Callable[[], Truth],
        has_time: Callable[[], bool],
        index: int,
    ) -> None:
        for tiles in waiting:
            try:
                fault = self.host(index).apply(
                    tiles.waste, self.device, direction_of(case), case.problem
                )
                fault = fault or self._parity_fault(tiles, index, truth)
                if fault:
                    self.dropped[tiles] = fault
                else:
                    self.places[tiles] = index
            except Exception as error:
                self._drop(tiles, error)
            if not has_time():
                return

    def _parity_fault(self, tiles: Tiles, index: int, truth: Callable[[], Truth]) -> str | None:
        got = self._ready(tiles, index).outputs(tiles)  # while the truth is being computed
        return truth().fault(got)

    def _sample(self, tiles: Tiles) -> float:
        return self._ready(tiles, self.places[tiles]).sample(tiles, _HEAT_SAMPLE)

    def _ready(self, tiles: Tiles, index: int) -> Any:
        """The host, with this candidate compiled: again, if another one has killed it since."""
        host = self.host(index)
        if host not in self.holding:
            host.load(self.work)
            self.holding[host] = set()
        if tiles not in self.holding[host]:
            host.prepare(tiles, self.target(tiles))
            self.holding[host].add(tiles)
        return host

    def target(self, tiles: Tiles) -> Any:
        return {"config": self.configs[tiles]}

    def _drop(self, tiles: Tiles, error: Exception) -> None:
        self.dropped[tiles] = describe(error)

    def _new_host(self) -> Any:
        return Host() if self.exclusive else Worker(timeout=HANG_SECONDS)


def direction_of(case: Case) -> str:
    return "forward" if case.mode == "fwd" else "backward"


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
