"""The Mamba-1 block."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mamba_scan import compute_mamba_scan, mamba_step
from mamba_scan.models import _initial
from mamba_scan.models._arithmetic import product, project, rms_norm, widened
from mamba_scan.models._config import MambaConfig
from mamba_scan.models._mixer import Mixer, Scan


class MambaMixer(Mixer):
    """Maps [B, L, hidden_size] to the same. Parameters have Hugging Face's names and shapes."""

    in_proj: eqx.nn.Linear
    conv1d: eqx.nn.Linear
    """`weight` is [D, conv_kernel]: each channel's taps, oldest first."""
    x_proj: eqx.nn.Linear
    dt_proj: eqx.nn.Linear
    A_log: Array
    D: Array
    out_proj: eqx.nn.Linear
    dt_layernorm: Array | None
    b_layernorm: Array | None
    c_layernorm: Array | None
    config: MambaConfig = eqx.field(static=True)

    def __init__(self, config: MambaConfig, *, key: Array, dtype: DTypeLike | None = None) -> None:
        width, channels, states = config.hidden_size, config.channels, config.state_size
        keys, (dtype, precise) = iter(jax.random.split(key, 6)), _initial.weight_types(dtype)

        def linear(inputs: int, outputs: int, bias: bool) -> eqx.nn.Linear:
            return _initial.linear(inputs, outputs, bias, next(keys), dtype)

        self.in_proj = linear(width, 2 * channels, config.use_bias)
        self.conv1d = linear(config.conv_kernel, channels, config.use_conv_bias)
        self.x_proj = linear(channels, config.rank + 2 * states, False)
        self.out_proj = _initial.out_proj(config, next(keys), dtype)
        dt_bias = _initial.dt_bias(channels, next(keys), precise)
        self.dt_proj = eqx.tree_at(lambda v: v.bias, linear(config.rank, channels, True), dt_bias)
        self.A_log = jnp.tile(jnp.log(jnp.arange(1, states + 1, dtype=precise)), (channels, 1))
        self.D = jnp.ones(channels, precise)
        self.dt_layernorm, self.b_layernorm, self.c_layernorm = (
            jnp.ones(size, dtype) if config.mixer_norm_weights else None
            for size in (config.rank, states, states)
        )
        self.config = config

    def _operators(self) -> tuple[Scan, Scan]:
        return compute_mamba_scan, mamba_step

    def _scan_shape(self) -> tuple[int, ...]:
        return self.A_log.shape[::-1]

    def _split(self, projected: Array) -> tuple[Array, ...]:
        return tuple(jnp.split(projected, 2, -1))

    def _scan_arguments(self, convolved: Array, *bypassing: Array) -> tuple[Any, dict[str, Any]]:
        x, (z,), rank = convolved, bypassing, self.config.rank
        dt, b, c = jnp.split(project(self.x_proj, x), [rank, rank + self.config.state_size], -1)
        if (epsilon := self.config.mixer_rms_eps) is not None:
            dt = rms_norm(dt, self.dt_layernorm, epsilon)
            b = rms_norm(b, self.b_layernorm, epsilon)
            c = rms_norm(c, self.c_layernorm, epsilon)
        a, delta = -jnp.exp(widened(self.A_log.T)), product(dt, self.dt_proj.weight).astype(x.dtype)
        keywords = {"z": z, "delta_bias": self.dt_proj.bias, "delta_softplus": True}
        return (x, a, b, c, delta, self.D), keywords
