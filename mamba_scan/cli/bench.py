"""Time sides against each other in interleaved rounds."""

import sys
from argparse import ArgumentParser, Namespace

from mamba_scan._files import BadInput
from mamba_scan.bench import FEWEST_SAMPLES, MODES, ROUNDS, Case, compare, print_record, regressions
from mamba_scan.cli._arguments import SIDE, add_cases, add_out, cases, positive, seed


def percent(text: str) -> float:
    return positive(text.removesuffix("%")) / 100


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--before", default="reference", metavar="SIDE", help=SIDE)
    parser.add_argument("--after", action="append", metavar="SIDE", help="several give a matrix")
    add_cases(parser)
    add_out(parser)
    parser.add_argument("--mode", choices=MODES, action="append", help="repeatable")
    parser.add_argument("--inputs", action="append", metavar="NPZ", help="instead of --shape")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--seed", type=seed, default=0)
    parser.add_argument("--note", default="", help="text to keep in the record")
    parser.add_argument(
        "--max-regression", type=percent, metavar="PERCENT", help="exit with status 1 past this"
    )


def run(options: Namespace) -> int:
    modes, limit = options.mode or ["fwd", "fwd_bwd"], options.max_regression
    if limit and options.rounds < FEWEST_SAMPLES:
        raise BadInput(f"--max-regression needs a verdict, and so {FEWEST_SAMPLES} rounds or more.")
    if options.inputs and (options.shape or options.dtype or options.option):
        raise BadInput("--inputs sets the shape, type and options; leave those arguments out.")
    captured = [Case.captured(path, m, options.op) for path in options.inputs or () for m in modes]
    chosen = captured or cases(options, modes)
    settings = {name: getattr(options, name) for name in ("rounds", "seed", "note", "out")}
    record = compare(options.before, options.after or "default", chosen, **settings, progress=True)
    print_record(record)

    rows = record["results"]
    if any(row[side]["correct"] is False for row in rows for side in ("before", "after")):
        return 1
    if all(row["error"] for row in rows):
        raise BadInput(f"nothing could be compared: {rows[0]['error']}")
    if limit and (failed := regressions(record, limit)):
        print(
            f"{len(failed)} of {len(rows)} rows failed or lost over {limit:.0%}.", file=sys.stderr
        )
        return 1
    return 0
