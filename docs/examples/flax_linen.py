"""The scan inside a Flax Linen module, which learns a running average."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from mamba_scan import compute_mamba_scan


class SelectiveLayer(nn.Module):
    channels: int = 32
    states: int = 8

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        gentle = partial(
            nn.Dense, kernel_init=nn.initializers.normal(0.1), bias_init=nn.initializers.normal(0.5)
        )
        x, z, delta = (gentle(self.channels)(inputs) for _ in range(3))
        b, c = (gentle(self.states)(inputs) for _ in range(2))
        log_rates = self.param("log_rates", nn.initializers.normal(1), (self.states, self.channels))
        y = compute_mamba_scan(x, -jnp.exp(log_rates), b, c, delta, z=z, delta_softplus=True)
        return nn.Dense(inputs.shape[-1])(y)


inputs = jax.random.normal(jax.random.key(0), (16, 64, 1))
targets = (inputs + jnp.pad(inputs, [(0, 0), (1, 0), (0, 0)])[:, :-1]) / 2
layer, optimiser = SelectiveLayer(), optax.adam(1e-2)


@jax.jit
def step(params: Any, state: Any) -> tuple[Any, Any, jax.Array]:
    loss, grads = jax.value_and_grad(lambda p: ((layer.apply(p, inputs) - targets) ** 2).mean())(
        params
    )
    updates, state = optimiser.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


params = jax.jit(layer.init)(jax.random.key(1), inputs)
state = optimiser.init(params)
for _ in range(300):
    params, state, loss = step(params, state)
print(f"Explained variance: {1 - loss / targets.var():.1%}")
