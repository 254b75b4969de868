"""The public functions."""

from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from mamba_scan.core.call import Keywords, call
from mamba_scan.core.choice import Implementation
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.tiles import TileConfig


class _Keywords(Keywords, total=False):
    z: ArrayLike | None
    delta_bias: ArrayLike | None
    delta_softplus: bool
    seq_tile_size: int | None
    dim_tile_size: int | None


@overload
def compute_mamba_scan(
    x: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    delta: ArrayLike,
    d: ArrayLike | None = None,
    *,
    return_final_state: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...
@overload
def compute_mamba_scan(
    x: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    delta: ArrayLike,
    d: ArrayLike | None = None,
    *,
    return_final_state: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def compute_mamba_scan(
    x: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    delta: ArrayLike,
    d: ArrayLike | None = None,
    *,
    return_final_state: bool,
    **keywords: Unpack[_Keywords],
) -> Any: ...
def compute_mamba_scan(
    x: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    delta: ArrayLike,
    d: ArrayLike | None = None,
    *,
    z: ArrayLike | None = None,
    delta_bias: ArrayLike | None = None,
    delta_softplus: bool = False,
    initial_state: ArrayLike | None = None,
    return_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    reverse: bool = False,
    sequence_axis: Hashable | None = None,
    implementation: Implementation | None = None,
    config: TileConfig | None = None,
    seq_tile_size: int | None = None,
    dim_tile_size: int | None = None,
) -> Any:
    """The Mamba selective scan.

    ::

        dt_t = delta_t + delta_bias, then softplus if delta_softplus
        h_t  = exp(dt_t * a) * h_{t-1} + dt_t * b_t * x_t
        y_t  = (sum over S of c_t * h_t + d * x_t) * silu(z_t)

    B is the batch, L the length, D the channels, S the states and G the groups. The batch axis may
    be left out of every array. Arrays are float32, bfloat16 or float16, in any mix, and the
    arithmetic is float32; where `x` is float64, so is the arithmetic.

    Args:
        x: `[B, L, D]`.
        a: `[S, D]`, real.
        b: `[B, L, S]`, or `[B, L, G, S]` with channel `i` in group `i // (D // G)`.
        c: like `b`, with a G of its own.
        delta: `[B, L, D]`.
        d: `[D]` or `[1, D]`.
        z: `[B, L, D]`, the gate.
        delta_bias: `[D]` or `[1, D]`.
        delta_softplus: whether to apply softplus to `delta + delta_bias`.
        initial_state: `[B, S, D]`, the state before the first step; zero by default.
        return_final_state: whether to return the state after the last step too.
        segment_ids: integer `[B, L]`. The state restarts from zero wherever the id differs from
            that of the last unmasked step.
        mask: boolean `[B, L]`. A false step is as if deleted, and its `y` is zero.
        slots: integer `[B, L]`, a state for each sequence. `initial_state` is then a float32 pool
            `[N, S, D]`. Each run of one slot in a row starts from that entry and leaves its last
            state there, and the final state is the pool. A negative slot is a masked step.
        reverse: whether to scan from the last step to the first.
        sequence_axis: inside `jax.shard_map`, the mesh axis over which L is split. The initial
            and final states are those of the whole sequence.
        implementation: `"triton"`, `"pallas"`, `"numba"`, `"xla"` or `"reference"`. By default,
            the one that serves the platform which the call is lowered for.
        config: tiles to use instead of the table's. They name their back end.
        seq_tile_size: steps in a `"pallas"` tile, rounded up to 32. Other back ends ignore it.
        dim_tile_size: channels in a `"pallas"` tile, rounded up to 128. Likewise.

    Returns:
        `y`, with the shape and type of `x`; or `(y, final_state)`, the state in the arithmetic's
        type.

    Raises:
        ValueError: for a wrong shape, or a named implementation that cannot serve the call.
        TypeError: for a wrong type.

    Example:
        >>> x, delta, b, c = jnp.ones((4, 2, 100, 8))
        >>> compute_mamba_scan(x, -jnp.ones((8, 8)), b, c, delta).shape
        (2, 100, 8)
    """
    return call(MAMBA1, locals())


def mamba_step(
    state: ArrayLike,
    x: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    delta: ArrayLike,
    d: ArrayLike | None = None,
    *,
    z: ArrayLike | None = None,
    delta_bias: ArrayLike | None = None,
    delta_softplus: bool = False,
    slots: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One step of `compute_mamba_scan`, for decoding. Returns `(y, state)`.

    `state` is `[B, S, D]`, and the other arrays are as there, without L. The new state takes the
    memory of the old one where that is donated to `jax.jit` or carried by a loop.

    With integer `slots` of shape `[B]`, `state` is a pool `[N, S, D]`. Each row advances the entry
    that it names, and the pool is returned. A row with a negative slot gets zeros.
    """
    return call(MAMBA1, locals())
