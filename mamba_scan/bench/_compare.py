"""The interleaved A/B."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mamba_scan._files import BadInput
from mamba_scan.bench import _parity
from mamba_scan.bench._cases import Arrays, Case, sha256
from mamba_scan.bench._clock import device_lock, interleave
from mamba_scan.bench._host import describe
from mamba_scan.bench._parity import Truth
from mamba_scan.bench._records import Record, Row, collect, new_record, with_progress
from mamba_scan.bench._sides import Side, SideLike, files_read
from mamba_scan.bench._statistics import contrast, summarise

ROUNDS = 15

# Other libraries round more often than this one, so an output is wrong only past these.
_WRONG = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}


def compare(
    before: SideLike,
    after: SideLike | Sequence[SideLike],
    cases: Iterable[Case],
    *,
    rounds: int = ROUNDS,
    seed: int = 0,
    note: str = "",
    out: str | Path | None = None,
    progress: bool = False,
) -> Record:
    """Times one or several sides against `before`, and checks each against float64.

    Returns a record with a row for each case and `after` side, which is also saved to `out` as it
    grows. A side or case that fails gets a row with an `error`.
    """
    if rounds < 1:
        raise BadInput(f"rounds is {rounds}; expected at least 1.")
    others = after if isinstance(after, list | tuple) else [after]
    chosen = list(cases)
    ops = dict.fromkeys(case.op for case in chosen)
    sides = {op: [Side.of(side, op) for side in (before, *others)] for op in ops}
    record = new_record("bench", note=note, rounds=rounds, seed=seed)

    def rows() -> Iterator[Row]:
        for case in with_progress(chosen, "Timing", progress):
            yield from compare_case(sides[case.op], case, rounds, seed)

    with device_lock():
        return collect(record, rows(), out, files_read(itertools.chain(*sides.values()), chosen))


def regressions(record: Record, limit: float) -> list[Row]:
    """The rows that are surely slower by more than the fraction `limit`, or have no result."""
    return [
        row
        for row in record["results"]
        if row.get("error")
        or (row["verdict"] == "slower" and row["after_ms"] > row["before_ms"] * (1 + limit))
    ]


def compare_case(sides: Sequence[Side], case: Case, rounds: int, seed: int = 0) -> list[Row]:
    with contextlib.ExitStack() as stack:
        runs = [Run(side, case, stack.enter_context(side.host())) for side in sides]
        return race(runs, case, rounds, seed)


class Run:
    """One side on one case, and all that was found out about it."""

    def __init__(
        self, side: Side, case: Case, host: Any, key: Any = 0, strict: bool = False
    ) -> None:
        """A `strict` run is held to the stated accuracy."""
        self.floor = 0 if strict else _WRONG[case.dtype]
        self.side, self.case, self.host, self.key = side, case, host, key
        self.facts: dict[str, Any] = side.facts(case) | {"error": None, "correct": None}
        self.outputs: Arrays = {}
        self.samples: list[float] = []

    def prepare(self, truth: Truth) -> None:
        """On the work that the host holds."""
        self.facts |= self.host.prepare(self.key, self.side.target(self.case))
        self.outputs = self.host.outputs(self.key)
        wrong = truth.fault(self.outputs, self.floor)
        self.facts |= {"correct": not wrong, "error": wrong and f"wrong output: {wrong}"}

    def fail(self, error: Exception) -> None:
        self.facts["error"] = describe(error)

    def profile(self, rounds: int) -> None:
        """Apart from the wall clock, which the profiler would slow."""
        try:
            samples = [self.host.kernel_ms(self.key) for _ in range(rounds)]
            self.facts["kernel"] = None if None in samples else summarise(samples)
        except Exception as error:
            self.facts |= {"kernel": None, "kernel_error": describe(error)}


def race(
    runs: list[Run], case: Case, rounds: int, seed: int, truth: Truth | None = None
) -> list[Row]:
    """A row for each run but the first, against the first. `truth` saves computing it again."""
    head = case.row() | {"inputs_sha256": None}
    try:
        if refusal := case.refusal():
            raise MemoryError(f"refused: {refusal}")
        work = case.work(seed)
        truth = truth or Truth.of(case, work)
    except Exception as error:
        return [_row(head, runs[0], run) | {"error": describe(error)} for run in runs[1:]]
    head["inputs_sha256"] = sha256(*work["arrays"].values())

    for i, run in enumerate(runs):
        try:
            if all(run.host is not earlier.host for earlier in runs[:i]):
                run.host.load(work)
            run.prepare(truth)
        except Exception as error:
            run.fail(error)
    samplers = {run: functools.partial(run.host.sample, run.key) for run in runs if run.outputs}
    for run, samples in interleave(samplers, rounds, failed=Run.fail).items():
        run.samples = samples
        run.facts |= summarise(samples)
        run.profile(rounds)
    return [_row(head, runs[0], run) for run in runs[1:]]


def _row(head: Row, before: Run, after: Run) -> Row:
    row = head | {"before_ms": before.facts.get("p50"), "after_ms": after.facts.get("p50")}
    row |= dict.fromkeys(("iqr_overlap", "speedup", "speedup_ci95", "verdict"))
    if before.samples and after.samples:
        row |= contrast(before.samples, after.samples)
    errors = [
        f"{run.side.name}: {run.facts['error']}" for run in (before, after) if run.facts["error"]
    ]
    if errors:
        row["verdict"] = None
    differences = {
        name: _parity.difference(value, before.outputs[name])
        for name, value in after.outputs.items()
        if name in before.outputs
    }
    sides = {"before": before.facts, "after": after.facts}
    return row | {"error": "; ".join(errors) or None, **sides, "difference": differences}
