"""Global and shared memory that check every access. Whatever was never written reads as NaN."""

import numpy as np

_SPACING = 1 << 44  # between the made-up addresses of two buffers
_NOBODY, _SEVERAL = -1, -2


class Fault(AssertionError):
    pass


def _elements(addresses, size, count, limit, what):
    """[threads, count] indices of elements of `size` bytes."""
    if (addresses % (size * count)).any():
        raise Fault(f"misaligned access to {what}")
    if addresses.min() < 0 or addresses.max() + size * count > limit:
        raise Fault(f"access outside {what}")
    return (addresses // size)[:, None] + np.arange(count)


def _require_alone(others, program, name):
    if ((others != _NOBODY) & (others != program)).any():
        raise Fault(f"a program reads what another overwrites in {name}")


class GlobalMemory:
    def __init__(self, inputs, outputs):
        self.inputs, self.names = inputs, list(inputs | outputs)
        self.bytes = [value.reshape(-1).view(np.uint8) for value in (inputs | outputs).values()]
        self.writers = {
            name: np.full(value.nbytes // 2, _NOBODY, np.int32) for name, value in outputs.items()
        }
        self.readers = {name: self.writers[name].copy() for name in outputs if name in inputs}

    def address_of(self, name):
        return self.names.index(name) * _SPACING + _SPACING // 2

    def read(self, addresses, dtype, count, threads):
        values = np.empty((len(addresses), count), dtype)
        for name, data, users, index in self._locate(addresses, dtype, count):
            if name not in self.inputs:
                writers = self.writers[name][index * dtype.itemsize // 2]
                if (writers != threads.program[users, None]).any():
                    raise Fault(f"a program reads what it did not write from the output {name}")
            if name in self.readers:
                self._note_read(name, index * dtype.itemsize // 2, threads.program[users, None])
            values[users] = data[index]
        return values

    def _note_read(self, name, places, program):
        """Programs run in any order, so only its one reader may overwrite a place of an input."""
        readers, before = self.readers[name], self.readers[name][places]
        _require_alone(self.writers[name][places], program, name)
        readers[places] = program
        shared = (before != _NOBODY) & (before != program) | (readers[places] != program)
        readers[places[shared]] = _SEVERAL

    def write(self, addresses, values, threads):
        for name, data, users, index in self._locate(addresses, values.dtype, values.shape[1]):
            if name not in self.writers:
                raise Fault(f"write to the input {name}")
            halves = values.itemsize // 2
            touched = (index[..., None] * halves + np.arange(halves)).reshape(len(index), -1)
            writers, program = self.writers[name], threads.program[users, None]
            if name in self.readers:
                _require_alone(self.readers[name][touched], program, name)
            before = writers[touched]
            writers[touched] = program
            if ((before != _NOBODY) & (before != program) | (writers[touched] != program)).any():
                raise Fault(f"two programs write one address of {name}")
            data[index] = values[users]

    def _locate(self, addresses, dtype, count):
        """Each buffer that is used: its name and elements, its users, and their indices."""
        buffers = addresses // _SPACING
        if buffers.min() < 0 or buffers.max() >= len(self.names):
            raise Fault("access outside every buffer")
        for which in np.flatnonzero(np.bincount(buffers)):
            name, data, users = self.names[which], self.bytes[which], buffers == which
            offsets = addresses[users] - self.address_of(name)
            index = _elements(offsets, dtype.itemsize, count, data.size, name)
            yield (
                name,
                data[: data.size // dtype.itemsize * dtype.itemsize].view(dtype),
                users,
                index,
            )


class SharedMemory:
    """Remembers who last wrote and read each half word, and when.

    Two threads' accesses are in order only across a barrier of their program, or of their warp if
    they share one. The clock ticks at every barrier.
    """

    def __init__(self, programs, warps, size):
        self.size, self.stride = size, -(-size // 16) * 16
        self.bytes = np.full(programs * self.stride, 255, np.uint8)
        self.clock = 0
        self.program_synced = np.zeros(programs, np.int32)
        self.warp_synced = np.zeros((programs, warps), np.int32)
        self.writes, self.reads = (_Uses(self.bytes.size // 2) for _ in range(2))
        self.awaited, self.unfenced = (np.zeros(self.bytes.size // 2, bool) for _ in range(2))

    def barrier(self, warps, whole_programs):
        """`warps` is a [programs, warps] mask of those that reach it."""
        self.clock += 1
        self.warp_synced[warps] = self.clock
        if whole_programs:
            self.program_synced[warps[:, 0]] = self.clock

    def fence(self, programs):
        """Shows `wgmma` what threads have stored."""
        self.unfenced.reshape(len(programs), -1)[programs] = False

    def read(self, addresses, dtype, count, threads, by_wgmma=False):
        index, halves = self._locate(addresses, dtype, count, threads)
        self._check(self.writes, halves, threads, "reads shared memory that another wrote")
        if by_wgmma and self.unfenced[halves].any():
            raise Fault("race: wgmma reads shared memory that was stored with no fence")
        self._record(self.reads, halves, threads)
        return self.bytes.view(dtype)[index]

    def start_copy(self, addresses, values, threads):
        """Nobody may use the place until `end_copy`."""
        self.write(addresses, values, threads)
        self.awaited[self._locate(addresses, values.dtype, values.shape[1], threads)[1]] = True

    def end_copy(self, addresses, values, threads):
        _, halves = self._locate(addresses, values.dtype, values.shape[1], threads)
        self.awaited[halves] = self.unfenced[halves] = False
        self._record(self.writes, halves, threads)

    def write(self, addresses, values, threads):
        index, halves = self._locate(addresses, values.dtype, values.shape[1], threads)
        self.unfenced[halves] = True
        for uses in (self.writes, self.reads):
            self._check(uses, halves, threads, "writes shared memory that another used")
        self._record(self.writes, halves, threads)
        memory, bits = (v.view(f"u{values.itemsize}") for v in (self.bytes, values))
        memory[index] = bits
        if (memory[index] != bits).any():
            raise Fault("race: two threads write different values to one place in shared memory")

    def _rivals(self, uses, halves, threads):
        """Where an earlier use by another warp, or by another lane, may not have ended."""
        when = uses.when[halves]
        recent = when >= self.program_synced[threads.program][:, None]
        if not recent.any():
            return recent, recent
        other_warp = recent & (uses.warp[halves] != threads.warp[:, None])
        unsynced = when >= self.warp_synced[threads.program, threads.warp][:, None]
        return other_warp, unsynced & (uses.lane[halves] != threads.lane[:, None])

    def _check(self, uses, halves, threads, what):
        if self.awaited[halves].any():
            raise Fault("race: shared memory is used before a copy to it has been waited for")
        for who, rivals in zip(("warp", "lane"), self._rivals(uses, halves, threads), strict=True):
            if rivals.any():
                raise Fault(f"race: a {who} {what} since the last barrier")

    def _record(self, uses, halves, threads):
        earlier = self._rivals(uses, halves, threads)
        uses.when[halves] = self.clock
        for owners, own, rivals in zip(
            (uses.warp, uses.lane), (threads.warp, threads.lane), earlier, strict=True
        ):
            owners[halves] = own[:, None]
            owners[halves[rivals | (owners[halves] != own[:, None])]] = _SEVERAL

    def _locate(self, addresses, dtype, count, threads):
        index = _elements(addresses, dtype.itemsize, count, self.size, "shared memory")
        index += (threads.program * (self.stride // dtype.itemsize))[:, None]
        first = index[:, :1] * dtype.itemsize // 2
        return index, first + np.arange(-(-dtype.itemsize * count // 2))


class _Uses:
    def __init__(self, size):
        self.when = np.full(size, -1, np.int32)
        self.warp, self.lane = (np.full(size, _NOBODY, np.int8) for _ in range(2))
