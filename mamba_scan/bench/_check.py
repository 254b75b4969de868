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
from mamba_scan.bench._records import Record, Row, collect, new_record, save, with_progress
from mamba_scan.bench._sides import Side, SideLike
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
    """Compares outputs and gradients with float64, or with the side `against` bit for bit.

    Returns a record whose `status` is "pass" or "fail". By default the cases lie on both sides of
    each tile edge, and cover the types and options.
    """
    sides = [Side.of(side) for side in (implementation, against) if side is not None]
    reference = sides[1].name if sides[1:] else "float64"
    record = new_record("check", side=sides[0].name, reference=reference, seed=seed)
    record["status"] = "incomplete"

    def rows() -> Iterator[Row]:
        with contextlib.ExitStack() as stack:
            hosts = [stack.enter_context(side.host()) for side in sides]
            chosen = default_cases(sides) if cases is None else list(cases)
            for case in with_progress(chosen, "Checking", progress):
                row = _check_case(sides, hosts, case, seed)
                if row["status"] == "fail":
                    record["status"] = "fail"
                yield row

    with device_lock():
        collect(record, rows(), out)
    if record["status"] == "incomplete" and record["results"]:
        record["status"] = "pass"
    save(record, out)
    return record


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
        want = outputs(sides[1], hosts[1], work) if sides[1:] else _parity.in_float64(work)
        arrays = {
            name: _parity.difference(got[name], value)
            | {"relative_error": _parity.relative_error(got[name], value.astype("float64"))}
            for name, value in want.items()
        }
    except Exception as error:
        return row | {"status": "fail", "error": describe(error), "arrays": {}}
    if sides[1:]:
        unequal = [name for name, facts in arrays.items() if not facts["equal"]]
        fault = f"bits differ in {', '.join(unequal)}" if unequal else None
    else:
        fault = _parity.inaccuracy(got, want)
    return row | {"status": "fail" if fault else "pass", "error": fault, "arrays": arrays}
