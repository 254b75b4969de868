"""Which thread holds which element, and where each lies in shared memory.

A layout is a list of bases: what each bit of a register's, lane's or warp's number, or of an
address, adds to an element's index.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mamba_scan.ops.mamba1.gpu.plan import Plan

_LANE_BITS = _BANK_BITS = 5
_VECTOR_BITS = 2  # four float32 values in one access


@gluon.constexpr_function
def _bits(shape: list[int]) -> list[list[list[int]]]:
    """For each axis, a basis for each bit of its index."""
    axes = range(len(shape))
    return [
        [[(i == axis) << bit for i in axes] for bit in range(shape[axis].bit_length() - 1)]
        for axis in axes
    ]


@gluon.constexpr_function
def _deal(threads: list[list[int]], shape: list[int]) -> gl.DistributedLinearLayout:
    """Lanes and then warps take these bases, and registers the rest, from the last axis up."""
    registers = [basis for axis in _bits(shape)[::-1] for basis in axis if basis not in threads]
    lanes, warps = threads[:_LANE_BITS], threads[_LANE_BITS:]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], shape)


@gluon.constexpr_function
def _patch_threads(down: list[list[int]], across: list[list[int]]) -> list[list[int]]:
    """Each four lanes make a square of patches.

    A load from shared memory takes half the cycles if the lanes of every four read in pairs, and
    this way loads by state and by channel both do.
    """
    return across[:1] + down[:1] + across[1:] + down[1:]


@gluon.constexpr_function
def patch(plan: Plan) -> gl.DistributedLinearLayout:
    """[states, channels]: the state, of which each thread holds a small patch."""
    tiles = plan.tiles
    shape = [tiles.states, tiles.channels]
    down, across = _bits(shape)
    own_states, own_channels = map(len, _bits([tiles.thread_states, tiles.thread_channels]))
    return _deal(_patch_threads(down[own_states:], across[own_channels:]), shape)


@gluon.constexpr_function
def parked(plan: Plan) -> gl.SharedLinearLayout:
    """[states, channels] in shared memory, in the order of the threads that own it."""
    layout = patch(plan)
    own, threads = layout.reg_bases, layout.lane_bases + layout.warp_bases
    return gl.SharedLinearLayout(own[:_VECTOR_BITS] + threads + own[_VECTOR_BITS:])


@gluon.constexpr_function
def _vector_bits(width: int, plan: Plan) -> int:
    each = plan.tiles.steps * width // plan.tiles.threads
    return min(max(each, 1), width, 1 << _VECTOR_BITS).bit_length() - 1


@gluon.constexpr_function
def summing(shape: list[int], plan: Plan) -> gl.DistributedLinearLayout:
    """[steps, parts, width, ...], with the parts of a sum in one thread where there is room."""
    steps, parts, width, *_ = _bits(list(shape))
    order = width[_vector_bits(shape[2], plan) :] + steps + parts
    return _deal(order[: plan.tiles.threads.bit_length() - 1], list(shape))


@gluon.constexpr_function
def exchanging(
    writer: gl.DistributedLinearLayout, reader: gl.DistributedLinearLayout
) -> gl.SharedLinearLayout:
    """A place in shared memory for each element, where neither side has a bank conflict.

    What one thread holds on both sides makes a vector, and the readers' vectors lie side by side.
    Writers that would then share a bank are turned to free ones.
    """
    in_order = [basis for axis in _bits(reader.shape)[::-1] for basis in axis]
    read = [basis for basis in in_order if basis in reader.reg_bases]
    written = [basis for basis in read if basis in writer.reg_bases][:_VECTOR_BITS]
    vector = (written + [basis for basis in read if basis not in written])[:_VECTOR_BITS]
    banks = (vector + reader.lane_bases)[:_BANK_BITS]
    writers = (written + writer.lane_bases)[:_BANK_BITS]
    free = [basis for basis in banks[::-1] if basis not in writers]
    turned = [
        [p ^ q for p, q in zip(row, free.pop(0), strict=True)] if row in writers else row
        for row in in_order
        if row not in banks
    ]
    return gl.SharedLinearLayout(banks + turned)


@gluon.constexpr_function
def window(width: int, plan: Plan) -> gl.DistributedLinearLayout:
    """[steps, width], as `summing` leaves it. Threads that had a part of one sum all hold it."""
    shape = [plan.tiles.steps, width]
    steps, across = _bits(shape)
    threads = plan.tiles.threads.bit_length() - 1
    order = across[_vector_bits(width, plan) :] + steps + [[0, 0]] * threads
    return _deal(order[:threads], shape)


@gluon.constexpr_function
def by_channel(plan: Plan) -> gl.DistributedLinearLayout:
    """A window of `x` and its like."""
    return window(plan.tiles.channels, plan)


@gluon.constexpr_function
def by_state(plan: Plan) -> gl.DistributedLinearLayout:
    """A window of `b` or `c`."""
    return window(plan.tiles.states, plan)
