"""Parses one PTX kernel."""

import functools
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: list
    """Strings, or lists of them where PTX has braces."""


def without_debug_information(ptx):
    """The kernel alone, less the labels and comments that refer to its source."""
    kernel = ptx[ptx.index(".visible .entry") :].split(".section")[0]
    kernel = re.sub(r"//.*|\.(loc|file)\s.*|\$L__(tmp|func_\w+?)\d+:", "", kernel)
    return " ".join(kernel.split())


@functools.cache
def parse(ptx):
    """The instructions, and the index that each label points to."""
    kernel = without_debug_information(ptx)
    code, labels = [], {}
    for statement in kernel[kernel.index("{") + 1 :].split(";")[:-1]:
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", statement), len(code))
        statement = re.sub(r"\$\w+:", "", statement).lstrip("{} ")
        if statement.startswith("."):
            continue
        guard, opcode, rest = re.match(r"(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
        operands = [
            re.findall(r"[^\s,{}]+", operand) if operand[0] == "{" else operand.replace(" ", "")
            for operand in re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", rest)
        ]
        name, *modifiers = opcode.split(".")
        code.append(Instruction(guard, name, tuple(modifiers), operands))
    return code, labels
