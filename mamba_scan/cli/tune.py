"""Find the best tiles for this device, and use them from now on."""

from argparse import ArgumentParser, Namespace

from mamba_scan.bench import print_record, shape_name
from mamba_scan.cli._arguments import add_cases, add_out, positive
from mamba_scan.targets import TARGETS
from mamba_scan.tune import BUDGET, tune


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser)
    add_out(parser)
    parser.add_argument("--budget", type=positive, default=BUDGET, metavar="SECONDS")
    parser.add_argument("--implementation", choices=TARGETS)


def run(options: Namespace) -> int:
    settings = {name: getattr(options, name) for name in ("op", "budget", "implementation", "out")}
    record = tune(options.shape, options.dtype, options=options.option, **settings, progress=True)
    if record["results"]:
        print_record(record)
    for contest in record["contests"]:
        if contest["winner"] != contest["usual"]:
            call = f"{shape_name(contest)} in {contest['dtype']}"
            print(
                f"At {call}, {contest['winner']} beat {contest['usual']}, and is now the default."
            )
    print(f"The record is in {record['paths']['record']}")
    if left := record["config"]["not_reached"]:
        print(f"Time ran out with {left} entries to go. Run the same command again to continue.")
    if record["results"] and not any(row["tuning"]["entry"] for row in record["results"]):
        print("No tiles passed, so they are unchanged.")
        return 1
    print(f"The table is in {record['paths']['table']}")
    print("Remove that file to go back to the shipped tiles.")
    return 0
