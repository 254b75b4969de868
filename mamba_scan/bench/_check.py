"""The parity audit: what to run first on new hardware."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mamba_scan._operands import CHUNK
from mamba_scan.bench import _parity
from mamba_scan.bench._cases import OPTIONS, Arrays, Case
from mamba_scan.bench._clock import device_lock
from mamba_scan.bench._host import Work, describe
from mamba_scan.bench._parity import Truth
from mamba_scan.bench._records import Record, Row, collect, new_record, with_progress
from mamba_scan.bench._sides import Side, SideLike, files_read
from mamba_scan.tiles import DIRECTIONS

_LONG_ODD_LENGTHS = (1025, 4095)


def check(
    implementation: SideLike = "default",
    against: SideLike | None = None,
    cases: Iterable[Case] | None = None,
    *,
    seed: int = 0,
    out: str | Path | None = None,
    progress: bool = False,
) -> Record:
    """Compares `y`, the final state and gradients with float64, or bit for bit with `against`.

    Returns a record whose `status` is "pass" or "fail". By default the cases lie on both sides of
    each tile edge, and cover the types and options.
    """
    sides = [Side.of(side) for side in (implementation, against) if side is not None]
    reference = sides[1].name if sides[1:] else "float64"
    chosen = default_cases(sides) if cases is None else _with_final_state(sides, cases)
    record = new_record("check", side=sides[0].name, reference=reference, seed=seed)
    record["status"] = "incomplete"

    def rows() -> Iterator[Row]:
        with contextlib.ExitStack() as stack:
            hosts = [stack.enter_context(side.host()) for side in sides]
            for case in with_progress(chosen, "Checking", progress):
                row = _check_case(sides, hosts, case, seed)
                if row["status"] == "fail":
                    record["status"] = "fail"
                yield row
        if record["status"] == "incomplete" and chosen:
            record["status"] = "pass"

    with device_lock():
        return collect(record, rows(), out, files_read(sides, chosen))


def _with_final_state(sides: list[Side], cases: Iterable[Case]) -> list[Case]:
    if not all(side.returns_state(Case(2, 3, 4, 2)) for side in sides):
        return list(cases)
    return [
        case if case.mode == "step" else case.with_options("return_final_state") for case in cases
    ]


def default_cases(sides: list[Side]) -> list[Case]:
    base = Case(2, 1025, 128, 16, "fwd_bwd")
    steps, channels = {CHUNK, 2 * CHUNK, 4 * CHUNK, 6 * CHUNK}, {base.dim}
    for side in sides:
        if (found := side.explain(base)) and found.config:
            for tiles in (getattr(found.config, direction) for direction in DIRECTIONS):
                steps.add(getattr(tiles, "steps", CHUNK))
                channels.add(tiles.channels)
    lengths = {1, *_LONG_ODD_LENGTHS, *(edge + i for edge in steps for i in (-1, 0, 1))}
    cases = [replace(base, seq=length) for length in sorted(lengths)]
    short = replace(base, seq=CHUNK + 1)
    cases += [
        replace(short, dim=max(channels) + 1, state=5, dtype="float16"),
        replace(short, dim=min(channels) - 1 or 1, state=133),
        replace(short, dtype="bfloat16"),
    ]
    cases = [*_with_final_state(sides, cases), short]  # the last gives the state no cotangent
    if all(side.function is None for side in sides):  # a function need take only the six arrays
        cases.append(replace(base, seq=4 * CHUNK + 1, options=OPTIONS))
        if not any(side.config or side.table for side in sides):
            cases.append(replace(base, seq=1, mode="step", options=("z", "delta_softplus")))
    return cases


def _check_case(sides: list[Side], hosts: list[Any], case: Case, seed: int) -> Row:
    def outputs(side: Side, host: Any, work: Work) -> Arrays:
        host.load(work)
        host.prepare(0, side.target(case))
        return host.outputs(0)

    row = asdict(case) | {"options": list(case.options)} | sides[0].facts(case)
    try:
        if refusal := case.refusal():
            raise MemoryError(f"refused: {refusal}")
        work = case.work(seed)
        got = outputs(sides[0], hosts[0], work)
        truth = None if sides[1:] else Truth.of(work)
        want = truth.arrays if truth else outputs(sides[1], hosts[1], work)
        arrays = {
            name: _parity.difference(got[name], value)
            | {"relative_error": _parity.relative_error(got[name], value.astype("float64"))}
            for name, value in want.items()
        }
    except Exception as error:
        return row | {"status": "fail", "error": describe(error), "arrays": {}}
    if truth:
        fault = truth.fault(got)
    else:
        unequal = [name for name, facts in arrays.items() if not facts["equal"]]
        fault = f"bits differ in {', '.join(unequal)}" if unequal else None
    return row | {"status": "fail" if fault else "pass", "error": fault, "arrays": arrays}
