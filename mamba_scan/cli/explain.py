"""Say which back end and tiles would serve a call, and why."""

from argparse import ArgumentParser, Namespace

from mamba_scan import explain
from mamba_scan._files import BadInput
from mamba_scan.cli._arguments import add_cases, cases
from mamba_scan.core.choice import IMPLEMENTATIONS, PLATFORMS


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser)
    parser.add_argument("--implementation", choices=IMPLEMENTATIONS)
    parser.add_argument("--device", choices=PLATFORMS, help="by default, JAX's default device")


def run(options: Namespace) -> int:
    settings = {name: getattr(options, name) for name in ("op", "implementation", "device")}
    for case in cases(options, ["fwd"]):
        try:
            found = explain(**case.outline(), **settings)
        except ValueError as error:
            raise BadInput(str(error)) from None
        print(f"{case.op} at {','.join(map(str, case.shape))} in {case.dtype}\n{found}\n")
    return 0
