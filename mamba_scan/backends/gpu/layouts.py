"""Which thread holds which element, and the sums that cross threads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.backends.gpu.plan import Plan


@gluon.constexpr_function
def _blocked(
    shape: list[int], per_thread: list[int], order: list[int], warps: int
) -> gl.BlockedLayout:
    """Deals out lanes, then warps, along `order`. Any that are left over repeat its last axis."""
    left = [max(1, shape[axis] // per_thread[axis]) for axis in range(len(shape))]
    levels = []
    for budget in (32, warps):
        level = [1] * len(shape)
        for axis in order:
            level[axis] = budget if axis == order[-1] else min(budget, left[axis])
            budget //= level[axis]
            left[axis] = max(1, left[axis] // level[axis])
        levels.append(level)
    return gl.BlockedLayout(per_thread, levels[0], levels[1], order)


@gluon.constexpr_function
def _summing(parts: int, width: int, plan: Plan) -> gl.BlockedLayout:
    """[steps, parts, width], with the parts of a sum in one thread where there is room."""
    tiles = plan.tiles
    vector = max(1, min(4, width, tiles.steps * width // tiles.threads))
    return _blocked([tiles.steps, parts, width], [1, 1, vector], [2, 0, 1], tiles.warps)


@gluon.constexpr_function
def patch(plan: Plan) -> gl.BlockedLayout:
    """[states, channels]: the state, of which each thread holds a small patch."""
    tiles = plan.tiles
    per_thread = [tiles.thread_states, tiles.thread_channels]
    return _blocked([tiles.states, tiles.channels], per_thread, [1, 0], tiles.warps)


@gluon.constexpr_function
def summing_states(plan: Plan) -> gl.BlockedLayout:
    return _summing(plan.tiles.states // plan.tiles.thread_states, plan.tiles.channels, plan)


@gluon.constexpr_function
def summing_channels(plan: Plan) -> gl.BlockedLayout:
    return _summing(plan.tiles.channels // plan.tiles.thread_channels, plan.tiles.states, plan)


@gluon.constexpr_function
def by_channel(plan: Plan) -> gl.SliceLayout:
    """[steps, channels]: a window of `x` and its like."""
    return gl.SliceLayout(1, summing_states(plan))


@gluon.constexpr_function
def by_state(plan: Plan) -> gl.SliceLayout:
    """[steps, states]: a window of `b` or `c`."""
    return gl.SliceLayout(1, summing_channels(plan))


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
def over_threads(parts: gl.tuple, layout: gl.constexpr) -> Tensor:
    """Finishes a window's sums, from one [parts, width] a step to [steps, width].

    One change of layout brings the parts of each sum into one thread; shuffles would cost more.
    """
    steps: gl.constexpr = len(parts)
    block = _stack(parts, 0, 1, steps).reshape(parts[0].shape[0], parts[0].shape[1], steps)
    return gl.sum(gl.convert_layout(block.permute(2, 0, 1), layout), 1)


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
