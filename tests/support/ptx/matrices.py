"""Where tensor cores find the elements of a matrix: in a warp's registers, or in shared memory."""

import numpy as np


def from_fragments(registers, down):
    """[warps, rows, columns] from [registers, threads, elements].

    A register holds a block of 8 rows, with four lanes to a row. The first `down` registers go down
    the first column of blocks, and so on.
    """
    count, _, elements = registers.shape
    blocks = registers.reshape(count // down, down, -1, 8, 4 * elements)
    return blocks.transpose(2, 1, 3, 0, 4).reshape(-1, 8 * down, count // down * 4 * elements)


def to_fragments(matrices, down, elements):
    """The inverse of `from_fragments`."""
    blocks = matrices.reshape(len(matrices), down, 8, -1, 4 * elements)
    return blocks.transpose(3, 1, 0, 2, 4).reshape(-1, 32 * len(matrices), elements)


def multiply_add(left, right, addend):
    """`right` is [warps, columns, terms]. As on the chip, the sum is rounded toward zero."""
    exact = left.astype(np.float64) @ right.astype(np.float64).swapaxes(1, 2) + addend
    rounded = exact.astype(np.float32)
    return np.where(abs(rounded) > abs(exact), np.nextafter(rounded, np.float32(0)), rounded)


def described(descriptors, rows, transposed):
    """Addresses of the [warps, rows, 16] two-byte elements that `wgmma`'s descriptors stand for."""
    descriptors = descriptors[:, None, None]
    start, leading, stride = (
        (descriptors >> np.uint64(bit) & np.uint64(0x3FFF)).astype(np.int64) << 4
        for bit in (0, 16, 32)
    )
    (mode,) = np.unique(descriptors >> np.uint64(62))
    width = {1: 128, 2: 64, 3: 32}[mode]
    row, term = rows[:, :, None], np.arange(16)
    if transposed:
        blocks = 2 * row // width * leading + term // 8 * stride
        addresses = start + blocks + term % 8 * width + 2 * row % width
    else:
        addresses = start + row // 8 * stride + row % 8 * width + 2 * term
    return addresses ^ (addresses >> 7) % (width // 16) << 4
