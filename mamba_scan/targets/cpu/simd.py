"""Float32 vectors in registers. LLVM maps them to AVX-512, AVX2 or NEON."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from mamba_scan.targets.cpu.emit import I1, I32, Int, builder, call

F32 = ir.FloatType()


def _arithmetic(instruction: str, reflected: bool = False) -> Callable[..., "Floats"]:
    def apply(left: "Floats", right: "FloatsLike") -> "Floats":
        operands = (right, left) if reflected else (left, right)
        return lanewise(getattr(builder(), instruction), *operands)

    return apply


class Floats:
    """Rows of vectors. One row broadcasts to many, and a row of one value to a whole vector."""

    def __init__(self, rows: Sequence[ir.Value]) -> None:
        self.rows = list(rows)

    @classmethod
    def zeros(cls, width: int, rows: int = 1) -> "Floats":
        return cls([ir.VectorType(F32, width)(None)] * rows)

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", reflected=True)
    __truediv__ = _arithmetic("fdiv")

    def __abs__(self) -> "Floats":
        return lanewise(lambda v: _intrinsic("fabs", v), self)

    @property
    def width(self) -> int:
        return getattr(self.rows[0].type, "count", 1)

    def zero_unless(self, test: Int | None) -> "Floats":
        """Selected, not multiplied, so that a NaN goes too."""
        if test is None:
            return self
        return lanewise(lambda v: builder().select(test.ir, v, v.type(None)), self)

    def all_below(self, limit: float) -> Int:
        (row,) = self.rows
        below = builder().fcmp_ordered("<", row, row.type([limit] * self.width))
        return Int(call(f"llvm.vector.reduce.and.v{self.width}i1", I1, below))

    def parts(self) -> list[ir.Value]:
        return self.rows

    def with_parts(self, parts: list[ir.Value]) -> "Floats":
        return Floats(parts)


FloatsLike = Floats | float


def lanewise(operation: Callable[..., ir.Value], *operands: FloatsLike) -> Floats:
    traced = [value for value in operands if isinstance(value, Floats)]
    kind = ir.VectorType(F32, max(value.width for value in traced))

    def row(value: FloatsLike, index: int) -> ir.Value:
        if not isinstance(value, Floats):
            return kind([float(value)] * kind.count)
        part = value.rows[index % len(value.rows)]
        return part if part.type == kind else splat(part, kind.count)

    count = max(len(value.rows) for value in traced)
    return Floats([operation(*(row(value, i) for value in operands)) for i in range(count)])


def splat(scalar: ir.Value, width: int) -> ir.Value:
    if isinstance(scalar.type, ir.VectorType):
        scalar = builder().extract_element(scalar, I32(0))
    lone = builder().insert_element(ir.VectorType(scalar.type, width)(None), scalar, I32(0))
    return builder().shuffle_vector(lone, lone, ir.VectorType(I32, width)(None))


def integers(like: ir.Value, value: int) -> ir.Value:
    return ir.VectorType(I32, like.type.count)([value] * like.type.count)


def bits(vector: ir.Value) -> ir.Value:
    return builder().bitcast(vector, ir.VectorType(I32, vector.type.count))


def fma(x: FloatsLike, y: FloatsLike, z: FloatsLike) -> Floats:
    return lanewise(lambda *v: _intrinsic("fmuladd", *v), x, y, z)


def where_less(x: FloatsLike, y: FloatsLike, then: FloatsLike, otherwise: FloatsLike) -> Floats:
    """A NaN is not less."""
    b = builder()
    return lanewise(lambda p, q, *v: b.select(b.fcmp_ordered("<", p, q), *v), x, y, then, otherwise)


def larger_magnitude(largest: Floats, value: Floats) -> Floats:
    """max(largest, |value|), where NaN is largest of all."""

    def compare_bits(p: ir.Value, q: ir.Value) -> ir.Value:
        larger = call(f"llvm.smax.v{p.type.count}i32", bits(p).type, bits(p), bits(q))
        return builder().bitcast(larger, p.type)

    return lanewise(compare_bits, largest, abs(value))


def sum_rows(x: Floats, y: Floats, total: Floats) -> Floats:
    """total + x * y, summed over rows."""
    for p, q in zip(x.rows, y.rows, strict=True):
        total = fma(Floats([p]), Floats([q]), total)
    return total


def fold_lanes(x: Floats, y: Floats, total: Floats) -> Floats:
    """total + x * y, with each row folded to the width of `total`."""
    for first in range(0, x.width, total.width):
        lanes = range(first, first + total.width)
        p, q = (Floats([_shuffle(v, v, lanes) for v in w.rows]) for w in (x, y))
        total = fma(p, q, total)
    return total


def sum_lanes(x: Floats) -> Floats:
    """One vector that holds the sum of each row, by a fixed tree."""

    def add_neighbours(p: ir.Value, q: ir.Value, count: int) -> ir.Value:
        return builder().fadd(*(_shuffle(p, q, range(odd, 2 * count, 2)) for odd in (0, 1)))

    rows = x.rows
    while len(rows) > 1:
        rows = [add_neighbours(rows[i], rows[i + 1], x.width) for i in range(0, len(rows), 2)]
    (sums,) = rows
    while sums.type.count > len(x.rows):
        sums = add_neighbours(sums, sums, sums.type.count // 2)
    return Floats([sums])


def repeated(x: Floats, width: int) -> Floats:
    """Each row over and over, until it is `width` wide."""
    return Floats([_shuffle(v, v, [lane % x.width for lane in range(width)]) for v in x.rows])


def first_lanes(count: Int, then: Floats, otherwise: float) -> Floats:
    """`then` in the first `count` lanes."""
    below = lanes_below(count, then.width)
    return lanewise(lambda *v: builder().select(below, *v), then, otherwise)


def lanes_below(count: Int, width: int) -> ir.Value:
    positions = ir.VectorType(I32, width)(list(range(width)))
    return builder().icmp_signed("<", positions, splat(builder().trunc(count.ir, I32), width))


def transposed(square: Floats) -> Floats:
    """Each round exchanges one bit of the row's number with that bit of the lane's."""
    rows, side = list(square.rows), square.width
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [lane + bit for lane in low]
        for row in (row for row in range(side) if not row & bit):
            pair = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = _shuffle(*pair, low), _shuffle(*pair, high)
    return Floats(rows)


def _shuffle(p: ir.Value, q: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder().shuffle_vector(p, q, ir.VectorType(I32, len(lanes))(list(lanes)))


def _intrinsic(name: str, *vectors: ir.Value) -> ir.Value:
    return call(f"llvm.{name}.v{vectors[0].type.count}f32", vectors[0].type, *vectors)
