"""Small float32 matrices in scratch space, and their products, a tile of registers at a time."""

import math
from collections.abc import Iterator, Sequence

from llvmlite import ir

from mamba_scan._rounding import ceil_div
from mamba_scan.targets.cpu.emit import Int, IntLike, Variable, builder, loop, pointer
from mamba_scan.targets.cpu.memory import CACHE_LINE, Arena, Lanes, Span
from mamba_scan.targets.cpu.simd import F32, Floats, fma, transposed

Position = IntLike | Span | Lanes
_LINE = CACHE_LINE // 4
_FEW_ROWS = 4


class Matrix:
    """Any number of axes. `Lanes` pick a vector, `Span` makes rows, and neither picks one value.

    Tiles may overrun its last rows and columns. What they find there is arbitrary.
    """

    def __init__(self, address: Int, strides: Sequence[int]) -> None:
        self.address, self.strides = address, strides

    @classmethod
    def allocate(cls, arena: Arena, *shape: int, width: int) -> "Matrix":
        """For vectors of up to `width` lanes."""
        # An odd number of lines a row, or a column would lie in few cache sets.
        sizes = [*shape[:-1], (ceil_div(shape[-1], width) * ceil_div(width, _LINE) | 1) * _LINE]
        if len(sizes) > 1:
            sizes[-2] += _LINE
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        return cls(arena.array(*sizes, width=1).address, strides)

    @property
    def T(self) -> "Matrix":
        """For reading single values only, since its rows are not contiguous."""
        return Matrix(self.address, self.strides[::-1])

    def part(self, index: IntLike) -> "Matrix":
        return Matrix(self.address + index * (4 * self.strides[0]), self.strides[1:])

    def __getitem__(self, index: Position | tuple[Position, Position]) -> Floats:
        last = _positions(index)[-1]
        kind = ir.VectorType(F32, last.width) if isinstance(last, Lanes) else F32
        return Floats([builder().load(at, typ=kind, align=4) for at in self._rows(index)])

    def __setitem__(self, index: Position | tuple[Position, Position], value: Floats) -> None:
        for at, row in zip(self._rows(index), value.rows, strict=True):
            builder().store(row, at, align=4)

    def _rows(self, index: Position | tuple[Position, Position]) -> list[ir.Value]:
        offset, count, step = Int(0), 1, 0
        for position, stride in zip(_positions(index), self.strides, strict=True):
            offset += (position.first if isinstance(position, Span | Lanes) else position) * stride
            if isinstance(position, Span):
                count, step = position.size, stride
        return [pointer(self.address, offset * 4 + 4 * step * row) for row in range(count)]


def _positions(index: Position | tuple[Position, Position]) -> tuple[Position, ...]:
    return index if type(index) is tuple else (index,)  # type: ignore[return-value]


def strips(size: IntLike, width: int) -> Iterator[Lanes]:
    """Vectors that cover `size` columns."""
    ragged = not isinstance(size, int) or size % width != 0
    return (Lanes(first, width, size - first if ragged else None) for first in loop(size, width))


def row_spans(count: IntLike, most: int) -> Iterator[Span]:
    """Tiles of `most` rows, then smaller ones. A count that is only known at run time is overrun.

    A tile of one or two rows would wait on its own sums, so the last large tile is given up.
    """
    few = min(_FEW_ROWS, most)
    large: IntLike = 0
    if few < most and isinstance(count, int):
        large = count if count % most == 0 else max(count - few + 1, 0) // most * most
    elif few < most and isinstance(count, Int):
        large = (count < few).select(0, count - (few - 1)) // most * most
    if not isinstance(large, int) or large:
        yield from (Span(first, most) for first in loop(large, most))
    odd = (count - large) % few if isinstance(count, int) else 0
    if not isinstance(count, int) or count - large - odd:
        yield from (Span(large + first, few) for first in loop(count - large - odd, few))
    if odd:
        yield Span(count - odd, odd)  # type: ignore[arg-type]


def product(
    left: Matrix,
    rows: Span,
    right: Matrix,
    lanes: Lanes,
    stop: IntLike,
    start: IntLike = 0,
    onto: Floats | None = None,
) -> Floats:
    """One tile of `left[:, start:stop] @ right[start:stop]`, added to `onto`."""
    total = Variable(Floats.zeros(lanes.width, rows.size) if onto is None else onto)
    for done in loop(stop - start):
        total.value = fma(left[rows, start + done], right[start + done, lanes], total.value)
    return total.value


def transpose(source: Matrix, rows: IntLike, columns: IntLike, target: Matrix, side: int) -> None:
    """In squares of `side`, the lanes of one register."""
    for row in loop(rows, side):
        for column in loop(columns, side):
            square = source[Span(row, side), Lanes(column, side)]
            target[Span(column, side), Lanes(row, side)] = transposed(square)
