"""Integers, memory and control flow for kernels that are traced to LLVM IR.

As in JAX, running the Python writes the program: the body of `for i in loop(n)` runs once and
becomes a loop, `with when(test)` becomes a branch, and a plain `if` is settled while tracing.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, Protocol, Self, TypeVar

from llvmlite import ir

from mamba_scan._rounding import ceil_div

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    return _builder.get()


def _arithmetic(instruction: str, reflected: bool = False) -> Callable[["Int", "IntLike"], "Int"]:
    def apply(left: "Int", right: "IntLike") -> "Int":
        operands = (left.ir, word(right))
        return Int(getattr(builder(), instruction)(*operands[:: -1 if reflected else 1]))

    return apply


def _comparison(operator: str) -> Callable[["Int", "IntLike"], "Int"]:
    return lambda left, right: Int(builder().icmp_signed(operator, left.ir, word(right)))


class Int:
    """A 64-bit integer or address, or the outcome of a comparison."""

    def __init__(self, value: "ir.Value | int") -> None:
        self.ir = I64(value) if isinstance(value, int) else value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __invert__(self) -> "Int":
        return Int(builder().not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("A traced value is unknown while tracing; branch on it with `when`.")

    def select(self, if_true: "IntLike", if_false: "IntLike") -> "Int":
        return Int(builder().select(self.ir, word(if_true), word(if_false)))

    def parts(self) -> list[ir.Value]:
        return [self.ir]

    def with_parts(self, parts: list[ir.Value]) -> "Int":
        return Int(parts[0])


IntLike = Int | int


def word(value: IntLike) -> ir.Value:
    return value.ir if isinstance(value, Int) else I64(value)


def minimum(left: Int, right: IntLike) -> Int:
    return (left < right).select(left, right)


def pointer(address: Int, offset: IntLike = 0) -> ir.Value:
    """An offset that is given apart from its base can be folded into the instruction."""
    base = builder().inttoptr(address.ir, POINTER)
    return builder().gep(base, [word(offset)], inbounds=True, source_etype=I8)


def load(address: Int, kind: ir.IntType = I64) -> Int:
    return Int(builder().zext(builder().load(pointer(address), typ=kind), I64))


def store(address: Int, value: IntLike, kind: ir.IntType = I64) -> None:
    builder().store(builder().trunc(word(value), kind), pointer(address))


def fetch_add(address: Int, amount: IntLike) -> Int:
    return Int(builder().atomic_rmw("add", pointer(address), word(amount), "acq_rel"))


def _slot(kind: ir.Type) -> ir.Value:
    with builder().goto_entry_block():
        return builder().alloca(kind)


def stack(size: int) -> Int:
    """The address of `size` zeroed bytes that last until the function returns."""
    kind = ir.ArrayType(I64, ceil_div(size, 8))
    slot = _slot(kind)
    builder().store(kind(None), slot)
    return address_of(slot)


def address_of(symbol: ir.Value) -> Int:
    return Int(builder().ptrtoint(symbol, I64))


def text(message: str) -> Int:
    """The address of a C string."""
    data, module = bytearray(message.encode() + b"\0"), builder().module
    constant = ir.Constant(ir.ArrayType(I8, len(data)), data)
    symbol = ir.GlobalVariable(module, constant.type, module.get_unique_name("text"))
    symbol.initializer, symbol.global_constant, symbol.linkage = constant, True, "private"
    return address_of(symbol)


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    module, kind = builder().module, ir.FunctionType(result, [value.type for value in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def call_at(address: Int, *arguments: IntLike) -> Int:
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    callee = builder().inttoptr(address.ir, kind.as_pointer())
    return Int(builder().call(callee, [word(value) for value in arguments]))


def define(module: ir.Module, name: str, arity: int, body: Callable[..., Any]) -> ir.Function:
    """Traces `body` into a C function from words to a word: zero, unless it calls `leave`."""
    function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
    function.attributes.add("nounwind")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    token = _builder.set(ir.IRBuilder(start))
    try:
        body(*map(Int, function.args))
        leave(0)
    finally:
        _builder.reset(token)
    return function


def leave(result: IntLike) -> None:
    builder().ret(word(result))


def when(test: Int) -> AbstractContextManager[Any]:
    return builder().if_then(test.ir)


def either(test: Int) -> Iterator[bool]:
    """Traces the body of a `for` twice: once for where `test` holds, once for where it does not."""
    with builder().if_else(test.ir, likely=True) as branches:
        for outcome, branch in zip((True, False), branches, strict=True):
            with branch:
                yield outcome


@contextmanager
def while_loop(test: Callable[[], Int]) -> Iterator[None]:
    b = builder()
    head, body, end = (b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    b.cbranch(test().ir, body, end)
    b.position_at_end(body)
    yield
    b.branch(head)
    b.position_at_end(end)


def loop(stop: IntLike, step: int = 1) -> Iterator[Int]:
    """`range(0, stop, step)`."""
    counter = Variable(Int(0))
    with while_loop(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def countdown(stop: Int) -> Iterator[Int]:
    """`reversed(range(stop))`."""
    return (stop - 1 - done for done in loop(stop))


class _Traced(Protocol):
    def parts(self) -> list[ir.Value]: ...
    def with_parts(self, parts: list[ir.Value]) -> Self: ...


T = TypeVar("T", bound=_Traced)


class Variable(Generic[T]):
    """A value that changes inside a loop or branch. LLVM keeps it in registers."""

    def __init__(self, initial: T) -> None:
        self._like = initial
        self._slots = [_slot(part.type) for part in initial.parts()]
        self.value = initial

    @property
    def value(self) -> T:
        return self._like.with_parts([builder().load(slot) for slot in self._slots])

    @value.setter
    def value(self, new: T) -> None:
        for part, slot in zip(new.parts(), self._slots, strict=True):
            builder().store(part, slot)
