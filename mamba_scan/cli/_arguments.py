"""Arguments that several commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence

from mamba_scan.bench import DEFAULT_OP, DTYPES, Case, options_of
from mamba_scan.ops import OPERATORS

SIDE = "an implementation, NAME@TILES, NAME@TABLE.json, module:function or git:REVISION"


def shape(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ArgumentTypeError(f"{text!r} is not positive integers with commas between")
    return tuple(map(int, parts))


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def seed(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_cases(parser: ArgumentParser) -> None:
    shapes = "; ".join(f"{','.join(op.shape)} for {name}" for name, op in OPERATORS.items())
    options = "; ".join(
        f"for {name}: {', '.join(options_of(op))}" for name, op in OPERATORS.items()
    )
    parser.add_argument("--op", choices=OPERATORS, default=DEFAULT_OP, help="default: %(default)s")
    parser.add_argument("--shape", type=shape, action="append", help=f"repeatable; {shapes}")
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="repeatable")
    parser.add_argument("--option", action="append", default=[], help=f"repeatable; {options}")


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="where to save the record")


def cases(options: Namespace, modes: Sequence[str]) -> list[Case]:
    """Of the arguments of `add_cases`. The default shape is that of a real model's layer."""
    return [
        Case.of(options.op, shape, mode, dtype, options.option)
        for shape in options.shape or [OPERATORS[options.op].usual_shape]
        for dtype in options.dtype or ["float32"]
        for mode in modes
    ]
