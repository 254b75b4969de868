"""The two kinds of array that a kernel touches: XLA's buffers, and its own scratch space."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from llvmlite import ir

from mamba_scan._rounding import ceil_div
from mamba_scan.targets.cpu import emit
from mamba_scan.targets.cpu.emit import I8, I16, I32, VOID, Int, IntLike, builder, call, pointer
from mamba_scan.targets.cpu.simd import F32, Floats, bits, integers, lanes_below

CACHE_LINE = 64
_FEW_LANES = 4  # which are stored faster one by one than through a mask


class Span(NamedTuple):
    """An index that picks `size` consecutive positions, and so makes that many rows."""

    first: IntLike
    size: int


class Lanes(NamedTuple):
    """An index that picks a vector from the last axis, of which `valid` lanes exist."""

    first: IntLike
    width: int
    valid: Int | None = None


def _offset(shape: Sequence[IntLike], index: Sequence[IntLike]) -> IntLike:
    offset: IntLike = 0
    for size, position in zip(shape, index, strict=True):
        offset = offset * size + position
    return offset


class Buffer:
    """A row-major array of XLA's. Reads widen to float32 and writes round to nearest even."""

    def __init__(self, address: Int, dtype: str, shape: Sequence[IntLike]) -> None:
        self.address, self.dtype, self.shape = address, dtype, shape
        self.itemsize = jnp.dtype(dtype).itemsize

    def at(self, *index: IntLike) -> Int:
        return self.address + _offset(self.shape, index) * self.itemsize

    @property
    def size(self) -> Int:
        return functools.reduce(Int.__mul__, self.shape, Int(self.itemsize))

    def is_set(self, *index: IntLike) -> Int:
        return emit.load(self.at(*index), I8).differs(0)

    def integer(self, *index: IntLike) -> Int:
        """From an array of int32."""
        return Int(builder().sext(builder().load(pointer(self.at(*index)), typ=I32), emit.I64))

    def read(self, *index: IntLike, lanes: Lanes) -> Floats:
        """Lanes that do not exist read as zero."""
        b, where, kind = builder(), pointer(self.at(*index, lanes.first)), self._vector(lanes)
        if lanes.valid is None:
            return self._widen(b.load(where, typ=kind, align=1))
        raw = emit.Variable(Floats([kind(None)]))
        for whole in emit.either(lanes.valid >= lanes.width):
            if whole:
                raw.value = Floats([b.load(where, typ=kind, align=1)])
            else:
                name = f"llvm.masked.load.v{lanes.width}{kind.element.intrinsic_name}.p0"
                raw.value = Floats([call(name, kind, where, I32(1), _mask(lanes), kind(None))])
        return self._widen(raw.value.rows[0])

    def write(self, value: Floats, *index: IntLike, lanes: Lanes) -> None:
        where, raw = pointer(self.at(*index, lanes.first)), self._narrow(value.rows[0])
        for whole in [True] if lanes.valid is None else emit.either(lanes.valid >= lanes.width):
            if whole:
                builder().store(raw, where, align=1)
            elif lanes.width <= _FEW_LANES:
                assert lanes.valid is not None
                for i in range(lanes.width - 1):
                    with emit.when(lanes.valid > i):
                        lane = builder().extract_element(raw, I32(i))
                        builder().store(lane, pointer(self.at(*index, lanes.first + i)), align=1)
            else:
                name = f"llvm.masked.store.v{lanes.width}{raw.type.element.intrinsic_name}.p0"
                call(name, VOID, raw, where, I32(1), _mask(lanes))

    def prefetch(self, *index: IntLike, width: int) -> None:
        """Into the second-level cache. The address need not exist.

        It counts from the end, since a line at a ragged start came with the values before it.
        """
        for offset in range(width * self.itemsize - 1, -1, -CACHE_LINE):
            where = pointer(self.at(*index) + offset)
            call("llvm.prefetch.p0", VOID, where, I32(0), I32(2), I32(1))

    def _vector(self, lanes: Lanes) -> ir.VectorType:
        return ir.VectorType(F32 if self.dtype == "float32" else I16, lanes.width)

    def _widen(self, raw: ir.Value) -> Floats:
        b, wide = builder(), ir.VectorType(F32, raw.type.count)
        if self.dtype == "bfloat16":
            raw = b.bitcast(b.shl(b.zext(raw, integers(raw, 0).type), integers(raw, 16)), wide)
        elif self.dtype == "float16":
            raw = b.fpext(b.bitcast(raw, ir.VectorType(ir.HalfType(), wide.count)), wide)
        return Floats([raw])

    def _narrow(self, value: ir.Value) -> ir.Value:
        b, narrow = builder(), ir.VectorType(I16, value.type.count)
        if self.dtype == "float16":
            return b.bitcast(b.fptrunc(value, ir.VectorType(ir.HalfType(), narrow.count)), narrow)
        if self.dtype == "bfloat16":
            odd = b.and_(b.lshr(bits(value), integers(value, 16)), integers(value, 1))
            nearest = b.add(b.add(bits(value), integers(value, 0x7FFF)), odd)
            is_nan = b.fcmp_unordered("uno", value, value)
            high = b.select(is_nan, integers(value, 0x7FC0), b.lshr(nearest, integers(value, 16)))
            return b.trunc(high, narrow)
        return value


def _mask(lanes: Lanes) -> ir.Value:
    assert lanes.valid is not None
    return lanes_below(lanes.valid, lanes.width)


Index = IntLike | Span | tuple[IntLike | Span, ...]


class Scratch:
    """An array whose elements are float32 vectors."""

    def __init__(self, address: Int, shape: Sequence[int], width: int) -> None:
        self.address, self.shape, self.width = address, shape, width

    def __getitem__(self, index: Index) -> Floats:
        kind = ir.VectorType(F32, self.width)
        return Floats([builder().load(at, typ=kind, align=self._align) for at in self._rows(index)])

    def __setitem__(self, index: Index, value: Floats) -> None:
        for at, row in zip(self._rows(index), value.rows, strict=True):
            builder().store(row, at, align=self._align)

    def as_vectors_of(self, width: int) -> "Scratch":
        """The same memory, with neighbours on the last axis joined."""
        *outer, last = self.shape
        return Scratch(self.address, (*outer, last * self.width // width), width)

    def clear(self) -> None:
        size = emit.word(4 * self.width * math.prod(self.shape))
        call("llvm.memset.p0.i64", VOID, pointer(self.address), I8(0), size, emit.I1(0))

    @property
    def _align(self) -> int:
        return min(4 * self.width, CACHE_LINE)

    def _rows(self, index: Index) -> list[ir.Value]:
        axes = [index] if isinstance(index, Span) or not isinstance(index, tuple) else index
        count = max((axis.size for axis in axes if isinstance(axis, Span)), default=1)
        rows = ([i.first + r if isinstance(i, Span) else i for i in axes] for r in range(count))
        return [pointer(self.address, _offset(self.shape, at) * (4 * self.width)) for at in rows]


class Arena:
    """Deals out one thread's scratch space, and counts how much that takes."""

    def __init__(self, address: Int) -> None:
        self.address, self.size = address, 0

    def array(self, *shape: int, width: int) -> Scratch:
        array = Scratch(self.address + self.size, shape, width)
        # An odd number of lines, or equal indices of two arrays would share a cache set.
        self.size += (ceil_div(4 * width * math.prod(shape), CACHE_LINE) | 1) * CACHE_LINE
        return array
