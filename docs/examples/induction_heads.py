"""Trains a two-layer Mamba on the induction-heads task of the Mamba paper, with optax.

A trigger token stands once among random tokens and again at the end, where the model must recall
the token that followed it. Trained at L = 256, it is tested on far longer sequences.

    python docs/examples/induction_heads.py --seed 0 --plot induction.png
"""

import argparse
import time
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from matplotlib.figure import Figure

from mamba_scan.models import MambaConfig, MambaLM

VOCABULARY, TRIGGER, BATCH = 16, 0, 8
# Short sequences come first, since the rule is easier to find in them.
CURRICULUM = [(16, 1000), (64, 600), (256, 3000)]


def draw(rng: np.random.Generator, batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    tokens = rng.integers(1, VOCABULARY, (batch, length))
    rows, places = np.arange(batch), rng.integers(length - 2, size=batch)
    tokens[rows, places] = tokens[:, -1] = TRIGGER
    return tokens, tokens[rows, places + 1]


@eqx.filter_jit
def predict(model: MambaLM, tokens: jax.Array) -> jax.Array:
    hidden, _ = model.prefill(tokens)
    return model.logits(hidden[:, -1])


def train(seed: int, curriculum: list[tuple[int, int]]) -> tuple[MambaLM, list[float]]:
    config = MambaConfig(VOCABULARY, hidden_size=32, num_hidden_layers=2, tie_word_embeddings=False)
    model, rng = MambaLM(config, key=jax.random.key(seed)), np.random.default_rng(seed)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-2, b2=0.95))

    def loss(model: MambaLM, tokens: jax.Array, answers: jax.Array) -> jax.Array:
        targets = optax.smooth_labels(jax.nn.one_hot(answers, VOCABULARY), 0.1)
        return optax.softmax_cross_entropy(predict(model, tokens), targets).mean()

    @jax.jit
    def step(model: MambaLM, state: Any, *batch: jax.Array) -> tuple[MambaLM, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(model, *batch)
        updates, state = optimiser.update(gradients, state)
        return eqx.apply_updates(model, updates), state, value

    state, losses = optimiser.init(model), []
    for length, steps in curriculum:
        for _ in range(steps):
            model, state, value = step(model, state, *draw(rng, BATCH, length))
            losses.append(float(value))
    return model, losses


def accuracy(model: MambaLM, length: int, batches: int) -> float:
    rng = np.random.default_rng([length, 1])
    examples = (draw(rng, BATCH, length) for _ in range(batches))
    return float(np.mean([predict(model, tokens).argmax(-1) == want for tokens, want in examples]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="induction.png")
    parser.add_argument("--quick", action="store_true", help="train and test at L = 16 only")
    options = parser.parse_args()
    lengths = [16] if options.quick else [64, 256, 1024, 4096, 16384]

    start = time.monotonic()
    model, losses = train(options.seed, CURRICULUM[: 1 if options.quick else None])
    print(f"Trained in {time.monotonic() - start:.0f} s.")
    scores = [accuracy(model, length, batches=32) for length in lengths]
    for length, score in zip(lengths, scores, strict=True):
        print(f"L = {length}: {score:.1%}")

    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(losses, linewidth=0.5)
    left.set(xlabel="step", ylabel="loss")
    right.semilogx(lengths, scores, "o-", base=2)
    right.set(xlabel="length", ylabel="accuracy", ylim=(0, 1.05))
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
