"""The public functions."""

import inspect
from collections import namedtuple
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mamba_scan import _primitives, _sequence_parallel, _sharding, backends
from mamba_scan._checks import canonical
from mamba_scan._documents import find_restarts
from mamba_scan._operands import Mode, Problem
from mamba_scan.backends import IMPLEMENTATIONS, Explanation, Request
from mamba_scan.tiles import TileConfig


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
    reverse: bool = False,
    sequence_axis: Hashable | None = None,
    implementation: str | None = None,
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
    """
    if isinstance(segment_ids, np.ndarray) and segment_ids.dtype in (np.int64, np.uint64):
        # JAX would keep only the low 32 bits, and so merge documents.
        segment_ids = np.unique(segment_ids, return_inverse=True)[1].reshape(segment_ids.shape)
    arrays = _Arrays(x, a, b, c, delta, d, z, delta_bias, initial_state, segment_ids, mask)
    switches = (delta_softplus, reverse, return_final_state)
    request = _request(implementation, config, seq_tile_size, dim_tile_size)
    try:
        scan = _scan(switches, request, sequence_axis)
    except TypeError:
        raise TypeError(
            f"delta_softplus, reverse, return_final_state and sequence_axis are {switches} and "
            f"{sequence_axis!r}; expected bools and a name. Under jax.jit, make them static."
        ) from None
    return scan(arrays)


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
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """One step of `compute_mamba_scan`, for decoding. Returns `(y, state)`.

    `state` is `[B, S, D]`, and the other arrays are as there, without L. The new state takes the
    memory of the old one where that is donated to `jax.jit` or carried by a loop.
    """
    arrays = _StepArrays(state, x, a, b, c, delta, d, z, delta_bias)
    return _step(delta_softplus, implementation)(arrays)


def explain(
    x: Any,
    a: Any,
    b: Any,
    c: Any,
    delta: Any,
    d: Any = None,
    *,
    device: jax.Device | str | None = None,
    **options: Any,
) -> Explanation:
    """Says which back end and tiles `compute_mamba_scan` would use, and why. Runs nothing.

    Args:
        x, a, b, c, delta, d: arrays or `jax.ShapeDtypeStruct`s.
        device: a device, or a platform such as `"cuda"`. By default that of `x`, or else JAX's.
        **options: any keywords of `compute_mamba_scan`.
    """
    bound = inspect.signature(compute_mamba_scan).bind(x, a, b, c, delta, d, **options)
    bound.apply_defaults()
    given = bound.arguments
    request = _request(*(given[name] for name in _CHOICES))
    v, _ = jax.eval_shape(canonical, {name: given[name] for name in _Arrays._fields})
    if device is None and isinstance(x, Array) and not isinstance(x, jax.core.Tracer):
        device = next(iter(x.devices()))
    return backends.choose(request, Problem.of(v), backends.lowering_platform(device))


_Arrays = namedtuple("_Arrays", "x a b c delta d z delta_bias initial_state segment_ids mask")
_StepArrays = namedtuple("_StepArrays", "state x a b c delta d z delta_bias")
_CHOICES = ("implementation", "config", "seq_tile_size", "dim_tile_size")


# An eager call finds these faster than it would pass static arguments to one jitted function.
@lru_cache(256)
def _scan(switches: tuple[bool, bool, bool], request: Request, axis: Hashable | None) -> Any:
    mode = Mode(*map(bool, switches))

    @jax.jit
    def selective_scan(arrays: _Arrays) -> Any:
        with _sharding.mesh_of(arrays):
            v, segment_ids = canonical(arrays._asdict())
            if axis is not None:
                results = _sequence_parallel.scan(v, segment_ids, mode, request, axis)
            else:
                if segment_ids is not None:
                    v = v._replace(restarts=find_restarts(segment_ids, v.mask, mode.reverse))
                results = _primitives.scan(v, mode, request)
        return (results.y, results.final_state) if mode.final_state else results.y

    return selective_scan


@cache
def _step(softplus: bool, implementation: str | None) -> Any:
    mode, request = Mode(bool(softplus), final_state=True, step=True), _request(implementation)

    @jax.jit
    def selective_step(arrays: _StepArrays) -> tuple[Array, Array | None]:
        with _sharding.mesh_of(arrays):
            v, _ = canonical(arrays._asdict(), step=True)
            y, state, _ = _primitives.scan(v, mode, request)
            return y.squeeze(-2), state

    return selective_step


def _request(
    implementation: str | None,
    config: TileConfig | None = None,
    seq_tile_size: int | None = None,
    dim_tile_size: int | None = None,
) -> Request:
    if implementation not in (None, *IMPLEMENTATIONS):
        names = ", ".join(map(repr, IMPLEMENTATIONS))
        raise ValueError(f"implementation is {implementation!r}; expected None or one of {names}.")
    for name, size in (("seq_tile_size", seq_tile_size), ("dim_tile_size", dim_tile_size)):
        if size is not None and not isinstance(size, int | np.integer):
            raise TypeError(f"{name} is {size!r}; expected an int or None.")
        if size is not None and size < 1:
            raise ValueError(f"{name} is {size}; expected a positive size.")
    if config is None:
        return Request(implementation, None, seq_tile_size, dim_tile_size)
    if not isinstance(config, TileConfig):
        raise TypeError(f"config is a {type(config).__name__}; expected a mamba_scan.TileConfig.")
    if implementation not in (None, config.implementation):
        raise ValueError(
            f"config has tiles for {config.implementation!r}, but implementation is "
            f"{implementation!r}."
        )
    return Request(config.implementation, config, seq_tile_size, dim_tile_size)
