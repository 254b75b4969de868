"""The Mamba language model."""

import os
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mamba_scan.models import _checkpoint
from mamba_scan.models._config import MambaConfig
from mamba_scan.models._mixer import MambaMixer, MixerState


class _Layer(eqx.Module):
    norm: Array
    mixer: MambaMixer


class MambaLM(eqx.Module):
    """Maps tokens [B, L] to float32 logits [B, L, V]."""

    embeddings: Array
    layers: list[_Layer]
    norm_f: Array
    lm_head: Array | None
    """`None` if it is tied to the embeddings."""
    config: MambaConfig = eqx.field(static=True)

    def __init__(self, config: MambaConfig, *, key: Array) -> None:
        first, last, *keys = jax.random.split(key, config.num_hidden_layers + 2)
        table, width = (config.vocab_size, config.hidden_size), config.hidden_size
        self.embeddings = 0.02 * jax.random.normal(first, table)
        self.layers = [_Layer(jnp.ones(width), MambaMixer(config, key=key)) for key in keys]
        self.norm_f = jnp.ones(width)
        self.lm_head = None if config.tie_word_embeddings else 0.02 * jax.random.normal(last, table)
        self.config = config

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike, dtype: DTypeLike = jnp.float32
    ) -> "MambaLM":
        """Loads a Hugging Face Mamba checkpoint from a folder, or by its name on the hub."""
        folder = _checkpoint.locate(source)
        blank = eqx.filter_eval_shape(cls, _checkpoint.read_config(folder), key=jax.random.key(0))
        return _checkpoint.read_weights(folder, blank, dtype)

    def __call__(self, tokens: ArrayLike, **options: Any) -> Array:
        """Takes `segment_ids`, `mask` and `scan`, as `MambaMixer.prefill` does."""
        return _all_logits(self, self._checked(tokens), options)

    def prefill(
        self, tokens: ArrayLike, states: Sequence[MixerState] | None = None, **options: Any
    ) -> tuple[Array, list[MixerState]]:
        """Hidden states [B, L, hidden_size] for `logits`, and each layer's state to go on from."""
        return self._through_layers(
            self._checked(tokens), states, lambda mixer, *v: mixer.prefill(*v, **options)
        )

    def step(self, tokens: Array, states: Sequence[MixerState]) -> tuple[Array, list[MixerState]]:
        """Like `prefill`, for one token a row."""
        return self._through_layers(tokens, states, MambaMixer.step)

    def logits(self, hidden: Array) -> Array:
        head = self.embeddings if self.lm_head is None else self.lm_head
        return jnp.inner(
            self._normalise(hidden, self.norm_f), head, preferred_element_type=jnp.float32
        )

    def generate(
        self,
        tokens: ArrayLike,
        max_new_tokens: int,
        *,
        mask: ArrayLike | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        key: Array | None = None,
    ) -> Array:
        """The prompts followed by `max_new_tokens` more: greedy, or sampled at a `temperature`.

        `mask` is false at padding, which is usually on the left.
        """
        tokens = self._checked(tokens)
        if max_new_tokens < 0 or temperature < 0 or (top_k is not None and top_k < 1):
            raise ValueError(
                "max_new_tokens and temperature cannot be negative, nor top_k below 1."
            )
        if (temperature > 0) != (key is not None) or (top_k and key is None):
            raise ValueError("Sampling needs both a temperature above zero and a key.")
        if tokens.shape[1] == 0:
            raise ValueError("tokens is empty; expected a prompt of at least one token.")
        if max_new_tokens == 0:
            return tokens
        mask = None if mask is None else jnp.asarray(mask)
        return _generate(self, tokens, mask, key, jnp.asarray(temperature), max_new_tokens, top_k)

    def _through_layers(
        self, tokens: Array, states: Sequence[MixerState] | None, mix: Any
    ) -> tuple[Array, list[MixerState]]:
        hidden, after = jnp.take(self.embeddings, tokens, 0), []
        if self.config.residual_in_fp32:
            hidden = hidden.astype(jnp.float32)
        for i, layer in enumerate(self.layers):
            change, state = mix(
                layer.mixer, self._normalise(hidden, layer.norm), states and states[i]
            )
            hidden = hidden + change
            after.append(state)
        return hidden, after

    def _normalise(self, hidden: Array, weight: Array) -> Array:
        wide = hidden.astype(jnp.float32)
        scale = jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + self.config.layer_norm_epsilon)
        return weight * (wide * scale).astype(weight.dtype)

    def _checked(self, tokens: ArrayLike) -> Array:
        values: Any = tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        if not jnp.issubdtype(values.dtype, jnp.integer):
            raise TypeError(f"tokens has type {values.dtype}; expected an integer type.")
        if values.ndim != 2:
            raise ValueError(f"tokens has shape {values.shape}; expected [B, L].")
        size = self.config.vocab_size
        if isinstance(values, np.ndarray) and (bad := values[(values < 0) | (values >= size)]).size:
            raise ValueError(f"tokens has the id {bad[0]}; expected 0 to {size - 1}.")
        return jnp.asarray(values, jnp.int32)


@eqx.filter_jit
def _all_logits(model: MambaLM, tokens: Array, options: dict[str, Any]) -> Array:
    return model.logits(model.prefill(tokens, **options)[0])


@eqx.filter_jit
def _generate(
    model: MambaLM,
    prompts: Array,
    mask: Array | None,
    key: Array | None,
    temperature: Array,
    count: int,
    top_k: int | None,
) -> Array:
    def pick(hidden: Array, position: Array | int) -> Array:
        logits = model.logits(hidden)
        if key is None:
            return logits.argmax(-1).astype(prompts.dtype)
        if top_k and top_k < logits.shape[-1]:
            logits = jnp.where(logits < jax.lax.top_k(logits, top_k)[0][:, -1:], -jnp.inf, logits)
        drawn = jax.random.categorical(jax.random.fold_in(key, position), logits / temperature)
        return drawn.astype(prompts.dtype)

    def advance(carry: Any, position: Array) -> tuple[Any, Array]:
        hidden, states = model.step(*carry)
        token = pick(hidden, position)
        return (token, states), token

    hidden, states = model.prefill(prompts, mask=mask)
    last = hidden[:, -1]
    if mask is not None:
        ends = jnp.where(mask, jnp.arange(mask.shape[1]), 0).max(1)
        last = hidden[jnp.arange(len(hidden)), ends]
    first = pick(last, 0)
    _, rest = jax.lax.scan(advance, (first, states), jnp.arange(1, count))
    return jnp.concatenate([prompts, first[:, None], rest.T], 1)
