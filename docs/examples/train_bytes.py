"""Trains a byte-level language model with optax on packed text, saves it, and samples from it.

Each paragraph is a document. Rows are cut from all of them laid end to end, so there is no padding,
and `segment_ids` keeps each document from seeing the one before. Run it again with more `--steps`
and it resumes, exactly as if it had never stopped.

    python docs/examples/train_bytes.py runs/bytes --steps 600 --text book.txt
"""

import argparse
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

from mamba_scan.models import MambaConfig, MambaLM

EDGE = 256  # the token before and after each document; the others are bytes
CONFIG = MambaConfig(257, hidden_size=64, num_hidden_layers=2, eos_token_id=EDGE)
BATCH, LENGTH, SAVE_EVERY = 8, 128, 200
OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1), optax.adam(optax.linear_schedule(1e-3, 1e-2, 10), b2=0.95)
)


def tokenise(text: str) -> np.ndarray:
    documents = [part.strip().encode() for part in re.split(r"\n\s*\n", text) if part.strip()]
    return np.array([token for document in documents for token in (EDGE, *document)] + [EDGE])


def draw_rows(stream: np.ndarray, step: int) -> np.ndarray:
    """Seeded by the step, so that a resumed run sees the same rows."""
    starts = np.random.default_rng(step).integers(len(stream) - LENGTH, size=(BATCH, 1))
    return stream[starts + np.arange(LENGTH + 1)]


def bits_per_byte(model: MambaLM, rows: jax.Array) -> jax.Array:
    inputs, targets = rows[:, :-1], rows[:, 1:]
    logits = model(inputs, segment_ids=(inputs == EDGE).cumsum(1))
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean() / np.log(2)


@jax.jit(donate_argnames=("model", "state"))
def train_step(model: MambaLM, state: Any, rows: jax.Array) -> tuple[MambaLM, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(bits_per_byte)(model, rows)
    updates, state = OPTIMISER.update(gradients, state, model)
    return optax.apply_updates(model, updates), state, loss


def save(run: Path, step: int, model: MambaLM, state: Any) -> None:
    """The folder takes its name only once it is whole."""
    with tempfile.TemporaryDirectory(dir=run) as aside:
        draft = Path(aside, "draft")
        model.save_pretrained(draft)
        eqx.tree_serialise_leaves(draft / "optimiser.eqx", state)
        draft.rename(run / f"step-{step}")


def resume(run: Path) -> tuple[int, MambaLM, Any]:
    step = max((int(path.name.removeprefix("step-")) for path in run.glob("step-*")), default=0)
    if step == 0:
        model = MambaLM(CONFIG, key=jax.random.key(0))
        return 0, model, OPTIMISER.init(model)
    model = MambaLM.from_pretrained(folder := run / f"step-{step}")
    return step, model, eqx.tree_deserialise_leaves(folder / "optimiser.eqx", OPTIMISER.init(model))


def sample(model: MambaLM, prompt: str) -> str:
    tokens = [[EDGE, *prompt.encode()]]
    text = model.generate(
        tokens, 200, temperature=0.8, top_p=0.9, stop_tokens=[EDGE], key=jax.random.key(0)
    )
    return bytes(token for token in text[0].tolist() if token != EDGE).decode(errors="replace")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--text", type=Path, help="in UTF-8; by default, Python's own help")
    parser.add_argument("--prompt", default="The ")
    options = parser.parse_args(arguments)
    text = options.text.read_text("utf-8-sig") if options.text else "\n\n".join(topics.values())
    if len(stream := tokenise(text)) <= LENGTH:
        parser.error(f"the text must be longer than {LENGTH} bytes")

    options.run.mkdir(parents=True, exist_ok=True)
    done, model, state = resume(options.run)
    for step in range(done + 1, options.steps + 1):
        model, state, loss = train_step(model, state, draw_rows(stream, step))
        if step % SAVE_EVERY == 0 or step == options.steps:
            save(options.run, step, model, state)
            print(f"Step {step}: {loss:.2f} bits a byte.")
    print(sample(model, options.prompt))


if __name__ == "__main__":
    main()
