"""The public functions."""

from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from mamba_scan.core.call import Keywords, call
from mamba_scan.core.choice import Implementation
from mamba_scan.ops.conv.operands import Activation
from mamba_scan.ops.conv.operator import CONV
from mamba_scan.tiles import TileConfig


class _Keywords(Keywords, total=False):
    activation: Activation


@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    return_final_state: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...
@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    return_final_state: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    return_final_state: bool,
    **keywords: Unpack[_Keywords],
) -> Any: ...
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    initial_state: ArrayLike | None = None,
    return_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    reverse: bool = False,
    sequence_axis: Hashable | None = None,
    implementation: Implementation | None = None,
    config: TileConfig | None = None,
) -> Any:
    """The causal depthwise convolution of a Mamba block.

    ::

        y_t = activation(bias + sum over k of weight[k] * x_{t - (W - 1) + k})

    B is the batch, L the length, D the channels and W the taps. The batch axis may be left out of
    every array. Arrays are float32, bfloat16 or float16, in any mix, and the arithmetic is float32;
    where `x` is float64, so is the arithmetic.

    Args:
        x: `[B, L, D]`.
        weight: `[W, D]`, oldest tap first, for any W from 1.
        bias: `[D]` or `[1, D]`.
        activation: `None` or `"silu"`.
        initial_state: `[B, W - 1, D]`, the inputs before the first step, oldest first; zeros by
            default.
        return_final_state: whether to return the last W - 1 inputs too.
        segment_ids: integer `[B, L]`. A document starts wherever the id differs from that of the
            last unmasked step, and sees zeros before its start.
        mask: boolean `[B, L]`. A false step is as if deleted, so the taps reach past it. Its `y`
            is zero.
        slots: integer `[B, L]`, a state for each sequence. `initial_state` is then a pool
            `[N, W - 1, D]`. Each run of one slot in a row starts from that entry and leaves its
            last state there, and the final state is the pool. A negative slot is a masked step.
        reverse: whether to run from the last step to the first, as if L were flipped.
        sequence_axis: inside `jax.shard_map`, the mesh axis over which L is split. The initial
            and final states are those of the whole sequence.
        implementation: `"triton"`, `"numba"`, `"xla"` or `"reference"`. By default, the one that
            serves the platform which the call is lowered for.
        config: tiles to use instead of the table's. They name their back end.

    Returns:
        `y`, with the shape and type of `x`; or `(y, final_state)`, the state in the type of
        `initial_state`, or else of `x`.

    Raises:
        ValueError: for a wrong shape or activation, or a named implementation that cannot serve
            the call.
        TypeError: for a wrong type.

    Example:
        >>> x, weight = jnp.array([[1.0], [2.0], [3.0]]), jnp.array([[10.0], [1.0]])
        >>> causal_conv1d(x, weight).ravel().tolist()
        [1.0, 12.0, 23.0]
    """
    return call(CONV, locals())


def causal_conv1d_step(
    state: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    slots: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One step of `causal_conv1d`, for decoding. Returns `(y, state)`.

    `state` is `[B, W - 1, D]` and keeps its type; `x` is `[B, D]`. The new state takes the memory
    of the old one where that is donated to `jax.jit` or carried by a loop.

    With integer `slots` of shape `[B]`, `state` is a pool `[N, W - 1, D]`. Each row advances the
    entry that it names, and the pool is returned. A row with a negative slot gets zeros.
    """
    return call(CONV, locals())
