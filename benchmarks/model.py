"""The models at the dimensions of mamba-130m and mamba2-130m, on CPU, with random weights.

    python -m benchmarks.model [decode] [prefill] [compile] [transformers] [--family mamba2]

The last of these needs PyTorch and transformers.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mamba_scan.bench import device_lock, interleave
from mamba_scan.models import Mamba2Config, MambaConfig, MambaLM

CONFIGS = {
    "mamba": MambaConfig(50280, 768, 24),
    "mamba2": Mamba2Config(50288, 768, 24, n_groups=1, tie_word_embeddings=True),
}
PROMPT = np.random.default_rng(0).integers(1, 50280, (1, 1024))
NEW_TOKENS = 16


def decode(family: str) -> None:
    """A token, against the matrix products that any implementation must do for it."""
    model = new_model(family)
    matrices = [np.asarray(weight) for weight in weights_of(model)]
    states = [np.array(s.scan).reshape(model.config.state_size, -1).T for s in model.init_states(1)]
    pairs = [(m, np.ones(m.shape[1], np.float32)) for m in matrices + [s + 1 for s in states]]

    def products() -> None:
        for _ in range(NEW_TOKENS):
            for matrix, vector in pairs:
                matrix @ vector

    @functools.partial(jax.jit, donate_argnames="states")
    def step(model: MambaLM, tokens: jax.Array, states: Any) -> tuple[jax.Array, Any]:
        hidden, states = model.step(tokens, states)
        return model.logits(hidden).argmax(-1), states

    def stepping(model: MambaLM) -> Callable[[], Any]:
        carry = [jnp.ones(1, int), model.init_states(1)]

        def steps() -> jax.Array:
            for _ in range(NEW_TOKENS):
                carry[:] = step(model, *carry)
            return carry[0]

        return steps

    ms = medians(
        rounds=7,
        numpy=products,
        step=stepping(model),
        narrow=stepping(new_model(family, "bfloat16")),
        first=lambda: model.generate(PROMPT[:, :1], 1),
        more=lambda: model.generate(PROMPT[:, :1], 1 + NEW_TOKENS),
    )
    ms["generate"] = ms["more"] - ms["first"]
    for label, side, base in [
        ("a token of generate / NumPy's products", "generate", "numpy"),
        ("a jitted step / NumPy's products", "step", "numpy"),
        ("a bfloat16 step / a float32 step", "narrow", "step"),
    ]:
        report(family, label, ms[side] / NEW_TOKENS, ms[base] / NEW_TOKENS)


def prefill(family: str) -> None:
    model = new_model(family)
    matrices = weights_of(model)[:-1]
    inputs = {m.shape[1]: jnp.ones((PROMPT.size, m.shape[1])) for m in matrices}

    @jax.jit
    def products(matrices: list[jax.Array], inputs: dict[int, jax.Array]) -> jax.Array:
        total = jnp.zeros(())
        for matrix in matrices:  # the barriers keep each product whole, and in its turn
            matrix, total = jax.lax.optimization_barrier((matrix, total))
            total += jax.lax.optimization_barrier(jnp.inner(inputs[matrix.shape[1]], matrix))[0, 0]
        return total

    ms = medians(5, ours=lambda: model.prefill(PROMPT)[0], base=lambda: products(matrices, inputs))
    report(family, "prefill of 1,024 tokens / its matrix products", ms["ours"], ms["base"])


def compile_time(family: str) -> None:
    """From a new process each time, as a user meets it. The kernels come from their disk cache."""
    for label, with_optimiser in [("loss and gradient", False), ("those and AdamW", True)]:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            jobs = [(family, layers, with_optimiser) for layers in (1, 48, 12)]
            _, deep, shallow = pool.starmap(compile_ms, jobs, chunksize=1)
        report(family, f"compiling {label}, 48 layers / 12", deep, shallow)


def compile_ms(family: str, layers: int, with_optimiser: bool) -> float:
    config = dataclasses.replace(CONFIGS[family], num_hidden_layers=layers)
    model = jax.eval_shape(lambda: MambaLM(config, key=jax.random.key(0)))
    optimiser = optax.adamw(1e-3) if with_optimiser else optax.identity()

    def train(model: MambaLM, state: Any, tokens: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(model, tokens)
        updates, state = optimiser.update(gradients, state, model)
        return value, optax.apply_updates(model, updates) if with_optimiser else gradients, state

    arguments = model, jax.eval_shape(optimiser.init, model), jnp.asarray(PROMPT[:, :256])
    return timed(lambda: jax.jit(train).lower(*arguments).compile())


def beside_transformers(family: str) -> None:
    import torch
    import transformers

    ours, ids = new_model(family), torch.tensor(PROMPT)
    with tempfile.TemporaryDirectory() as folder:
        ours.save_pretrained(folder)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    train = jax.jit(jax.value_and_grad(loss))

    @torch.no_grad()
    def their_prefill() -> Any:
        return theirs.lm_head(theirs.backbone(ids).last_hidden_state[:, -1])

    def their_train() -> Any:
        theirs.zero_grad()
        value = theirs(ids[:, :256], labels=ids[:, :256], use_cache=False).loss
        value.backward()
        return value.detach()

    tasks: dict[str, tuple[Callable[[], Any], Callable[[], Any], int]] = {
        "prefill of 1,024 tokens": (
            their_prefill,
            lambda: ours.logits(ours.prefill(PROMPT)[0][:, -1]),
            3,
        ),
        "loss and gradient at L = 256": (their_train, lambda: train(ours, PROMPT[:, :256])[0], 2),
        "decoding 32 tokens": (
            lambda: theirs.generate(ids[:, :1], max_new_tokens=32, do_sample=False),
            lambda: ours.generate(PROMPT[:, :1], 32),
            5,
        ),
    }
    for name, (slow, fast, rounds) in tasks.items():
        np.testing.assert_allclose(np.asarray(slow()), np.asarray(fast()), atol=1e-2)
        ms = medians(rounds, theirs=slow, ours=fast)
        report(family, f"{name}, transformers / ours", ms["theirs"], ms["ours"])


def new_model(family: str, dtype: str = "float32") -> MambaLM:
    """Loaded from a folder, as a model that is served would be."""
    with tempfile.TemporaryDirectory() as folder:
        MambaLM(CONFIGS[family], key=jax.random.key(0)).save_pretrained(folder)
        return MambaLM.from_pretrained(folder, dtype)


def weights_of(model: MambaLM) -> list[jax.Array]:
    """The matrix of each product, the head's last."""
    names = "in_proj", "x_proj", "dt_proj", "out_proj"
    mixers = [layer.mixer for layer in model.layers]
    found = [getattr(m, name).weight for m in mixers for name in names if hasattr(m, name)]
    return [*found, model.embeddings]


