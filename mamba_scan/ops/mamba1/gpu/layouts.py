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
def _summing(parts: int, width: int, plan: Plan) -> gl.DistributedLinearLayout:
    """[steps, parts, width], with the parts of a sum in one thread where there is room."""
    shape = [plan.tiles.steps, parts, width]
    step_bits, part_bits, width_bits = _bits(shape)
    order = width_bits[_vector_bits(width, plan) :] + step_bits + part_bits
    return _deal(order[: plan.tiles.threads.bit_length() - 1], shape)


@gluon.constexpr_function
def summing_states(plan: Plan) -> gl.DistributedLinearLayout:
    return _summing(plan.tiles.states // plan.tiles.thread_states, plan.tiles.channels, plan)


@gluon.constexpr_function
def summing_channels(plan: Plan) -> gl.DistributedLinearLayout:
    return _summing(plan.tiles.channels // plan.tiles.thread_channels, plan.tiles.states, plan)


@gluon.constexpr_function
def exchanging_states(plan: Plan) -> gl.SharedLinearLayout:
    """[steps, parts, channels] in shared memory, written by patches and read for summing.

    The readers lie side by side. Writers that would then share a bank are turned to free ones.
    """
    reader = summing_states(plan)
    steps, parts, channels = _bits(reader.shape)
    own = plan.tiles.thread_channels.bit_length() - 1
    writers = (channels[: min(own, _VECTOR_BITS)] + _patch_threads(parts, channels[own:]))[
        :_BANK_BITS
    ]
    banks = (channels[: _vector_bits(plan.tiles.channels, plan)] + reader.lane_bases)[:_BANK_BITS]
    free = [basis for basis in banks[::-1] if basis not in writers]
    rows = [basis for basis in channels + parts + steps if basis not in banks]
    turned = [
        [p ^ q for p, q in zip(row, free.pop(0), strict=True)] if row in writers else row
        for row in rows
    ]
    return gl.SharedLinearLayout(banks + turned)


@gluon.constexpr_function
def by_channel(plan: Plan) -> gl.SliceLayout:
    """[steps, channels]: a window of `x` and its like."""
    return gl.SliceLayout(1, summing_states(plan))


@gluon.constexpr_function
def by_state(plan: Plan) -> gl.SliceLayout:
    """[steps, states]: a window of `b` or `c`."""
    return gl.SliceLayout(1, summing_channels(plan))
