"""Check outputs and gradients at tile edges on this device."""

from argparse import ArgumentParser, Namespace

from mamba_scan._files import BadInput
from mamba_scan.bench import MODES, check, print_record
from mamba_scan.cli._arguments import SIDE, add_cases, add_out, cases, seed


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--implementation", default="default", metavar="SIDE", help=SIDE)
    parser.add_argument("--against", metavar="SIDE", help="fail unless every bit matches this side")
    add_cases(parser)
    add_out(parser)
    parser.add_argument("--mode", choices=MODES)
    parser.add_argument("--seed", type=seed, default=0)


def run(options: Namespace) -> int:
    if not options.shape and (options.dtype or options.option or options.mode):
        raise BadInput(
            "--dtype, --option and --mode go with --shape; the default cases cover them."
        )
    chosen = options.shape and cases(options, [options.mode or "fwd_bwd"])
    settings = {"op": options.op, "seed": options.seed, "out": options.out, "progress": True}
    record = check(options.implementation, options.against, chosen, **settings)
    print_record(record)
    return 0 if record["status"] == "pass" else 1
