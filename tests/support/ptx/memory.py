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


class GlobalMemory:
    def __init__(self, inputs, outputs):
        self.inputs, self.names = inputs, list(inputs | outputs)
        self.bytes = [value.reshape(-1).view(np.uint8) for value in (inputs | outputs).values()]
        self.writers = {
            name: np.full(value.nbytes // 2, _NOBODY, np.int32) for name, value in outputs.items()
        }

    def address_of(self, name):
        return self.names.index(name) * _SPACING + _SPACING // 2

    def read(self, addresses, dtype, count, threads):
        name, data, index = self._locate(addresses, dtype, count)
        if name not in self.inputs:
            raise Fault(f"read from the output {name}")
        return data[index]

    def write(self, addresses, values, threads):
        name, data, index = self._locate(addresses, values.dtype, values.shape[1])
        if name not in self.writers:
            raise Fault(f"write to the input {name}")
        halves = values.itemsize // 2
        touched = (index[..., None] * halves + np.arange(halves)).reshape(len(index), -1)
        writers, program = self.writers[name], threads.program[:, None]
        before = writers[touched]
        writers[touched] = program
        if ((before != _NOBODY) & (before != program) | (writers[touched] != program)).any():
            raise Fault(f"two programs write one address of {name}")
        data[index] = values

    def _locate(self, addresses, dtype, count):
        which = int(addresses[0]) // _SPACING
        if not 0 <= which < len(self.names):
            raise Fault("access outside every buffer")
        name, data = self.names[which], self.bytes[which]
        index = _elements(addresses - self.address_of(name), dtype.itemsize, count, data.size, name)
        return name, data[: data.size // dtype.itemsize * dtype.itemsize].view(dtype), index


class SharedMemory:
    """Remembers which warp last wrote and read each word, and between which barriers."""

    def __init__(self, programs, size):
        self.size, self.stride = size, -(-size // 16) * 16
        self.bytes = np.full(programs * self.stride, 255, np.uint8)
        self.epoch = np.zeros(programs, np.int32)
        self.writer, self.written_in, self.reader, self.read_in = (
            np.full(self.bytes.size // 4, _NOBODY, np.int32) for _ in range(4)
        )

    def barrier(self, programs):
        self.epoch[programs] += 1

    def read(self, addresses, dtype, count, threads):
        index, words, warp, epoch = self._locate(addresses, dtype, count, threads)
        if ((self.written_in[words] == epoch) & (self.writer[words] != warp)).any():
            raise Fault(
                "race: a warp reads shared memory that another wrote since the last barrier"
            )
        shared = (self.read_in[words] == epoch) & (self.reader[words] != warp)
        self.reader[words], self.read_in[words] = warp, epoch
        self.reader[words[shared | (self.reader[words] != warp)]] = _SEVERAL
        return self.bytes.view(dtype)[index]

    def write(self, addresses, values, threads):
        index, words, warp, epoch = self._locate(addresses, values.dtype, values.shape[1], threads)
        clash = (self.written_in[words] == epoch) & (self.writer[words] != warp)
        clash |= (self.read_in[words] == epoch) & (self.reader[words] != warp)
        self.writer[words], self.written_in[words] = warp, epoch
        if (clash | (self.writer[words] != warp)).any():
            raise Fault(
                "race: a warp writes shared memory that another used since the last barrier"
            )
        self.bytes.view(values.dtype)[index] = values

    def _locate(self, addresses, dtype, count, threads):
        index = _elements(addresses, dtype.itemsize, count, self.size, "shared memory")
        index += (threads.program * (self.stride // dtype.itemsize))[:, None]
        words = index * dtype.itemsize // 4
        if dtype.itemsize == 8:
            words = np.concatenate([words, words + 1], 1)
        return index, words, threads.warp[:, None], self.epoch[threads.program][:, None]
