"""Sizes, rounded up."""

from typing import Protocol, Self, TypeVar


class _Size(Protocol):
    """An int, or a CPU kernel's traced one."""

    def __add__(self, other: int, /) -> Self: ...
    def __floordiv__(self, other: int, /) -> Self: ...


Size = TypeVar("Size", bound=_Size)


def ceil_div(size: Size, unit: int) -> Size:
    return (size + (unit - 1)) // unit


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def power_of_two_from(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
