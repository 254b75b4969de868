"""Arguments that several commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError

from mamba_scan.bench import DTYPES, OPTIONS

SIDE = "an implementation, NAME@TILES, NAME@TABLE.json, module:function or git:REVISION"


def shape(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != 4 or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ArgumentTypeError(f"{text!r} is not four positive integers B,L,D,S")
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
    parser.add_argument(
        "--shape", type=shape, action="append", metavar="B,L,D,S", help="repeatable"
    )
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="repeatable")
    parser.add_argument(
        "--option", choices=OPTIONS, action="append", default=[], help="turn this on; repeatable"
    )
    parser.add_argument("--out", metavar="FILE", help="where to save the record")
