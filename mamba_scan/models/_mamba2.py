"""The Mamba-2 block."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mamba_scan import compute_mamba2_scan, mamba2_step
from mamba_scan.models import _initial
from mamba_scan.models._arithmetic import rms_norm, widened
from mamba_scan.models._config import Mamba2Config
from mamba_scan.models._mixer import Mixer, Scan


class Mamba2Mixer(Mixer):
    """Maps [B, L, hidden_size] to the same. Parameters have Hugging Face's names and shapes."""

    in_proj: eqx.nn.Linear
    """Gives the gate, then x, B and C, then dt."""
    conv1d: eqx.nn.Linear
    """Over x, B and C. `weight` has each channel's taps, oldest first."""
    dt_bias: Array
    A_log: Array
    D: Array
    norm: Array
    """The weight of an RMS norm after the gate, which is taken over each group of heads."""
    out_proj: eqx.nn.Linear
    config: Mamba2Config = eqx.field(static=True)

    def __init__(self, config: Mamba2Config, *, key: Array, dtype: DTypeLike | None = None) -> None:
        channels, heads = config.channels, config.heads
        convolved = channels + 2 * config.n_groups * config.state_size
        keys, (dtype, precise) = iter(jax.random.split(key, 5)), _initial.weight_types(dtype)

        def linear(inputs: int, outputs: int, bias: bool) -> eqx.nn.Linear:
            return _initial.linear(inputs, outputs, bias, next(keys), dtype)

        self.in_proj = linear(config.hidden_size, channels + convolved + heads, config.use_bias)
        self.conv1d = linear(config.conv_kernel, convolved, config.use_conv_bias)
        self.dt_bias = _initial.dt_bias(heads, next(keys), precise)
        self.A_log = jnp.log(jax.random.uniform(next(keys), (heads,), precise, 1, 16))
        self.D = jnp.ones(heads, precise)
        self.norm = jnp.ones(channels, dtype)
        self.out_proj = _initial.out_proj(config, next(keys), dtype)
        self.config = config

    def _operators(self) -> tuple[Scan, Scan]:
        return compute_mamba2_scan, mamba2_step

    def _scan_shape(self) -> tuple[int, ...]:
        return self.config.state_size, self.config.heads, self.config.head_dim

    def _split(self, projected: Array) -> tuple[Array, ...]:
        edges = [self.config.channels, projected.shape[-1] - self.config.heads]
        z, to_convolve, delta = jnp.split(projected, edges, -1)
        return to_convolve, z, delta

    def _scan_arguments(self, convolved: Array, *bypassing: Array) -> tuple[Any, dict[str, Any]]:
        config, (z, delta) = self.config, bypassing
        edges = [config.channels, config.channels + config.n_groups * config.state_size]
        x, b, c = jnp.split(convolved, edges, -1)
        x, z = (_in_parts(v, config.heads) for v in (x, z))
        b, c = (_in_parts(v, config.n_groups) for v in (b, c))
        keywords = {"z": z, "delta_bias": self.dt_bias, "delta_softplus": True}
        if config.time_step_limit != (0, math.inf):
            keywords["delta_limit"] = tuple(map(float, config.time_step_limit))
        return (x, -jnp.exp(widened(self.A_log)), b, c, delta, self.D), keywords

    def _finish(self, y: Array) -> Array:
        flat, groups = (*y.shape[:-2], self.config.channels), self.config.n_groups
        by_group, weight = _in_parts(y.reshape(flat), groups), _in_parts(self.norm, groups)
        return rms_norm(by_group, weight, self.config.layer_norm_epsilon).reshape(flat)


def _in_parts(values: Array, count: int) -> Array:
    return values.reshape(*values.shape[:-1], count, values.shape[-1] // count)
