"""The public functions."""

from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from mamba_scan.core.call import Keywords, call
from mamba_scan.core.choice import Implementation
from mamba_scan.ops.mamba2.operator import MAMBA2
from mamba_scan.tiles import TileConfig


class _Keywords(Keywords, total=False):
    z: ArrayLike | None
    delta_bias: ArrayLike | None
    delta_softplus: bool
    delta_limit: tuple[float, float] | None


@overload
def compute_mamba2_scan(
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
def compute_mamba2_scan(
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
def compute_mamba2_scan(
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
def compute_mamba2_scan(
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
    delta_limit: tuple[float, float] | None = None,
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
    """Mamba-2's scan: `compute_mamba_scan` with one decay for each head, as matrix products.

    ::

        dt_t = delta_t + delta_bias, then softplus if delta_softplus, then clipped to delta_limit
        h_t  = exp(dt_t * a) * h_{t-1} + dt_t * b_t * x_t
        y_t  = (sum over S of c_t * h_t + d * x_t) * silu(z_t)

    B is the batch, L the length, H the heads, P the channels of a head, S the states and G the
    groups. The batch axis may be left out of every array. Arrays are float32, bfloat16 or float16,
    in any mix. Sums and the state are float32, or float64 where `x` is. Where `x` has 16 bits, so
    may the operands of matrix products. A NaN or infinity may spoil its whole document, earlier
    steps included, but no other.

    Args:
        x: `[B, L, H, P]`.
        a: `[H]`, or `[B, L, H]` to give each step its own.
        b: `[B, L, S]`, or `[B, L, G, S]` with head `i` in group `i // (H // G)`.
        c: like `b`, with a G of its own.
        delta: `[B, L, H]`.
        d: `[H]` or `[H, P]`.
        z: `[B, L, H, P]`, the gate.
        delta_bias: `[H]`.
        delta_softplus: whether to apply softplus to `delta + delta_bias`.
        delta_limit: `(low, high)` as Python floats. `None` clips nothing.
        initial_state: `[B, S, H, P]`, the state before the first step; zero by default.
        return_final_state: whether to return the state after the last step too.
        segment_ids: integer `[B, L]`. The state restarts from zero wherever the id differs from
            that of the last unmasked step.
        mask: boolean `[B, L]`. A false step is as if deleted, and its `y` is zero.
        slots: integer `[B, L]`, a state for each sequence. `initial_state` is then a float32 pool
            `[N, S, H, P]`. Each run of one slot in a row starts from that entry and leaves its last
            state there, and the final state is the pool. A negative slot is a masked step.
        reverse: whether to scan from the last step to the first.
        sequence_axis: inside `jax.shard_map`, the mesh axis over which L is split. The initial
            and final states are those of the whole sequence.
        implementation: `"triton"`, `"numba"`, `"xla"` or `"reference"`. By default,
            the one that serves the platform which the call is lowered for.
        config: tiles to use instead of the table's. They name their back end.

    Returns:
        `y`, with the shape and type of `x`; or `(y, final_state)`, the state in the arithmetic's
        type.

    Raises:
        ValueError: for a wrong shape, or a named implementation that cannot serve the call.
        TypeError: for a wrong type.

    Example:
        >>> x, delta = jnp.ones((2, 100, 4, 8)), jnp.ones((2, 100, 4))
        >>> b = c = jnp.ones((2, 100, 16))
        >>> compute_mamba2_scan(x, -jnp.ones(4), b, c, delta).shape
        (2, 100, 4, 8)
    """
    return call(MAMBA2, locals())


def mamba2_step(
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
    delta_limit: tuple[float, float] | None = None,
    slots: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One step of `compute_mamba2_scan`, for decoding. Returns `(y, state)`.

    `state` is `[B, S, H, P]`, and the other arrays are as there, without L. The new state takes
    the memory of the old one where that is donated to `jax.jit` or carried by a loop.

    With integer `slots` of shape `[B]`, `state` is a pool `[N, S, H, P]`. Each row advances the
    entry that it names, and the pool is returned. A row with a negative slot gets zeros.
    """
    return call(MAMBA2, locals())
