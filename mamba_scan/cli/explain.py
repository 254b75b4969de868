"""Say which back end and tiles would serve a call, and why."""

from argparse import ArgumentParser, Namespace

from mamba_scan._files import BadInput
from mamba_scan.cli._arguments import add_cases, cases
from mamba_scan.core.choice import IMPLEMENTATIONS, PLATFORMS, Request, choose, lowering_platform


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser)
    parser.add_argument("--implementation", choices=IMPLEMENTATIONS)
    parser.add_argument("--device", choices=PLATFORMS, help="by default, JAX's default device")


def run(options: Namespace) -> int:
    request, platform = Request(options.implementation), lowering_platform(options.device)
    for case in cases(options, ["fwd"]):
        try:
            found = choose(case.operator, request, case.problem, platform)
            if found.config:
                found.tiles("forward", case.problem)
        except ValueError as error:
            raise BadInput(str(error)) from None
        print(f"{case.op} at {','.join(map(str, case.shape))} in {case.dtype}\n{found}\n")
    return 0
