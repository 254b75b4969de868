"""The Mamba language model."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mamba_scan.core.slots import check_slots
from mamba_scan.models import _checkpoint, _config_file, _generation, _weights
from mamba_scan.models._arguments import Packing, check_tokens, whole_number
from mamba_scan.models._arithmetic import product, rms_norm, widened
from mamba_scan.models._config import Config, Mamba2Config
from mamba_scan.models._initial import weight_types
from mamba_scan.models._mamba1 import MambaMixer
from mamba_scan.models._mamba2 import Mamba2Mixer
from mamba_scan.models._mixer import Mixer, MixerState, Scan
from mamba_scan.models._sampling import Sampler


class _Layer(eqx.Module):
    norm: Array
    mixer: Mixer


class MambaLM(eqx.Module):
    """Maps tokens [B, L] to float32 logits [B, L, V]. Its config chooses Mamba-1 or Mamba-2."""

    embeddings: Array
    layers: list[_Layer]
    norm_f: Array
    lm_head: Array | None
    """`None` if it is tied to the embeddings."""
    config: Config = eqx.field(static=True)

    def __init__(self, config: Config, *, key: Array, dtype: DTypeLike | None = None) -> None:
        first, last, *keys = jax.random.split(key, config.num_hidden_layers + 2)
        dtype, width = weight_types(dtype)[0], config.hidden_size
        mixer: Any = Mamba2Mixer if isinstance(config, Mamba2Config) else MambaMixer

        def table(key: Array) -> Array:
            return (0.02 * jax.random.normal(key, (config.vocab_size, width))).astype(dtype)

        self.embeddings = table(first)
        self.layers = [
            _Layer(jnp.ones(width, dtype), mixer(config, key=key, dtype=dtype)) for key in keys
        ]
        self.norm_f = jnp.ones(width, dtype)
        self.lm_head = None if config.tie_word_embeddings else table(last)
        self.config = config

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike, dtype: DTypeLike = jnp.float32
    ) -> "MambaLM":
        """Loads Mamba, Falcon-Mamba or Mamba-2 from a folder, or by its name on the hub."""
        folder = _checkpoint.locate(source)
        config = _config_file.read(folder)
        with _checkpoint.open_tensors(folder) as tensors:
            if config.tie_word_embeddings and _weights.has_own_head(tensors):
                config = dataclasses.replace(config, tie_word_embeddings=False)
            blank = jax.eval_shape(lambda: cls(config, key=jax.random.key(0), dtype=dtype))
            return _weights.fill(blank, tensors, folder)

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """Saves for `from_pretrained` and for transformers. A failure leaves `folder` as it was."""
        config = dataclasses.replace(self.config, tie_word_embeddings=self.lm_head is None)
        settings = _config_file.as_json(config, self.embeddings.dtype.name)
        _checkpoint.save(folder, settings, _weights.stored(self))

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        remat: bool = False,
        implementation: str | None = None,
        scan: Scan | None = None,
    ) -> Array:
        """The logits after each token. The keywords are those of `prefill`."""
        size = self.config.vocab_size
        checked = check_tokens(tokens, "B, L", size, segment_ids=segment_ids, mask=mask)
        return _all_logits(self, *checked, _Choices(implementation, scan, remat, _can_stay_whole()))

    def init_states(self, n: int) -> list[MixerState]:
        """Each layer's state for `n` sequences that have not begun."""
        n = whole_number("n", n, least=0)
        return [layer.mixer.init_state(n) for layer in self.layers]

    def prefill(
        self,
        tokens: ArrayLike,
        states: Sequence[MixerState] | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        slots: ArrayLike | None = None,
        remat: bool = False,
        implementation: str | None = None,
        scan: Scan | None = None,
    ) -> tuple[Array, list[MixerState]]:
        """Hidden states `[B, L, hidden_size]` for `logits`, and the states to go on from.

        Args:
            tokens: integer `[B, L]`. An id outside the vocabulary is refused, or, if it is traced,
                gives NaN. Padding may have any id.
            states: from `init_states` or an earlier call; by default the rows begin here.
            segment_ids: integer `[B, L]`. A new document begins wherever the id changes, even from
                one call to the next.
            mask: `[B, L]`, false at padding.
            slots: integer `[B, L]`. The states are then a pool, and this names the entry that each
                token continues; a negative slot is padding. Under a `jax.jit` that donates the
                pool, it is updated in place.
            remat: whether a gradient computes each layer again, instead of keeping its insides.
            implementation: the operators' back end, as for `compute_mamba_scan`.
            scan: a function to call in place of the blocks' own scan.
        """
        size = self.config.vocab_size
        checked = check_tokens(
            tokens, "B, L", size, segment_ids=segment_ids, mask=mask, slots=slots
        )
        if states is not None or slots is not None:
            states = self._check_states(states, *checked)
        return _through_layers(self, states, *checked, _Choices(implementation, scan, remat))

    def step(
        self,
        tokens: ArrayLike,
        states: Sequence[MixerState],
        *,
        slots: ArrayLike | None = None,
        implementation: str | None = None,
    ) -> tuple[Array, list[MixerState]]:
        """Like `prefill`, for one token a row: `tokens` and `slots` are `[B]`."""
        checked = check_tokens(tokens, "B", self.config.vocab_size, slots=slots)
        states = self._check_states(states, *checked)
        return _through_layers(self, states, *checked, _Choices(implementation))

    def logits(self, hidden: Array) -> Array:
        """Float32 `[..., V]`, from the hidden states of `prefill` or `step`."""
        if hidden.shape[-1:] != (width := self.config.hidden_size,):
            raise ValueError(f"hidden has shape {hidden.shape}; expected [..., {width}].")
        head = self.embeddings if self.lm_head is None else self.lm_head
        return _logits(hidden, self.norm_f, head, self.config.layer_norm_epsilon)

    def generate(
        self,
        tokens: ArrayLike,
        max_new_tokens: int,
        *,
        mask: ArrayLike | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: int | Sequence[int] | None = None,
        key: Array | None = None,
    ) -> Array:
        """The prompts, followed by `max_new_tokens` more.

        Args:
            tokens: integer `[B, L]`.
            max_new_tokens: how many to add to each row.
            mask: `[B, L]`, false at padding, which may stand anywhere.
            temperature: above zero, tokens are drawn with `key`. By default the likeliest is taken.
            top_k: draw only among this many likeliest tokens.
            top_p: then only among the fewest of those whose probability reaches this.
            stop_tokens: a row that has produced one of these repeats it to the end. The work ends
                once every row has.
            key: a JAX random key.
        """
        size = self.config.vocab_size
        prompts, packing = check_tokens(tokens, "B, L", size, mask=mask)
        count = whole_number("max_new_tokens", max_new_tokens, least=0)
        sampler = Sampler.checked(temperature, top_k, top_p, key)
        stops = _generation.stop_table(stop_tokens, size)
        return _generation.generate(self, prompts, packing.mask, count, sampler, stops)

    def _check_states(self, states: Any, tokens: Array, packing: Packing) -> list[MixerState]:
        expected = f"expected a list of {len(self.layers)}, as from init_states or prefill"
        if not isinstance(states, Sequence) or not all(isinstance(s, MixerState) for s in states):
            raise ValueError(f"states does not hold each layer's MixerState; {expected}.")
        if len(states) != len(self.layers):
            raise ValueError(f"states has {len(states)} entries; {expected}.")
        for layer, state in zip(self.layers, states, strict=True):
            layer.mixer.check_state(state, packing, tokens.shape)
        if packing.slots is not None:  # the operators, under our jit, cannot see their values
            check_slots(packing.slots, packing.mask, len(states[0].scan), tokens.ndim == 1)
        return list(states)


