"""Continues prompts, with a few compiled programs for all lengths."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mamba_scan._rounding import power_of_two_from
from mamba_scan.models._arguments import check_vocabulary, integers, is_traced
from mamba_scan.models._mixer import MixerState
from mamba_scan.models._sampling import Sampler

if TYPE_CHECKING:
    from mamba_scan.models._lm import MambaLM

_SHORTEST_PIECE, _LONGEST_PIECE = 16, 512  # tokens of a prompt that one call reads
_LEAST_ROOM = 1024  # new tokens that the decoding loop can hold


def stop_table(stop_tokens: Any, vocabulary: int) -> np.ndarray:
    """True at each token that ends a row."""
    table = np.zeros(vocabulary, bool)
    if stop_tokens is None:
        return table
    if is_traced(stop_tokens):
        raise TypeError("stop_tokens is traced; expected ints. Under jax.jit, make it static.")
    listed = list(stop_tokens) if isinstance(stop_tokens, set | frozenset) else stop_tokens
    ids = np.asarray(integers("stop_tokens", listed))
    if ids.ndim > 1:
        raise ValueError(f"stop_tokens has shape {ids.shape}; expected a list of single ids.")
    check_vocabulary("stop_tokens", ids, vocabulary)
    table[ids] = True
    return table


def generate(
    model: "MambaLM", prompts: Any, mask: Any, count: int, sampler: Sampler, stops: np.ndarray
) -> Array:
    if prompts.shape[1] == 0:
        raise ValueError("tokens is empty; expected a prompt of at least one token.")
    if count == 0:
        return jnp.asarray(prompts)
    if mask is None:
        mask = np.ones(prompts.shape, bool)
    hidden, states = _beginning(model, len(prompts))
    # Inside the caller's `jit` every shape is compiled anyway. Outside it, NumPy cuts and joins
    # the arrays, since JAX would compile a program for each of their shapes.
    traced = is_traced(hidden, model, prompts, mask, sampler)
    for piece in [(prompts, mask)] if traced else _pieces(np.asarray(prompts), np.asarray(mask)):
        hidden, states = _read(model, hidden, states, *piece)
    room = count if traced else max(power_of_two_from(count), _LEAST_ROOM)
    new = _decode(model, hidden, states, sampler, stops, np.int32(count), room)
    if traced:
        return jnp.concatenate([prompts, new], 1)
    return jax.device_put(np.concatenate([np.asarray(prompts), np.asarray(new)[:, :count]], 1))


def _pieces(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Cuts rows into pieces of the longest size, and pads the last to a power of two."""
    for start in range(0, arrays[0].shape[1], _LONGEST_PIECE):
        piece = [values[:, start : start + _LONGEST_PIECE] for values in arrays]
        length = piece[0].shape[1]
        padding = max(power_of_two_from(length), _SHORTEST_PIECE) - length
        yield [np.pad(values, [(0, 0), (0, padding)]) for values in piece]


@functools.partial(jax.jit, static_argnames="rows")
def _beginning(model: "MambaLM", rows: int) -> tuple[Array, list[MixerState]]:
    states = model.init_states(rows)
    return jnp.zeros((rows, model.config.hidden_size), states[0].scan.dtype), states


@functools.partial(jax.jit, donate_argnames="states")
def _read(
    model: "MambaLM", last: Array, states: list[MixerState], tokens: Array, mask: Array
) -> tuple[Array, list[MixerState]]:
    """The hidden state after each row's last real token so far, and the states."""
    hidden, states = model.prefill(tokens, states, mask=mask)
    ends = jnp.where(mask, jnp.arange(mask.shape[1])[None], 0).max(1)
    found = jnp.take_along_axis(hidden, ends[:, None, None], 1)[:, 0]
    return jnp.where(mask.any(1, keepdims=True), found.astype(last.dtype), last), states


@functools.partial(jax.jit, static_argnames="room")
def _decode(
    model: "MambaLM",
    hidden: Array,
    states: list[MixerState],
    sampler: Sampler,
    stops: Array,
    count: Array,
    room: int,
) -> Array:
    """[B, room]. The first `count` of each row are its new tokens."""

    def stopped(token: Array) -> Array:
        is_token = token[:, None] == jnp.arange(len(stops), dtype=token.dtype)[None]
        return (token < 0) | (is_token & stops[None]).any(1)

    def unfinished(carry: Any) -> Array:
        position, token, *_ = carry
        return (position < count) & ~stopped(token).all()

    def advance(carry: Any) -> Any:
        position, token, states, text = carry
        hidden, states = model.step(token, states)
        token = jnp.where(stopped(token), token, sampler.pick(model.logits(hidden), position))
        return position + 1, token, states, text.at[:, position].set(token)

    first = sampler.pick(model.logits(hidden), 0)
    start = jnp.int32(1), first, states, jnp.broadcast_to(first[:, None], (len(first), room))
    end, last, _, text = jax.lax.while_loop(unfinished, advance, start)
    return jnp.where(jnp.arange(room, dtype=jnp.int32)[None] < end, text, last[:, None])
