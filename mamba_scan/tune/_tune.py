"""For each shape, type and direction, a search and then an A/B with the present tiles."""

import contextlib
import functools
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jax

from mamba_scan._files import BadInput
from mamba_scan.bench import (
    DEFAULT_OP,
    DTYPES,
    FINAL_STATE,
    ROUNDS,
    Case,
    Record,
    Row,
    Run,
    Side,
    collect,
    device_lock,
    new_record,
    operator_named,
    race,
    spell,
    with_progress,
)
from mamba_scan.core.choice import lowering_platform
from mamba_scan.core.operator import Shape
from mamba_scan.targets import TARGETS
from mamba_scan.tiles import Device, Key, TileConfig, Tiles, look_up, store, tuned_path, tuned_table
from mamba_scan.tune._search import halve
from mamba_scan.tune._space import candidates
from mamba_scan.tune._track import Track, direction_of

BUDGET = 300.0

_SHORTEST_JOB = 15.0  # seconds; less would be spent on compiling alone
_FINALISTS = 3
_STATES = ("initial_state", FINAL_STATE)  # always on, so that parity covers them
# Where time is proportional to L, the first heats run on only so many updates.
_HEAT_UPDATES = 1 << 22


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
    tiles, which is also saved to `out`, or else beside the table.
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
        "bench", rounds=ROUNDS, table=table.name, budget=budget, not_reached=len(jobs)
    )

    def rows(track: Track) -> Iterator[Row]:
        longest = 0.0
        for done, job in enumerate(with_progress(jobs, "Tuning", progress)):
            start = time.monotonic()
            left = deadline - start
            if done and left < min(longest, _SHORTEST_JOB):
                return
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
    platform = lowering_platform()
    names = (name for name, target in TARGETS.items() if platform == target.load().PLATFORM)
    name = implementation or next(names, "default")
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
) -> list["_Job"]:
    usual = TARGETS[device.implementation].usual_dtype
    jobs: dict[Key, _Job] = {}
    for dtype in dtypes or ([usual] if shapes else dict.fromkeys([usual, *DTYPES])):
        for shape in shapes or kind.tuning_shapes():
            for mode in ("fwd", "bwd"):
                case = Case.of(kind.op, shape, mode, dtype, options)
                job = _Job(kind, device, case.with_options(*_STATES))
                if shapes and (refusal := job.case.refusal()):
                    raise BadInput(f"the shape {shape} {refusal}.")
                jobs.setdefault(job.key, job)
    known = table.entries if (table := tuned_table(kind, device)) else {}
    return sorted(jobs.values(), key=lambda job: job.key in known)


@dataclass(frozen=True)
class _Job:
    kind: type[Tiles]
    device: Device
    case: Case

    @property
    def direction(self) -> str:
        return direction_of(self.case)

    @property
    def key(self) -> Key:
        return Key.of(self.direction, self.case.problem)

    def run(self, track: Track, seconds: float) -> Row:
        present, _ = look_up(self.kind, self.device, self.case.problem)
        incumbent = getattr(present, self.direction)
        entries = candidates(self.kind, self.device, self.direction, self.case.problem)
        configs = {
            tiles: present.with_part(self.direction, tiles) for tiles in (incumbent, *entries)
        }
        best, timed = self._search(track, configs, seconds)

        finalists = incumbent, best or incumbent
        sides = [
            Side(spell(tiles), present.implementation, configs[tiles], op=self.case.op)
            for tiles in finalists
        ]
        runs = [Run(side, self.case, track.host(), key) for key, side in enumerate(sides)]
        (row,) = race(runs, self.case, ROUNDS, seed=0)
        chosen = best and _decide(row, incumbent, best, incumbent in track.dropped)
        if chosen:
            store(self.kind, self.device, {self.key: entries.get(chosen, chosen)})
        search = {
            "key": self.key._asdict(),
            "entry": chosen and asdict(entries.get(chosen, chosen)),
            "outcome": "undecided" if not chosen else "kept" if chosen == incumbent else "replaced",
            "candidates": len(configs),
            "timed": timed,
            "dropped": {spell(tiles): reason for tiles, reason in track.dropped.items()},
        }
        return row | {"tuning": search}

    def _search(
        self, track: Track, configs: dict[Tiles, TileConfig], seconds: float
    ) -> tuple[Tiles | None, int]:
        """The fastest candidate that passes parity, and how many were timed."""
        start, case = time.monotonic(), self.case
        track.dropped.clear()

        def within(share: float) -> bool:
            return time.monotonic() < start + share * seconds

        heat = case
        if TARGETS[self.device.implementation].linear_in_length:
            steps = _HEAT_UPDATES // (case.batch * case.problem.channels * case.state)
            heat = replace(case, seq=min(case.seq, max(steps, 2 * (case.operator.chunk or 32))))
        try:
            entered = track.enter(heat, configs, functools.partial(within, 0.45))
            alive = halve(entered, track.race, _FINALISTS, 2, functools.partial(within, 0.6))
            if heat != case:
                track.move_to(case)
            return next(iter(halve(alive, track.race, 1, 4, lambda: False)), None), len(entered)
        except (MemoryError, jax.errors.JaxRuntimeError):
            return None, 0


def _decide(row: Row, incumbent: Tiles, challenger: Tiles, incumbent_failed: bool) -> Tiles | None:
    """From their A/B. Tiles that fail both there and in the search give way without a verdict."""
    if not row["error"]:
        return challenger if row["verdict"] == "faster" else incumbent
    challenger_ran = row["after_ms"] and not row["after"]["error"]
    return challenger if incumbent_failed and challenger_ran else None