class _Choices(NamedTuple):
    implementation: str | None
    scan: Scan | None = None
    remat: bool = False
    whole: bool = False
    """Whether XLA keeps a layer as one function. That compiles sooner, but copies its states."""


@functools.partial(jax.jit, static_argnames="epsilon")
def _logits(hidden: Array, norm: Array, head: Array, epsilon: float) -> Array:
    return product(rms_norm(hidden, norm, epsilon), head).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="choices")
def _all_logits(model: MambaLM, tokens: Array, packing: Packing, choices: _Choices) -> Array:
    return model.logits(_through_layers(model, None, tokens, packing, choices)[0])


@functools.partial(jax.jit, static_argnames="choices")
def _through_layers(
    model: MambaLM,
    states: list[MixerState] | None,
    tokens: Array,
    packing: Packing,
    choices: _Choices,
) -> tuple[Array, list[MixerState]]:
    hidden, after = _embed(model.embeddings, tokens, packing), []
    if model.config.residual_in_fp32:
        hidden = widened(hidden)
    through = _jitted_layer(choices.whole)
    for i, layer in enumerate(model.layers):
        state = None if states is None else states[i]
        hidden, state = through(layer, hidden, state, packing, model.config, choices)
        after.append(state)
    return hidden, after


def _embed(table: Array, tokens: Array, packing: Packing) -> Array:
    unknown = (tokens < 0) | (tokens >= len(table))
    rows = jax.typeof(tokens).sharding  # on an explicit mesh, a gather must be told
    placed = rows if rows.mesh.explicit_axes else None
    vectors = table.at[jnp.where(unknown, 0, tokens)].get(mode="clip", out_sharding=placed)
    if (live := packing.live) is not None:
        unknown &= live
    if tokens.ndim == 2 and packing.ids is None and packing.slots is None:
        unknown = unknown.any(1, keepdims=True)  # the row is one sequence
    return jnp.where(unknown[..., None], jnp.nan, vectors)


@functools.cache
def _jitted_layer(whole: bool) -> Callable[..., tuple[Array, MixerState]]:
    """JAX traces it once for all layers. If it stays `whole`, XLA also optimises it only once."""
    inline: dict[str, Any] = {"inline": vars(jax)["Inline"].XLA_LATE} if whole else {}
    return jax.jit(_through_layer, static_argnames=("config", "choices"), **inline)


def _can_stay_whole() -> bool:
    """Only on a lone CPU device, since XLA carries no sharding through a whole function."""
    return hasattr(jax, "Inline") and [device.platform for device in jax.devices()] == ["cpu"]


def _through_layer(
    layer: _Layer,
    hidden: Array,
    state: MixerState | None,
    packing: Packing,
    config: Config,
    choices: _Choices,
) -> tuple[Array, MixerState]:
    def run(layer: _Layer, hidden: Array, state: MixerState | None) -> tuple[Array, MixerState]:
        inputs = rms_norm(hidden, layer.norm, config.layer_norm_epsilon)
        change, state = layer.mixer.mix(
            inputs, state, packing, implementation=choices.implementation, scan=choices.scan
        )
        return hidden + change.astype(hidden.dtype), state

    hidden, state = (jax.checkpoint(run) if choices.remat else run)(layer, hidden, state)
    # With nothing fused across layers, their kernels are the same, and are compiled once.
    return jax.lax.optimization_barrier(hidden), state
