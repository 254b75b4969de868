"""Executes PTX for every thread of a grid at once. An opcode that it does not know is an error.

Threads that branch apart wait for each other: the lowest program counter always runs next.
"""

import operator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.ptx.memory import Fault, GlobalMemory, SharedMemory
from tests.support.ptx.syntax import parse

TYPES = {
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    "pred": np.dtype(bool),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
U32, S32, S64 = TYPES["u32"], TYPES["s32"], TYPES["s64"]


def _divide(p, q):
    return np.sign(p) * np.sign(q) * (abs(p) // abs(q))


ELEMENTWISE = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda p, q, r: p * q + r,
    "fma": lambda p, q, r: (p.astype(np.float64) * q + r).astype(np.float32),
    "div": _divide,
    "rem": np.fmod,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}


class Threads(NamedTuple):
    program: np.ndarray
    warp: np.ndarray
    lane: np.ndarray


class Access(NamedTuple):
    """One load or store, by each thread of the grid that is `active`."""

    shared: bool
    store: bool
    addresses: np.ndarray
    size: int
    active: np.ndarray


def run(ptx, shared_bytes, programs, warps, parameters, inputs, outputs, watch=None):
    """Fills the `outputs`. Each of the `parameters` is an integer or the name of a buffer."""
    machine = _Machine(shared_bytes, programs, warps, parameters, inputs, outputs)
    machine.watch = watch
    with np.errstate(all="ignore"):
        machine.run(*parse(ptx))


class _Machine:
    def __init__(self, shared_bytes, programs, warps, parameters, inputs, outputs):
        self.size, self.program_size = programs * warps * 32, warps * 32
        self.thread = np.arange(self.size)
        self.lane = self.thread % 32
        program, local = np.divmod(self.thread, self.program_size)
        self.threads = Threads(program, local // 32, self.lane)
        self.memory = {
            "global": GlobalMemory(inputs, outputs),
            "shared": SharedMemory(programs, warps, shared_bytes),
        }
        locate = self.memory["global"].address_of
        self.parameters = [locate(p) if isinstance(p, str) else p for p in parameters]
        special = {"%tid.x": local, "%ctaid.x": program, "%laneid": self.lane, "global_smem": 0}
        self.registers = {name: np.full(self.size, value, U32) for name, value in special.items()}
        self.active = None  # a mask of threads, or None for all of them

    def run(self, code, labels):
        counter, waiting, running = 0, {}, None
        while True:
            if counter in waiting:
                running = running | waiting.pop(counter)
                running = None if running.all() else running
            guard, name, modifiers, operands = code[counter]
            counter += 1
            self.active = running
            if guard:
                holds = self.registers[guard.lstrip("!")] ^ guard.startswith("!")
                self.active = holds if running is None else holds & running
                if not self.active.any():
                    continue
            if name in ("bra", "ret"):
                everyone = np.ones(self.size, bool)
                leaving = everyone if self.active is None else self.active
                staying = (everyone if running is None else running) & ~leaving
                targets = {labels[operands[0]]: leaving} if name == "bra" else {}
                for target, threads in (*targets.items(), (counter, staying)):
                    if threads.any():
                        waiting[target] = waiting.get(target, False) | threads
                if not waiting:
                    return
                counter, running = min(waiting), ~everyone
            elif name in ELEMENTWISE:
                self._elementwise(ELEMENTWISE[name], modifiers, *operands)
            else:
                getattr(self, f"_{name}")(modifiers, *operands)

    def get(self, operand, dtype):
        if (value := self.registers.get(operand)) is not None:
            if value.itemsize > dtype.itemsize:
                value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
            return value.view(dtype)
        if operand.startswith("%"):  # never written, so any value would be right
            return np.full(self.size, -1).astype(f"i{dtype.itemsize}").view(dtype)
        if operand.startswith("0f"):
            return np.full(self.size, int(operand[2:], 16), U32).view(dtype)
        bits = np.full(self.size, int(operand.rstrip("U"), 0) % 2**64, np.uint64)
        return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, register, value):
        if self.active is not None and register in self.registers:
            value = np.where(self.active, value, self.registers[register].view(value.dtype))
        self.registers[register] = value

    def _elementwise(self, function, modifiers, result, *operands):
        dtype = TYPES[modifiers[-1]]
        if "wide" not in modifiers and "hi" not in modifiers:
            return self.put(result, function(*(self.get(v, dtype) for v in operands)))
        if dtype.itemsize == 8:
            raise NotImplementedError("128-bit products")
        wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        factors = [self.get(v, dtype).astype(wide) for v in operands[:2]]
        value = function(*factors, *(self.get(v, wide) for v in operands[2:]))
        self.put(
            result, (value >> 8 * dtype.itemsize).astype(dtype) if "hi" in modifiers else value
        )

    def _mov(self, modifiers, result, source):
        dtype = TYPES[modifiers[-1]]
        if isinstance(result, list):
            parts = self.get(source, dtype).view(f"u{dtype.itemsize // len(result)}")
            for register, part in zip(result, parts.reshape(self.size, -1).T, strict=True):
                self.put(register, part.copy())
        elif isinstance(source, list):
            part = np.dtype(f"u{dtype.itemsize // len(source)}")
            self.put(result, np.stack([self.get(v, part) for v in source], 1).view(dtype)[:, 0])
        else:
            self.put(result, self.get(source, dtype))

    def _cvt(self, modifiers, result, *sources):
        *rounding, to, source_type = modifiers
        if rounding not in ([], ["rn"]):
            raise NotImplementedError(f"cvt.{rounding}")
        values = [
            self.get(v, TYPES[source_type]).astype(TYPES[to.removesuffix("x2")]) for v in sources
        ]
        self.put(result, np.stack(values[::-1], 1).view(U32)[:, 0] if "x2" in to else values[0])

    def _setp(self, modifiers, result, p, q):
        test, kind = modifiers
        if kind.endswith("x2"):
            p, q = (self.get(v, U32).view(TYPES[kind[:-2]]) for v in (p, q))
        else:
            p, q = (self.get(v, TYPES[kind]) for v in (p, q))
        holds = getattr(operator, test.removesuffix("u"))(p, q)
        holds = np.where((p != p) | (q != q), test.endswith("u"), holds).reshape(self.size, -1)
        for register, outcome in zip(result.split("|"), holds.T, strict=True):
            self.put(register, outcome)

    def _selp(self, modifiers, result, p, q, test):
        dtype = TYPES[modifiers[-1]]
        self.put(result, np.where(self.registers[test], self.get(p, dtype), self.get(q, dtype)))

    def _shl(self, modifiers, result, value, amount, shift=np.left_shift):
        dtype = TYPES[modifiers[-1]]
        amount = np.minimum(self.get(amount, U32), 64).astype(dtype)
        self.put(result, shift(self.get(value, dtype), amount))

    def _shr(self, modifiers, *operands):
        self._shl(modifiers, *operands, shift=np.right_shift)

    def _bfe(self, modifiers, result, value, start, width):
        dtype = TYPES[modifiers[-1]]
        spare = 8 * dtype.itemsize - int(width)
        self.put(result, self.get(value, dtype) << (spare - int(start)) >> spare)

    def _prmt(self, modifiers, result, low, high, selector):
        source = np.stack([self.get(v, U32) for v in (low, high)], 1).view(np.uint8)
        picks = self.get(selector, S32)[:, None] >> np.arange(0, 16, 4) & 15
        if modifiers != ("b32",) or (picks > 7).any():
            raise NotImplementedError("this form of prmt")
        self.put(result, np.take_along_axis(source, picks, 1).view(U32)[:, 0])

    def _shfl(self, modifiers, result, value, lane, clamp, members):
        if modifiers[1] not in ("bfly", "idx") or clamp != "31":
            raise NotImplementedError("this form of shfl")
        source = self.get(lane, S32) % 32 ^ (self.lane if modifiers[1] == "bfly" else 0)
        self.put(result, self.get(value, U32)[self.thread - self.lane + source])

    def _bar(self, modifiers, *_):
        whole_programs = "warp" not in modifiers
        arrived = np.ones(self.size, bool) if self.active is None else self.active
        parties = arrived.reshape(-1, self.program_size if whole_programs else 32)
        if (parties.any(1) != parties.all(1)).any():
            raise Fault("only some of the threads that a barrier waits for reach it")
        warps = arrived.reshape(-1, self.program_size)[:, ::32]
        self.memory["shared"].barrier(warps, whole_programs)

    _barrier = _bar

    def _addresses(self, modifiers, operand):
        """The memory that an instruction names, and every thread's address in it."""
        space = "shared" if any(m.startswith("shared") for m in modifiers) else "global"
        base, _, offset = operand[1:-1].partition("+")
        addresses = self.get(base, S32 if space == "shared" else S64).astype(S64)
        return self.memory[space], addresses + int(offset or 0)

    def _accessing(self, memory, store, addresses, size):
        """The threads that take part."""
        if self.watch:
            active = np.ones(self.size, bool) if self.active is None else self.active
            self.watch(Access(memory is self.memory["shared"], store, addresses, size, active))
        return slice(None) if self.active is None else self.active

    def _read(self, memory, addresses, dtype, registers):
        on = self._accessing(memory, False, addresses, dtype.itemsize * len(registers))
        values = np.zeros((len(registers), self.size), dtype)
        threads = Threads(*(v[on] for v in self.threads))
        values[:, on] = memory.read(addresses[on], dtype, len(registers), threads).T
        for register, value in zip(registers, values, strict=True):
            self.put(register, value)

    def _write(self, memory, addresses, dtype, registers):
        on = self._accessing(memory, True, addresses, dtype.itemsize * len(registers))
        values = np.stack([self.get(register, dtype)[on] for register in registers], 1)
        memory.write(addresses[on], values, Threads(*(v[on] for v in self.threads)))

    def _ld(self, modifiers, result, operand):
        dtype = TYPES[modifiers[-1]]
        if modifiers[0].startswith("param"):
            value = self.parameters[int(operand[1:-1].rsplit("_", 1)[1])]
            wide = np.dtype(f"{dtype.kind}8") if result.startswith("%rd") else dtype
            return self.put(result, np.full(self.size, value, wide))
        self._read(*self._addresses(modifiers, operand), dtype, _listed(result))

    def _st(self, modifiers, operand, source):
        self._write(*self._addresses(modifiers, operand), TYPES[modifiers[-1]], _listed(source))

    def _ldmatrix(self, modifiers, results, operand):
        self._by_matrix(self._read, modifiers, results, operand)

    def _stmatrix(self, modifiers, operand, sources):
        self._by_matrix(self._write, modifiers, sources, operand)

    def _by_matrix(self, access, modifiers, registers, operand):
        """Eight lanes name the 16-byte rows of each matrix, and four lanes share each row."""
        memory, rows = self._addresses(modifiers, operand)
        if "trans" in modifiers:
            raise NotImplementedError("transposed matrices")
        for i, register in enumerate(_listed(registers)):
            row = rows[self.thread - self.lane + 8 * i + self.lane // 4]
            if (row % 16).any():
                raise Fault("misaligned access to shared memory")
            access(memory, row + self.lane % 4 * 4, U32, [register])


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]
