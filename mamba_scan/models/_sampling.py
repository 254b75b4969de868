"""Picks the next token from the logits."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mamba_scan.models._arguments import is_traced, whole_number


class Sampler(eqx.Module):
    """Greedy without a key. Its numbers are arrays, so that new values need no new program."""

    key: Array | None = None
    temperature: Any = None
    top_p: Any = None
    top_k: int | None = eqx.field(static=True, default=None)

    @classmethod
    def checked(cls, temperature: Any, top_k: Any, top_p: Any, key: Array | None) -> "Sampler":
        if top_k is not None:
            top_k = whole_number("top_k", top_k, least=1)
        if top_p is not None and not 0 < _real("top_p", top_p) <= 1:
            raise ValueError(f"top_p is {top_p}; expected a number above 0, and at most 1.")
        if temperature is None:
            if any(value is not None for value in (key, top_k, top_p)):
                raise ValueError("Sampling needs both a temperature above zero and a key.")
            return cls()
        if not (temperature := _real("temperature", temperature)) >= 0:
            raise ValueError(f"temperature is {temperature}; it cannot be negative or NaN.")
        if temperature == 0:
            return cls()
        if key is None:
            raise ValueError("Sampling needs both a temperature above zero and a key.")
        limits = np.finfo(np.float32)
        temperature = min(max(temperature, float(limits.tiny)), math.sqrt(limits.max))
        top_p = None if top_p in (None, 1) else np.float32(top_p)
        return cls(key, np.float32(temperature), top_p, top_k)

    def pick(self, logits: Array, position: Array | int) -> Array:
        """int32 [B]; -1 for a row with a NaN, which has no likeliest token."""
        if self.key is None:
            tokens = logits.argmax(-1)
        else:
            # With the largest at zero, a small temperature overflows only the others.
            scores = (logits - logits.max(-1, keepdims=True)) / self.temperature
            if self.top_k is not None and self.top_k < logits.shape[-1]:
                least = jax.lax.top_k(logits, self.top_k)[0][:, -1:]
                scores = jnp.where(logits < least, -jnp.inf, scores)
            if self.top_p is not None:
                scores = jnp.where(_nucleus(jax.nn.softmax(scores), self.top_p), scores, -jnp.inf)
            tokens = jax.random.categorical(jax.random.fold_in(self.key, position), scores)
        return jnp.where(jnp.isnan(logits).any(-1), -1, tokens).astype(jnp.int32)


def _nucleus(probabilities: Array, top_p: Array) -> Array:
    """True at the fewest likeliest tokens whose probabilities sum to `top_p`, and at their ties.

    Positive floats are ordered as their bits are, so the least probability to keep is found bit by
    bit, which is far quicker than a sort.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(least: Array, bit: Array) -> tuple[Array, None]:
        kept = jnp.where(bits >= least | bit, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where((kept >= top_p) & (kept > 0), least | bit, least), None

    places = 1 << jnp.arange(29, -1, -1, dtype=jnp.int32)
    return bits >= jax.lax.scan(refine, jnp.zeros_like(bits[:, :1]), places)[0]


def _real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        hint = " Under jax.jit, make it static." if is_traced(value) else ""
        raise TypeError(f"{name} is {value!r}; expected a number.{hint}") from None
