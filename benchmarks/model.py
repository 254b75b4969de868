"""The model beside transformers' at mamba-130m's dimensions, on CPU: python -m benchmarks.model

Both have the same random weights. Needs PyTorch and transformers.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
import torch
import transformers

from mamba_scan.bench import device_lock, interleave
from mamba_scan.models import MambaLM

NEW_TOKENS = 32


def main() -> None:
    torch.manual_seed(0)
    config = transformers.MambaConfig(num_hidden_layers=24, eos_token_id=None)
    theirs = transformers.MambaForCausalLM(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = MambaLM.from_pretrained(folder)
    tokens = np.random.default_rng(0).integers(1, config.vocab_size, (1, 1024))
    ids = torch.tensor(tokens)

    @eqx.filter_jit
    def prefill(model: MambaLM, tokens: Any) -> jax.Array:
        return model.logits(model.prefill(tokens)[0][:, -1])

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def train(model: MambaLM, tokens: Any) -> jax.Array:
        logits = model(tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @torch.no_grad()
    def their_prefill() -> Any:
        return theirs.lm_head(theirs.backbone(ids).last_hidden_state[:, -1])

    def their_train() -> Any:
        theirs.zero_grad()
        loss = theirs(ids[:, :256], labels=ids[:, :256], use_cache=False).loss
        loss.backward()
        return loss.detach()

    tasks: dict[str, tuple[Callable[[], Any], Callable[[], Any], int]] = {
        "prefill of 1,024 tokens": (their_prefill, lambda: prefill(ours, tokens), 3),
        "loss and gradient at L = 256": (their_train, lambda: train(ours, tokens[:, :256])[0], 2),
        f"decoding {NEW_TOKENS} tokens": (
            lambda: theirs.generate(ids[:, :1], max_new_tokens=NEW_TOKENS, do_sample=False),
            lambda: ours.generate(tokens[:, :1], NEW_TOKENS),
            5,
        ),
    }
    print("| task | transformers s | ours s | speed-up |\n| --- | --- | --- | --- |")
    for name, (*sides, rounds) in tasks.items():
        np.testing.assert_allclose(*(np.asarray(side()) for side in sides), atol=1e-2)
        samples = interleave({side: lambda side=side: timed(side) for side in sides}, rounds)
        slow, fast = (statistics.median(samples[side]) / 1e3 for side in sides)
        print(f"| {name} | {slow:.2f} | {fast:.2f} | {slow / fast:.1f} |", flush=True)


def timed(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    np.asarray(function())
    return 1e3 * (time.perf_counter() - start)


if __name__ == "__main__":
    with device_lock():
        main()
