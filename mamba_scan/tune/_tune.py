"""Goes through shapes and types within a budget: their tiles, and then their back end."""

import contextlib
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import jax

from mamba_scan._files import BadInput
from mamba_scan.bench import (
    DEFAULT_OP,
    DTYPES,
    FEWEST_SAMPLES,
    FINAL_STATE,
    Case,
    Record,
    Row,
    Side,
    collect,
    device_lock,
    new_record,
    operator_named,
    with_progress,
)
from mamba_scan.core.choice import lowering_platform
from mamba_scan.core.operator import Shape
from mamba_scan.targets import TARGETS, running_on
from mamba_scan.tiles import (
    Device,
    Key,
    Size,
    Tiles,
    store,
    tuned_path,
    tuned_table,
)
from mamba_scan.tune._contest import Contest
from mamba_scan.tune._job import Job
from mamba_scan.tune._track import Track

BUDGET = 300.0

_SHORTEST_JOB = 15.0  # seconds; less would be spent on compiling alone
_STATES = ("initial_state", FINAL_STATE)  # always on, so that parity covers them


def tune(
    shapes: Sequence[Shape] | None = None,
    dtypes: Sequence[str] | None = None,
    *,
    op: str = DEFAULT_OP,
    options: Sequence[str] = (),
    budget: float = BUDGET,
    implementation: str | None = None,
    out: str | Path | None = None,
    progress: bool = False,
) -> Record:
    """Tunes an operator's tiles for these shapes on this device, in about `budget` seconds.

    Each decision goes into the user's table at once. Entries that are not yet in it come first, so
    running again continues where time ran out. Returns the A/B record of present against chosen
    tiles, which is also saved to `out`, or else beside the table. Its `contests` say which back
    end won at each shape.
    """
    deadline = time.monotonic() + budget
    kind, device = _kernels(op, implementation)
    store(kind, device, {})
    jobs = _jobs(kind, device, shapes, dtypes, options)
    table = tuned_path(kind, device)
    # Not in a folder of its own, which the next user of a shared one could not write to.
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
    out = out or table.with_suffix(f".record-{stamp}.json")
    record = new_record(
        "bench", rounds=FEWEST_SAMPLES, table=table.name, budget=budget, not_reached=len(jobs)
    )
    record["contests"] = []

    def rows(track: Track) -> Iterator[Row]:
        longest = 0.0
        for done, job in enumerate(with_progress(jobs, "Tuning", progress)):
            start = time.monotonic()
            left = deadline - start
            if done and left < min(longest, _SHORTEST_JOB):
                return
            if isinstance(job, Contest):
                record["contests"].append(job.run(track))
                record["config"]["not_reached"] -= 1
                continue
            row = job.run(track, min(left, max(left / (len(jobs) - done), _SHORTEST_JOB)))
            longest = max(longest, time.monotonic() - start)
            record["config"]["not_reached"] -= 1
            yield row

    try:
        with device_lock(), contextlib.closing(Track(device)) as track:
            return collect(record, rows(track), out, [table]) | {
                "paths": {"table": str(table), "record": str(out)}
            }
    finally:
        jax.clear_caches()  # so that this process, too, picks up the new tiles


def _kernels(op: str, implementation: str | None) -> tuple[type[Tiles], Device]:
    """Those named, or else those for this platform, even where they are not its default."""
    name = implementation or running_on(lowering_platform()) or "default"
    found, kernels = Side.of(name, op).explain(Case.tiny(op)), operator_named(op).kernels_for(name)
    if not (kernels and found and found.device):
        raise BadInput(f"there are no tiles to tune here. {found or name}")
    return kernels.tiles, found.device


def _jobs(
    kind: type[Tiles],
    device: Device,
    shapes: Sequence[Shape] | None,
    dtypes: Sequence[str] | None,
    options: Sequence[str],
) -> list[Job | Contest]:
    usual = TARGETS[device.implementation].usual_dtype
    jobs: dict[Key | Size, Job | Contest] = {}
    for dtype in dtypes or ([usual] if shapes else dict.fromkeys([usual, *DTYPES])):
        for shape in shapes or kind.tuning_shapes():
            case = Case.of(kind.op, shape, "fwd", dtype, options).with_options(*_STATES)
            backward = replace(case, mode="bwd")
            if shapes and (refusal := backward.refusal()):
                raise BadInput(f"the shape {shape} {refusal}.")
            tiles = Job(kind, device, case), Job(kind, device, backward)
            job: Job | Contest
            for job in (*tiles, Contest(kind, device, case)):
                jobs.setdefault(job.key, job)
    known = [*table.entries, *table.winners] if (table := tuned_table(kind, device)) else []
    return sorted(jobs.values(), key=lambda job: job.key in known)
