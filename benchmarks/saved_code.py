"""Makes `--benchmark-compare-fail` hold on a machine whose speed changes from run to run.

A saved run keeps a copy of the package. A later run times that copy in turn with the present code,
and the limit applies to their ratio, instead of to two times that were taken hours apart.
"""

import functools
import hashlib
import shutil
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import mamba_scan
from mamba_scan.bench import Case, Host, Run, Truth, Worker, interleave

_PACKAGE = Path(mamba_scan.__file__).parent
_ATTEMPTS = 3
_LEAD, _MOST_ROUNDS = 6, 60
_SAMPLE = 0.01  # seconds


class Rival(NamedTuple):
    """One benchmark of one saved run."""

    name: str
    path: str
    source: str
    stats: dict[str, Any]


class SavedCode:
    """It stands in for pytest-benchmark's checks, and so has their method `fails`."""

    def __init__(self, session: Any) -> None:
        self.session, self.checks = session, session.compare_fail or []
        self.folder = Path(session.storage.path) / "sources"
        self.saving = bool(session.save or session.autosave)
        self.only_judging = bool(self.checks) and not (self.saving or session.json)
        self.workers: dict[str, Worker] = {}
        self.suspects: list[tuple[Rival, Case, Any]] = []
        self.failures: dict[tuple[str, str], str | None] = {}
        """By benchmark and saved run. Any that is not here goes by the saved times."""
        if self.checks:
            session.compare_fail = [self]

    @functools.cached_property
    def present(self) -> str:
        """The name of the present code's copy, which is made if this run is being saved."""
        files = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".json"))
        name = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
        if self.saving:
            leave, copy = shutil.ignore_patterns("__pycache__"), self.folder / name / _PACKAGE.name
            shutil.copytree(_PACKAGE, copy, ignore=leave, dirs_exist_ok=True)
        return name

    def rivals(self, name: str, run: Run) -> list[Rival]:
        """Compiles the code of each saved run that holds the benchmark `name`."""
        found = []
        for path, benchmarks in self.session.compared_mapping.items() if self.checks else ():
            saved = benchmarks.get(name, {})
            source = saved.get("extra_info", {}).get("source")
            if run.side.function is not None:  # a peer's time says nothing of our code
                self.failures[name, str(path)] = None
            elif source and (self.folder / source).is_dir():
                self.failures[name, str(path)] = None
                found.append(Rival(name, str(path), source, saved["stats"]))
                _prepare(self._worker(source), run.host.work, run.side.target(run.case))
        return found

    def agrees(self, rival: Rival, run: Run) -> bool:
        """Whether `run` gave the results of the saved code, which matched float64 when saved."""
        theirs = self.workers[rival.source].outputs(0)
        arrays = {name: value.astype("float64") for name, value in theirs.items()}
        types = {name: value.dtype for name, value in theirs.items()}
        return not Truth(arrays, types, dict.fromkeys(theirs, 0)).fault(run.outputs, run.floor)

    def race(self, rival: Rival, run: Run) -> None:
        if self._slowdown(rival, run.host):
            self.suspects.append((rival, run.case, run.side.target(run.case)))

    def confirm(self) -> None:
        """Where buffers and threads happen to lie can cost 10%, and so can a busy spell.

        So a failure must come again: later, with new buffers, and against a new process.
        """
        for attempt in range(2, _ATTEMPTS + 1):
            self.close()
            suspects, self.suspects = self.suspects, []
            for rival, case, target in suspects:
                host, work = Host(), case.work()
                for each in (self._worker(rival.source), host):
                    _prepare(each, work, target)
                if failure := self._slowdown(rival, host):
                    self.suspects.append((rival, case, target))
                    if attempt == _ATTEMPTS:
                        self.failures[rival.name, rival.path] = failure

    def fails(self, current: Any, saved: dict[str, Any]) -> str | None:
        return self.failures.get((current.fullname, saved["path"]), self._failure(current, saved))

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def _worker(self, source: str) -> Worker:
        if source not in self.workers or not self.workers[source].alive:
            self.workers[source] = Worker(self.folder / source)
        return self.workers[source]

    def _slowdown(self, rival: Rival, host: Host) -> str | None:
        """Each round votes on whether the limit is broken, until one answer is well ahead."""

        def failure(ratio: float) -> str | None:
            scaled = {check.field: rival.stats[check.field] * ratio for check in self.checks}
            return self._failure(scaled, rival.stats)

        hosts = enumerate((self.workers[rival.source], host))
        samplers = {i: functools.partial(each.sample, 0, _SAMPLE) for i, each in hosts}
        ratios: list[float] = []
        while len(ratios) < _MOST_ROUNDS:
            ratios += [
                now / then for then, now in zip(*interleave(samplers, 2).values(), strict=True)
            ]
            if abs(sum(1 if failure(ratio) else -1 for ratio in ratios)) >= _LEAD:
                break
        found = failure(ratio := statistics.median(ratios))
        return found and f"takes {ratio:.2f} times as long as the saved code. {found}"

    def _failure(self, current: Any, saved: dict[str, Any]) -> str | None:
        return next(filter(None, (check.fails(current, saved) for check in self.checks)), None)


def _prepare(host: Any, work: Any, target: Any) -> None:
    host.load(work)
    host.prepare(0, target)
