"""A whole Mamba block in Flax Linen, which learns to repeat what it saw two steps before."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from mamba_scan import causal_conv1d, compute_mamba_scan


class MambaBlock(nn.Module):
    states: int = 16
    taps: int = 4
    expand: int = 2

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        width = inputs.shape[-1]
        channels, rank = self.expand * width, -(-width // 16)
        x, z = jnp.split(nn.Dense(2 * channels, use_bias=False)(inputs), 2, -1)

        weight = self.param("conv_weight", nn.initializers.lecun_normal(), (self.taps, channels))
        bias = self.param("conv_bias", nn.initializers.zeros, (channels,))
        x = causal_conv1d(x, weight, bias, activation="silu")

        projected = nn.Dense(rank + 2 * self.states, use_bias=False)(x)
        delta, b, c = jnp.split(projected, (rank, rank + self.states), -1)
        delta = nn.Dense(channels, bias_init=initial_delta_bias)(delta)
        a = -jnp.exp(self.param("log_rates", initial_log_rates, (self.states, channels)))
        d = self.param("d", nn.initializers.ones, (channels,))
        y = compute_mamba_scan(x, a, b, c, delta, d, z=z, delta_softplus=True)
        return nn.Dense(width, use_bias=False)(y)


def initial_delta_bias(key: jax.Array, shape: Any, dtype: Any = float) -> jax.Array:
    """After the softplus, step sizes from 0.001 to 0.1."""
    return jnp.log(jnp.expm1(10 ** jax.random.uniform(key, shape, dtype, -3, -1)))


def initial_log_rates(key: jax.Array, shape: Any) -> jax.Array:
    return jnp.log(jnp.ones(shape).cumsum(0))


inputs = jax.random.normal(jax.random.key(0), (16, 64, 1))
targets = jnp.pad(inputs, [(0, 0), (2, 0), (0, 0)])[:, :-2]
model, optimiser = nn.Sequential([nn.Dense(16), MambaBlock(), nn.Dense(1)]), optax.adam(1e-2)


@jax.jit
def step(params: Any, state: Any) -> tuple[Any, Any, jax.Array]:
    loss, grads = jax.value_and_grad(lambda p: ((model.apply(p, inputs) - targets) ** 2).mean())(
        params
    )
    updates, state = optimiser.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


params = jax.jit(model.init)(jax.random.key(1), inputs)
state = optimiser.init(params)
for _ in range(300):
    params, state, loss = step(params, state)
print(f"Explained variance: {1 - loss / targets.var():.1%}")