def loss(model: MambaLM, tokens: jax.Array) -> jax.Array:
    logits = model(tokens)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def medians(rounds: int, **sides: Callable[[], Any]) -> dict[str, float]:
    for side in sides.values():
        timed(side)
    samples = interleave({k: functools.partial(timed, side) for k, side in sides.items()}, rounds)
    return {name: statistics.median(values) for name, values in samples.items()}


def timed(function: Callable[[], Any]) -> float:
    time.sleep(0.15)  # the last side's threads spin for a while after their work
    start = time.perf_counter()
    jax.block_until_ready(function())
    return 1e3 * (time.perf_counter() - start)


def report(family: str, label: str, first: float, second: float) -> None:
    print(f"| {family} | {label} | {first:.1f} / {second:.1f} | {first / second:.2f} |", flush=True)


def main() -> None:
    parts = dict(
        decode=decode, prefill=prefill, compile=compile_time, transformers=beside_transformers
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["decode", "prefill", "compile"])
    parser.add_argument("--family", choices=CONFIGS)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"{', '.join(unknown)}: expected any of {', '.join(parts)}")
    print("| model | what | ms | ratio |\n| --- | --- | --- | --- |")
    with device_lock():
        for part in options.parts:
            for family in [options.family] if options.family else CONFIGS:
                parts[part](family)


if __name__ == "__main__":
    main()
