"""A training step of one Mamba block in Flax, before and after our two operators replace its own.

python -m benchmarks.block
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.overheads import Sampler, report, timed
from benchmarks.peers import lax_scan
from mamba_scan import causal_conv1d, compute_mamba_scan
from mamba_scan.bench import device_lock

BATCH, LENGTH, WIDTH = 8, 256, 128
CHANNELS, STATES, TAPS, RANK = 2 * WIDTH, 16, 4, WIDTH // 16


class OurConv(nn.Module):
    """With the parameters of `nn.Conv`."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (TAPS, 1, CHANNELS))
        bias = self.param("bias", nn.initializers.zeros, (CHANNELS,))
        return causal_conv1d(x, kernel[:, 0], bias, activation="silu")


def discretised_scan(
    x: Array, a: Array, b: Array, c: Array, delta: Array, d: Array, z: Array, delta_softplus: bool
) -> Array:
    """As the paper's algorithm has it: every step's decay and input first, and then the loop."""
    dt = (nn.softplus(delta) if delta_softplus else delta)[:, :, None]
    steps = jnp.exp(dt * a), dt * x[:, :, None] * b[..., None], c[..., None]

    def step(h: Array, now: list[Array]) -> tuple[Array, Array]:
        h = now[0] * h + now[1]
        return h, (h * now[2]).sum(1)

    _, y = jax.lax.scan(step, jnp.zeros((len(x), *a.shape)), [v.swapaxes(0, 1) for v in steps])
    return (y.swapaxes(0, 1) + d * x) * nn.silu(z)


class Block(nn.Module):
    scan: Callable[..., Array] = compute_mamba_scan
    our_conv: bool = True

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        x, z = jnp.split(nn.Dense(2 * CHANNELS, use_bias=False)(inputs), 2, -1)
        if self.our_conv:
            x = OurConv(name="conv")(x)
        else:
            grouped = {"feature_group_count": CHANNELS, "padding": "CAUSAL", "name": "conv"}
            x = nn.silu(nn.Conv(CHANNELS, (TAPS,), **grouped)(x))
        projected = nn.Dense(RANK + 2 * STATES, use_bias=False)(x)
        delta, b, c = jnp.split(projected, (RANK, RANK + STATES), -1)
        a = -jnp.exp(self.param("log_rates", nn.initializers.uniform(2), (STATES, CHANNELS)))
        d = self.param("d", nn.initializers.ones, (CHANNELS,))
        y = self.scan(x, a, b, c, nn.Dense(CHANNELS)(delta), d, z=z, delta_softplus=True)
        return nn.Dense(WIDTH, use_bias=False)(y)


def main() -> None:
    inputs = jax.random.normal(jax.random.key(0), (BATCH, LENGTH, WIDTH))
    params = jax.jit(Block().init)(jax.random.key(1), inputs)

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(block: Block, params: Any, inputs: Array) -> Any:
        return jax.grad(lambda p: ((block.apply(p, inputs) - inputs) ** 2).mean())(params)

    def checked(block: Block) -> Sampler:
        found = (jax.tree.leaves(gradients(v, params, inputs)) for v in (block, Block()))
        for got, want in zip(*found, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-2 * abs(want).max())  # a GPU's is TF32
        return timed(gradients, block, params, inputs)

    blocks = {
        "lax.scan after discretising, and nn.Conv": Block(discretised_scan, our_conv=False),
        "lax.scan and nn.Conv": Block(lax_scan, our_conv=False),
        "lax.scan and our convolution": Block(lax_scan),
        "our scan and nn.Conv": Block(our_conv=False),
    }
    others = {name: checked(block) for name, block in blocks.items()}
    report("both of ours", checked(Block()), others, rounds=5)


if __name__ == "__main__":
    print("| this | against | ratio | ms |\n| --- | --- | --- | --- |")
    with device_lock():
        main()
