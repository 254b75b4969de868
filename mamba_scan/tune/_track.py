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
_SAMPLE = 0.005  # seconds


class Track:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.exclusive = TARGETS[device.implementation].exclusive
        self.width = 1 if self.exclusive else min(_usable_cpus(), _MOST_WORKERS)
        self.hosts = [self._new_host() for _ in range(self.width)]
        self.threads = concurrent.futures.ThreadPoolExecutor(self.width + 1)
        self.dropped: dict[Tiles, str] = {}
        """Why each candidate that is out is out."""

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for host in self.hosts:
            host.close()

    def host(self, index: int = 0) -> Any:
        """One that works, though it may have lost what it held."""
        if not getattr(self.hosts[index], "alive", True):
            self.hosts[index] = self._new_host()
        return self.hosts[index]

    def start(self, case: Case, present: TileConfig) -> None:
        """From now on, candidates run on this case, in place of their half of `present`."""
        self.dropped = {}
        self.case, self.present, self.work = case, present, case.work()
        self.places: dict[Tiles, int] = {}
        self.holding: dict[Any, set[Tiles]] = {}
        self.truth = self.threads.submit(Truth.of, case, self.work)

    def compile(self, wave: list[Tiles], check: bool = False) -> list[Tiles]:
        """In parallel. Returns those that compile and, with `check`, that match float64."""
        waiting = iter(wave)
        try:
            list(self.threads.map(functools.partial(self._take, waiting, check), range(self.width)))
        finally:
            list(waiting)  # on Ctrl-C, no thread takes another
        self.truth.result()  # or it would disturb the timing
        return [tiles for tiles in wave if tiles not in self.dropped]

    def race(self, wave: list[Tiles], rounds: int) -> dict[Tiles, list[float]]:
        samplers = {tiles: functools.partial(self._sample, tiles) for tiles in wave}
        return interleave(samplers, rounds, failed=self._drop)

    def is_right(self, tiles: Tiles) -> bool:
        """Whether these tiles, which `compile` has seen, have the stated accuracy."""
        return self._passes(tiles, lambda: self.truth.result().fault(self._outputs(tiles)))

    def target(self, tiles: Tiles) -> Any:
        return {"config": self.present.with_part(direction_of(self.case), tiles)}

    def _take(self, waiting: Iterator[Tiles], check: bool, index: int) -> None:
        for tiles in waiting:
            self.places[tiles] = index
            if self._passes(tiles, functools.partial(self._build, tiles)) and check:
                self.is_right(tiles)

    def _build(self, tiles: Tiles) -> str | None:
        call = self.device, direction_of(self.case), self.case.problem
        if not (waste := self.host(self.places[tiles]).apply(tiles.waste, *call)):
            self._ready(tiles)
        return waste

    def _outputs(self, tiles: Tiles) -> Any:
        return self._ready(tiles).outputs(tiles)

    def _sample(self, tiles: Tiles) -> float:
        return self._ready(tiles).sample(tiles, _SAMPLE)

    def _ready(self, tiles: Tiles) -> Any:
        """Its host, with this candidate compiled: again, if another one has killed it since."""
        host = self.host(self.places[tiles])
        if host not in self.holding:
            host.load(self.work)
            self.holding[host] = set()
        if tiles not in self.holding[host]:
            host.prepare(tiles, self.target(tiles))
            self.holding[host].add(tiles)
        return host

    def _passes(self, tiles: Tiles, find_fault: Callable[[], str | None]) -> bool:
        try:
            if tiles not in self.dropped and (fault := find_fault()):
                self.dropped[tiles] = fault
        except Exception as error:
            self._drop(tiles, error)
        return tiles not in self.dropped

    def _drop(self, tiles: Tiles, error: Exception) -> None:
        self.dropped[tiles] = describe(error)

    def _new_host(self) -> Any:
        return Host() if self.exclusive else Worker(timeout=HANG_SECONDS)


def direction_of(case: Case) -> str:
    return "forward" if case.mode == "fwd" else "backward"


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
