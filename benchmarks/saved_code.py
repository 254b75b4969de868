"""Makes `--benchmark-compare-fail` hold on a machine whose speed changes from run to run.

A saved run keeps a copy of the package. A later run times that copy in turn with the present code,
and the limit applies to their ratio, instead of to two times that were taken hours apart.
"""

import functools
import hashlib
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import mamba_scan
from mamba_scan.bench import Run, Worker, interleave

_PACKAGE = Path(mamba_scan.__file__).parent
_ROUNDS, _MOST_BATCHES = 10, 12
_ATTEMPTS = 3
_SAMPLE = 0.01  # seconds
_CONFIDENCE = 0.5, 99.5  # percentiles


class SavedCode:
    """It stands in for pytest-benchmark's checks, and so has their method `fails`."""

    def __init__(self, session: Any) -> None:
        self.session, self.checks = session, session.compare_fail or []
        self.folder = Path(session.storage.path) / "sources"
        self.workers: dict[str, Worker] = {}
        self.ratios: dict[tuple[str, str], float] = {}
        if self.checks:
            session.compare_fail = [self]

    @functools.cached_property
    def present(self) -> str:
        """The name of the present code's copy, which is made if this run is being saved."""
        files = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".json"))
        name = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
        if self.session.save or self.session.autosave:
            leave, copy = shutil.ignore_patterns("__pycache__"), self.folder / name / _PACKAGE.name
            shutil.copytree(_PACKAGE, copy, ignore=leave, dirs_exist_ok=True)
        return name

    def race(self, name: str, run: Run) -> None:
        """Times `run` against the code of each saved run that holds the benchmark `name`."""
        for path, benchmarks in self.session.compared_mapping.items() if self.checks else ():
            saved = benchmarks.get(name, {})
            source = saved.get("extra_info", {}).get("source")
            if run.side.function is not None and saved:  # a peer's time says nothing of our code
                self.ratios[name, str(path)] = 1
            elif source and (self.folder / source).is_dir():
                self.ratios[name, str(path)] = self._confirmed(run, source, saved["stats"])

    def fails(self, current: Any, saved: dict[str, Any]) -> str | None:
        if (ratio := self.ratios.get((current.fullname, saved["path"]))) is None:
            return self._failure(current, saved)
        failure = self._failure(self._scaled(saved, ratio), saved)
        return failure and f"takes {ratio:.2f} times as long as the saved code. {failure}"

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def _confirmed(self, run: Run, source: str, saved: dict[str, Any]) -> float:
        """Where buffers and threads happen to lie can cost 10%, so a failure must come again."""
        for _ in range(_ATTEMPTS):
            ratio = self._ratio(run, source, saved)
            if not self._failure(self._scaled(saved, ratio), saved):
                break
            self.workers[source].close()
            run.host.load(run.host.work)
            run.host.prepare(run.key, run.side.target(run.case))
        return ratio

    def _ratio(self, run: Run, source: str, saved: dict[str, Any]) -> float:
        """The median over rounds. More are taken until it is clear on which side of the limit."""
        if source not in self.workers or not self.workers[source].alive:
            self.workers[source] = Worker(self.folder / source)
        worker = self.workers[source]
        worker.load(run.host.work)
        worker.prepare(run.key, run.side.target(run.case))
        hosts = enumerate((worker, run.host))
        samplers = {i: functools.partial(host.sample, run.key, _SAMPLE) for i, host in hosts}
        ratios, rng = [], np.random.default_rng(0)
        for batch in range(_MOST_BATCHES):
            before, now = interleave(samplers, _ROUNDS).values()
            ratios += list(np.divide(now, before))
            medians = np.median(rng.choice(ratios, (2000, len(ratios))), 1)
            low, high = np.percentile(medians, _CONFIDENCE)
            surely_fine = not self._failure(self._scaled(saved, high), saved)
            if surely_fine or (batch >= 2 and self._failure(self._scaled(saved, low), saved)):
                break
        return float(np.median(ratios))

    def _scaled(self, stats: dict[str, Any], ratio: float) -> dict[str, float]:
        return {check.field: stats[check.field] * ratio for check in self.checks}

    def _failure(self, current: Any, saved: dict[str, Any]) -> str | None:
        return next(filter(None, (check.fails(current, saved) for check in self.checks)), None)
