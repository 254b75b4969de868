"""The Mamba block: projections, a short convolution, and the scan."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan import compute_mamba_scan, mamba_step
from mamba_scan.models._config import MambaConfig
from mamba_scan.models._convolution import delayed

Scan = Callable[..., Any]


class MixerState(NamedTuple):
    history: Array
    """[B, conv_kernel - 1, D]: the convolution's latest inputs."""
    scan: Array
    """[B, S, D]."""


class MambaMixer(eqx.Module):
    """Maps [B, L, hidden_size] to the same. Parameters have Hugging Face's names and shapes."""

    in_proj: eqx.nn.Linear
    conv1d: eqx.nn.Linear
    """`weight` is [D, conv_kernel]: each channel's taps, oldest first."""
    x_proj: eqx.nn.Linear
    dt_proj: eqx.nn.Linear
    A_log: Array
    D: Array
    out_proj: eqx.nn.Linear

    def __init__(self, config: MambaConfig, *, key: Array) -> None:
        width, channels, states = config.hidden_size, config.channels, config.state_size
        keys = iter(jax.random.split(key, 6))

        def linear(inputs: int, outputs: int, bias: bool) -> eqx.nn.Linear:
            return eqx.nn.Linear(inputs, outputs, bias, key=next(keys))

        self.in_proj = linear(width, 2 * channels, config.use_bias)
        self.conv1d = linear(config.conv_kernel, channels, config.use_conv_bias)
        self.x_proj = linear(channels, config.rank + 2 * states, False)
        self.out_proj = linear(channels, width, config.use_bias)
        # As in the paper: step sizes log-uniform from 0.001 to 0.1, and rates of 1 to S.
        dt = 1e-3 * jnp.exp(jax.random.uniform(next(keys), (channels,)) * math.log(100))
        self.dt_proj = eqx.tree_at(
            lambda layer: layer.bias, linear(config.rank, channels, True), jnp.log(jnp.expm1(dt))
        )
        self.A_log = jnp.tile(jnp.log(jnp.arange(1.0, states + 1)), (channels, 1))
        self.D = jnp.ones(channels)

    def __call__(self, inputs: Array, **options: Any) -> Array:
        """Takes the keywords of `prefill`."""
        return self.prefill(inputs, **options)[0]

    def prefill(
        self,
        inputs: Array,
        state: MixerState | None = None,
        *,
        segment_ids: Array | None = None,
        mask: Array | None = None,
        scan: Scan = compute_mamba_scan,
    ) -> tuple[Array, MixerState]:
        """Also returns the state to carry on from. `scan` stands in for `compute_mamba_scan`."""
        if inputs.ndim != 3 or inputs.shape[-1] != self.in_proj.in_features:
            expected = f"[B, L, {self.in_proj.in_features}]"
            raise ValueError(f"inputs has shape {inputs.shape}; expected {expected}.")
        if mask is not None:
            inputs = jnp.where(mask[..., None], inputs, 0)
        x, z = jnp.split(project(self.in_proj, inputs), 2, -1)
        channels, kernel = self.conv1d.weight.shape
        history = state.history if state else jnp.zeros((len(x), kernel - 1, channels), x.dtype)
        taps, history = delayed(x, history, segment_ids, mask)
        arrays, options = self._scan_arguments(taps, z)
        y, final = scan(
            *arrays,
            **options,
            initial_state=state and state.scan,
            return_final_state=True,
            segment_ids=segment_ids,
            mask=mask,
        )
        return project(self.out_proj, y.astype(x.dtype)), MixerState(history, final)

    def step(self, inputs: Array, state: MixerState) -> tuple[Array, MixerState]:
        """One token: `inputs` is [B, hidden_size]."""
        x, z = jnp.split(project(self.in_proj, inputs), 2, -1)
        window = jnp.concatenate([state.history, x[:, None]], 1)
        arrays, options = self._scan_arguments(jnp.unstack(window, axis=1), z)
        y, scanned = mamba_step(state.scan, *arrays, **options)
        return project(self.out_proj, y), MixerState(window[:, 1:], scanned)

    def _scan_arguments(self, taps: Sequence[Array], z: Array) -> tuple[Any, dict[str, Any]]:
        weights, bias = self.conv1d.weight.T, self.conv1d.bias
        x = jax.nn.silu(sum(map(jnp.multiply, taps, weights), 0 if bias is None else bias))
        rank, states = self.dt_proj.weight.shape[1], self.A_log.shape[1]
        low_rank, b, c = jnp.split(project(self.x_proj, x), [rank, rank + states], -1)
        a, delta = -jnp.exp(self.A_log.T.astype(jnp.float32)), low_rank @ self.dt_proj.weight.T
        options = {"z": z, "delta_bias": self.dt_proj.bias, "delta_softplus": True}
        return (x, a, b, c, delta, self.D), options


def project(layer: eqx.nn.Linear, inputs: Array) -> Array:
    outputs = jnp.inner(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias
