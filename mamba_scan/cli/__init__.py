"""`python -m mamba_scan COMMAND`. Each command's module has `add_arguments` and `run`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

from mamba_scan._files import BadInput
from mamba_scan.bench import Interrupted, Unsaved, print_record
from mamba_scan.cli import bench, check, explain, gate, report, tune
from mamba_scan.cli._output import Unbreakable

_BAD_INPUT, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    with (
        contextlib.redirect_stdout(Unbreakable(sys.stdout)),
        contextlib.redirect_stderr(Unbreakable(sys.stderr)),
    ):
        return _run(arguments)


def _run(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mamba_scan")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (check, bench, tune, explain, report, gate):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    # Worker processes share the GPU with this one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return options.run(options)
    except (BadInput, OSError) as error:
        if isinstance(error, Unsaved):
            print_record(error.record)
        print(f"error: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt as interruption:
        if isinstance(interruption, Interrupted) and interruption.record["results"]:
            print_record(interruption.record)
        print("Interrupted. What was finished is kept.", file=sys.stderr)
        return _INTERRUPTED
