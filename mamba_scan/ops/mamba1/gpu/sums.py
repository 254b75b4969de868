"""Sums over states or channels: first within a thread at each step, then across threads.

The second half waits for the end of a window, where one exchange through shared memory brings the
parts of each sum into one thread. Shuffles would cost more.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor

from mamba_scan.ops.mamba1.gpu.layouts import exchanging, summing, window


@gluon.jit
def dot_own_states(value: Tensor, factor: Tensor, plan: gl.constexpr) -> Tensor:
    """value * factor, summed over the states within each thread: [parts, channels]."""
    value, factor = gl.broadcast(value, factor)
    return _dot_rows(value, factor, plan.tiles.thread_states)


@gluon.jit
def dot_own_channels(value: Tensor, factor: Tensor, plan: gl.constexpr) -> Tensor:
    """value * factor, summed over the channels within each thread: [parts, states]."""
    value, factor = gl.broadcast(value, factor)
    return _dot_rows(value.permute(1, 0), factor.permute(1, 0), plan.tiles.thread_channels)


@gluon.jit
def _dot_rows(left: Tensor, right: Tensor, own: gl.constexpr) -> Tensor:
    """One chain of multiply-adds for each `own` rows. The tree of `gl.sum` takes more."""
    lefts, rights = _deal_rows(left, own), _deal_rows(right, own)
    total = lefts[0] * rights[0]
    for i in gl.static_range(1, own):
        total = gl.fma(lefts[i], rights[i], total)
    return total


@gluon.jit
def _deal_rows(value: Tensor, hands: gl.constexpr) -> tuple[Tensor, ...]:
    if hands == 1:
        return (value,)
    else:
        pairs = value.reshape(value.shape[0] // 2, 2, value.shape[1]).permute(0, 2, 1)
        even, odd = gl.split(pairs)
        return _deal_rows(even, hands // 2) + _deal_rows(odd, hands // 2)


@gluon.jit
def send(parts: gl.tuple, plan: gl.constexpr, more_parts: gl.tuple = None) -> Shared:
    """Puts one [parts, width] a step in shared memory. Two sums side by side take wider accesses.

    `gl.convert_layout` would make this exchange in rounds, with two barriers each. Here, all that
    is sent before the first `receive` shares one.
    """
    block = _by_step(parts)
    if more_parts is not None:
        block = gl.join(block, _by_step(more_parts))
    writer: gl.constexpr = gl.to_linear_layout(block.type.layout, block.shape)
    layout: gl.constexpr = exchanging(writer, summing(block.shape, plan))
    return gl.allocate_shared_memory(gl.float32, block.shape, layout, block)


@gluon.jit
def receive(sent: Shared, plan: gl.constexpr) -> Tensor:
    """The sum that was sent, as [steps, width], or the pair of them."""
    layout: gl.constexpr = window(sent.shape[2], plan)
    total = gl.sum(sent.load(summing(sent.shape, plan)), 1)
    if len(sent.shape) == 3:
        return gl.convert_layout(total, layout, assert_trivial=True)
    else:
        first, second = gl.split(total)
        return (
            gl.convert_layout(first, layout, assert_trivial=True),
            gl.convert_layout(second, layout, assert_trivial=True),
        )


@gluon.jit
def _by_step(parts: gl.tuple) -> Tensor:
    steps: gl.constexpr = len(parts)
    block = _stack(parts, 0, 1, steps).reshape(parts[0].shape[0], parts[0].shape[1], steps)
    return block.permute(2, 0, 1)


@gluon.jit
def _stack(
    values: gl.tuple, first: gl.constexpr, stride: gl.constexpr, count: gl.constexpr
) -> Tensor:
    if count == 1:
        return values[first]
    else:
        return gl.join(
            _stack(values, first, 2 * stride, count // 2),
            _stack(values, first + stride, 2 * stride, count // 2),
        )
