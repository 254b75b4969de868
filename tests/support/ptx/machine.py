"""Executes PTX for every thread of a grid at once. An opcode that it does not know is an error.

Threads that branch apart wait for each other: the lowest program counter always runs next.
"""

import operator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.ptx import matrices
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
_TF32_BITS = np.uint32(0xFFFFE000)


def _divide(p, q):
    return p / q if p.dtype.kind == "f" else np.sign(p) * np.sign(q) * (abs(p) // abs(q))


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


class _Background:
    """Work that threads start, commit in groups, and later wait for."""

    def __init__(self):
        self.started = []

    def start(self, threads, end):
        """`end` is called with each mask of those `threads` that come to wait for it."""
        self.started.append((threads.copy(), np.zeros(len(threads), int), end))

    def commit(self, threads):
        for _, commits, _ in self.started:
            commits += threads

    def wait(self, threads, later_groups):
        for running, commits, end in self.started:
            if (done := running & threads & (commits > later_groups)).any():
                end(done)
                running &= ~done
        self.started = [work for work in self.started if work[0].any()]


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
        self.constants = {}
        self.copies, self.products = _Background(), _Background()

    @property
    def taking_part(self):
        return np.ones(self.size, bool) if self.active is None else self.active

    def among(self, chosen):
        return Threads(*(v[chosen] for v in self.threads))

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
        if (operand, dtype) not in self.constants:
            self.constants[operand, dtype] = self._constant(operand, dtype)
        return self.constants[operand, dtype]

    def _constant(self, operand, dtype):
        if operand.startswith("%"):  # never written, so any value would be right
            return np.full(self.size, -1).astype(f"i{dtype.itemsize}").view(dtype)
        if "_param_" in operand:  # its address, for which its position stands
            return np.full(self.size, int(operand.rsplit("_", 1)[1]), dtype)
        if operand.startswith("0f"):
            return np.full(self.size, int(operand[2:], 16), U32).view(dtype)
        bits = np.full(self.size, int(operand.rstrip("U"), 0) % 2**64, np.uint64)
        return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, register, value):
        if self.active is not None and register in self.registers:
            value = np.where(self.active, value, self.registers[register].view(value.dtype))
        self.registers[register] = value

    def _elementwise(self, function, modifiers, result, *operands):
        if "NaN" in modifiers:
            function = {np.fmin: np.minimum, np.fmax: np.maximum}[function]
        if modifiers[-1].endswith("x2"):
            halves = (self.get(v, U32).view(TYPES[modifiers[-1][:-2]]) for v in operands)
            return self.put(result, function(*halves).view(U32))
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
        if (rounding, to) == (["rna"], "tf32"):
            value = self.get(sources[0], U32)
            finite = np.isfinite(value.view(np.float32))
            return self.put(result, np.where(finite, value + 0x1000, value) & _TF32_BITS)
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
        source = self.get(lane, S32) % 32
        if (modifiers[1], clamp) == ("up", "0"):
            source = np.where(source <= self.lane, self.lane - source, self.lane)
        elif (modifiers[1], clamp) == ("bfly", "31"):
            source = source ^ self.lane
        elif (modifiers[1], clamp) != ("idx", "31"):
            raise NotImplementedError("this form of shfl")
        self.put(result, self.get(value, U32)[self.thread - self.lane + source])

    def _bar(self, modifiers, *_):
        whole_programs = "warp" not in modifiers
        arrived = self.taking_part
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
            shared = memory is self.memory["shared"]
            self.watch(Access(shared, store, addresses, size, self.taking_part))
        return slice(None) if self.active is None else self.active

    def _read(self, memory, addresses, dtype, registers):
        on = self._accessing(memory, False, addresses, dtype.itemsize * len(registers))
        values = np.zeros((len(registers), self.size), dtype)
        values[:, on] = memory.read(addresses[on], dtype, len(registers), self.among(on)).T
        for register, value in zip(registers, values, strict=True):
            self.put(register, value if dtype.itemsize > 1 else value.astype(f"{dtype.kind}2"))

    def _write(self, memory, addresses, dtype, registers):
        on = self._accessing(memory, True, addresses, dtype.itemsize * len(registers))
        values = np.stack([self.get(register, dtype)[on] for register in registers], 1)
        memory.write(addresses[on], values, self.among(on))

    def _ld(self, modifiers, result, operand):
        dtype = TYPES[modifiers[-1]]
        if modifiers[0].startswith("param"):
            values = np.take(self.parameters, self.get(operand[1:-1], S32), mode="clip")
            wide = np.dtype(f"{dtype.kind}8") if result.startswith("%rd") else dtype
            return self.put(result, values.astype(wide))
        self._read(*self._addresses(modifiers, operand), dtype, _listed(result))

    def _prefetch(self, modifiers, operand):
        """Only a hint, whatever its address."""

    def _st(self, modifiers, operand, source):
        self._write(*self._addresses(modifiers, operand), TYPES[modifiers[-1]], _listed(source))

    def _cp(self, modifiers, *operands):
        if modifiers[1] == "commit_group":
            return self.copies.commit(self.taking_part)
        if modifiers[1] == "wait_group":
            return self.copies.wait(self.taking_part, int(operands[0]))
        (shared, targets), size = self._addresses(["shared"], operands[0]), int(operands[2], 0)
        memory, sources = self._addresses(["global"], operands[1])
        on, wanted = self.taking_part, self.get(operands[-1], U32)
        if (wanted[on] % size).any():
            raise NotImplementedError("a copy of only some bytes")
        self._accessing(shared, True, targets, size)
        values = np.zeros((self.size, size // 4), U32)
        self.active = reading = on & (wanted > 0)
        if reading.any():
            self._accessing(memory, False, sources, size)
            values[reading] = memory.read(sources[reading], U32, size // 4, self.among(reading))
        shared.start_copy(targets[on], values[on], self.among(on))
        self.copies.start(on, lambda on: shared.end_copy(targets[on], values[on], self.among(on)))

    def _fence(self, modifiers):
        if modifiers[:2] != ("proxy", "async"):
            raise NotImplementedError("this form of fence")
        self.memory["shared"].fence(self.taking_part[:: self.program_size])

    def _ldmatrix(self, modifiers, results, operand):
        for register, memory, addresses in self._matrix_rows(modifiers, results, operand):
            self._read(memory, addresses, U32, ["%matrix"])
            self.put(register, self._as_held("%matrix", modifiers))

    def _stmatrix(self, modifiers, operand, sources):
        for register, memory, addresses in self._matrix_rows(modifiers, sources, operand):
            self.put("%matrix", self._as_held(register, modifiers))
            self._write(memory, addresses, U32, ["%matrix"])

    def _matrix_rows(self, modifiers, registers, operand):
        """Eight lanes name the 16-byte rows of each matrix, and four lanes share each row."""
        memory, rows = self._addresses(modifiers, operand)
        for i, register in enumerate(_listed(registers)):
            row = rows[self.thread - self.lane + 8 * i + self.lane // 4]
            if (row[self.taking_part] % 16).any():
                raise Fault("misaligned access to shared memory")
            yield register, memory, row + self.lane % 4 * 4

    def _as_held(self, register, modifiers):
        value = self.get(register, U32)
        if "trans" in modifiers:
            return value.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1).view(U32)
        return value

    def _operand(self, registers, kind, down):
        values = np.stack([self.get(register, U32) for register in registers])[..., None]
        values = (
            (values & _TF32_BITS).view(np.float32) if kind == "tf32" else values.view(TYPES[kind])
        )
        return matrices.from_fragments(values, down)

    def _accumulate(self, results, left, right, addends):
        """Sums lie in pairs of registers, as 16-bit operands lie in one."""
        addend = 0
        if addends:
            pairs = np.stack([self.get(register, TYPES["f32"]) for register in addends])
            addend = matrices.from_fragments(pairs.reshape(-1, 2, self.size).swapaxes(1, 2), 2)
        pairs = matrices.to_fragments(matrices.multiply_add(left, right, addend), 2, 2)
        values = np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(-1, self.size)
        for register, value in zip(results, values, strict=True):
            self.put(register, value)

    def _mma(self, modifiers, results, left, right, addends):
        *_, shape, _, _, total, kind, _, _ = modifiers
        if (shape, total) != ("m16n8k8" if kind == "tf32" else "m16n8k16", "f32"):
            raise NotImplementedError("this form of mma")
        left, right = self._operand(left, kind, 2), self._operand(right, kind, 1)
        self._accumulate(results, left, right, addends)

    def _wgmma(self, modifiers, *operands):
        """Sums are there at once, since the assembler guards registers, unlike shared memory."""
        if modifiers[0] == "commit_group":
            self.products.commit(self.taking_part)
        elif modifiers[0] == "wait_group":
            self.products.wait(self.taking_part, int(operands[0]))
        elif modifiers[0] == "mma_async":
            results, left, right, adds, *scales, right_transposed = operands
            kind, warps = modifiers[-1], self.threads.warp[::32, None]
            if scales[:2] != ["1", "1"] or kind == "tf32":
                raise NotImplementedError("this form of wgmma")
            if isinstance(left, list):
                left = self._operand(left, kind, 2)
            else:
                left = self._described(left, warps % 4 * 16 + np.arange(16), scales[2], kind)
            columns = 0 * warps + np.arange(2 * len(results))
            right = self._described(right, columns, right_transposed, kind)
            (adds,) = np.unique(self.get(adds, TYPES["pred"])[self.taking_part])
            self._accumulate(results, left, right, results if adds else None)

    def _described(self, descriptor, rows, transposed, kind):
        """An operand in shared memory, which is read until the product has been waited for."""
        on, transposed = self.taking_part[::32], transposed == "1"
        addresses = np.zeros((*rows.shape, 16), S64)
        descriptors = self.get(descriptor, TYPES["u64"])[::32]
        addresses[on] = matrices.described(descriptors[on], rows[on], transposed)
        runs = (addresses.swapaxes(1, 2) if transposed else addresses)[..., ::8]

        def read(warps):
            first = np.flatnonzero(warps).repeat(runs[0].size) * 32
            readers = self.among(first)._replace(lane=np.full(len(first), -1))
            found = self.memory["shared"].read(runs[warps].ravel(), TYPES["u16"], 8, readers, True)
            found = found.reshape(warps.sum(), runs.shape[1], -1)
            return found.swapaxes(1, 2) if transposed else found

        def end(threads):
            if (read(threads[::32]) != values[threads[::32]]).any():
                raise Fault("race: shared memory changes while wgmma reads it")

        values = np.zeros(addresses.shape, np.uint16)
        values[on] = read(on)
        self.products.start(self.taking_part, end)
        return values.view(TYPES[kind])


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]
