"""The parity audit: what to run first on new hardware."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from mamba_scan.bench import _parity
from mamba_scan.bench._cases import (
    DEFAULT_OP,
    FINAL_STATE,
    Arrays,
    Case,
    operator_named,
    options_of,
)
from mamba_scan.bench._clock import device_lock
from mamba_scan.bench._host import Work, describe
from mamba_scan.bench._parity import Truth
from mamba_scan.bench._records import Record, Row, collect, new_record, with_progress
from mamba_scan.bench._sides import Side, SideLike, files_read
from mamba_scan.tiles import DIRECTIONS

_LONG_ODD_LENGTHS = (1025, 4095)
_CHANNELS = 128
_CHUNK = 32  # for an operator that has none


def check(
    implementation: SideLike = "default",
    against: SideLike | None = None,
    cases: Iterable[Case] | None = None,
    *,
    op: str = DEFAULT_OP,
    seed: int = 0,
    out: str | Path | None = None,
    progress: bool = False,
) -> Record:
    """Compares `y`, the final state and gradients with float64, or bit for bit with `against`.

    Returns a record whose `status` is "pass" or "fail". By default the cases are of the operator
    `op`. They lie on both sides of each tile edge, and cover the types and options.
    """
    given = None if cases is None else list(cases)
    sides = {
        name: [Side.of(side, name) for side in (implementation, against) if side is not None]
        for name in dict.fromkeys(case.op for case in given or ()) or [op]
    }
    first = next(iter(sides.values()))
    if given is None:
        chosen = default_cases(first, op)
    else:
        chosen = [_with_final_state(sides[case.op], case) for case in given]
    reference = first[1].name if first[1:] else "float64"
    record = new_record("check", side=first[0].name, reference=reference, seed=seed)
    record["status"] = "incomplete"

    def rows() -> Iterator[Row]:
        with contextlib.ExitStack() as stack:
            hosts = [stack.enter_context(side.host()) for side in first]
            for case in with_progress(chosen, "Checking", progress):
                row = _check_case(sides[case.op], hosts, case, seed)
                if row["status"] == "fail":
                    record["status"] = "fail"
                yield row
        if record["status"] == "incomplete" and chosen:
            record["status"] = "pass"

    with device_lock():
        return collect(record, rows(), out, files_read(first, chosen))


def default_cases(sides: list[Side], op: str = DEFAULT_OP) -> list[Case]:
    operator = operator_named(op)
    usual, chunk = Case.of(op, operator.usual_shape, "fwd_bwd"), operator.chunk or _CHUNK
    base = replace(usual, batch=2, seq=1025, dim=max(2, _CHANNELS // (usual.head_size or 1)))
    steps, channels = {chunk, 2 * chunk, 4 * chunk, 6 * chunk}, {base.shape[-2]}
    for side in sides:
        if (found := side.explain(base)) and found.config:
            for tiles in (getattr(found.config, direction) for direction in DIRECTIONS):
                steps.add(getattr(tiles, "steps", chunk))
                channels.add(getattr(tiles, "channels", base.shape[-2]))
    lengths = {1, *_LONG_ODD_LENGTHS, *(edge + i for edge in steps for i in (-1, 0, 1))}
    short = replace(base, seq=chunk + 1)

    def ragged(channels: int, states: int, dtype: str) -> Case:
        return Case.of(op, (*short.shape[:-2], channels, states), short.mode, dtype)

    cases = [
        *(replace(base, seq=length) for length in sorted(lengths - {0})),
        ragged(max(channels) + 1, 5, "float16"),
        ragged(min(channels) - 1 or 1, min(8 * base.state, 256) + 5, "float32"),
        replace(short, dtype="bfloat16"),
    ]
    cases = [_with_final_state(sides, case) for case in cases]
    if FINAL_STATE in cases[0].options:
        cases.append(short)  # whose final state gets no cotangent
    if all(side.function is None for side in sides):  # a function need take no options
        cases += _with_options(sides, replace(base, seq=4 * chunk + 1))
    return cases


def _with_options(sides: list[Side], base: Case) -> list[Case]:
    def every_option(mode: str, but: str) -> Case:
        options = tuple(name for name in options_of(base.operator, mode) if name != but)
        return replace(base, seq=1 if mode == "step" else base.seq, mode=mode, options=options)

    def takes_slots(side: Side) -> bool:
        kernels = base.operator.kernels_for(side.implementation)
        return not side.commit and (not kernels or kernels.takes_slots)

    cases, with_slots = [every_option(base.mode, "slots")], all(map(takes_slots, sides))
    cases += [every_option(base.mode, "segment_ids")] * with_slots
    if not any(side.config or side.table for side in sides):  # a step takes no tiles
        cases += [every_option("step", "slots"), *[every_option("step", "")] * with_slots]
    return cases


def _with_final_state(sides: list[Side], case: Case) -> Case:
    possible = case.mode != "step" and all(side.returns_state for side in sides)
    return case.with_options(FINAL_STATE) if possible else case


def _check_case(sides: list[Side], hosts: list[Any], case: Case, seed: int) -> Row:
    def outputs(side: Side, host: Any, work: Work) -> Arrays:
        host.load(work)
        host.prepare(0, side.target(case))
        return host.outputs(0)

    row = case.row() | sides[0].facts(case)
    try:
        if refusal := case.refusal():
            raise MemoryError(f"refused: {refusal}")
        work = case.work(seed)
        with ThreadPoolExecutor(1) as thread:  # both take mostly compiling
            coming = None if sides[1:] else thread.submit(Truth.of, case, work)
            got = outputs(sides[0], hosts[0], work)
        truth = coming.result() if coming else None
        want = truth.arrays if truth else outputs(sides[1], hosts[1], work)
        arrays = {
            name: _parity.difference(got[name], value)
            | {"relative_error": _parity.relative_error(got[name], value.astype("float64"))}
            | {"limit": truth and truth.limits[name]}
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
