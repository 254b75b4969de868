"""Serves requests that arrive and retire at any time, from one pool of states.

Each request holds a slot, which is an entry of the pool. At every tick, one `prefill` reads the
prompts that have arrived, packed into one row, and one `step` advances all the other requests. The
shapes never change, so each is compiled once; and the pool is donated, so it is never copied.

    python docs/examples/continuous_batching.py --model FOLDER
"""

import argparse
from collections import deque
from dataclasses import dataclass, field

import jax
import numpy as np

from mamba_scan.models import MambaConfig, MambaLM, MixerState

SLOTS = 4
ROW = 32  # prompt tokens read in a tick. A longer prompt goes on in the next
PADDING = -1  # the slot of a place that holds no token

Pool = list[MixerState]


@dataclass
class Request:
    prompt: list[int]
    max_new_tokens: int
    stop_token: int
    read: int = 0
    answer: list[int] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.answer) == self.max_new_tokens or self.answer[-1:] == [self.stop_token]


@jax.jit(donate_argnames="pool")
def clear(pool: Pool, slot: int) -> Pool:
    return jax.tree.map(lambda entries: entries.at[slot].set(0), pool)


@jax.jit(donate_argnames="pool")
def prefill(
    model: MambaLM, pool: Pool, tokens: jax.Array, slots: jax.Array, ends: jax.Array
) -> tuple[jax.Array, Pool]:
    hidden, pool = model.prefill(tokens[None], pool, slots=slots[None])
    return model.logits(hidden[0, ends]).argmax(-1), pool


@jax.jit(donate_argnames="pool")
def step(model: MambaLM, pool: Pool, tokens: jax.Array, slots: jax.Array) -> tuple[jax.Array, Pool]:
    hidden, pool = model.step(tokens, pool, slots=slots)
    return model.logits(hidden).argmax(-1), pool


class Server:
    def __init__(self, model: MambaLM) -> None:
        self.model, self.pool = model, model.init_states(SLOTS)
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}

    def tick(self) -> None:
        for slot in range(SLOTS):
            if slot not in self.running and self.waiting:
                self.pool = clear(self.pool, slot)
                self.running[slot] = self.waiting.popleft()
        self.advance_answers()
        self.read_prompts()
        self.running = {slot: r for slot, r in self.running.items() if not r.finished}

    def advance_answers(self) -> None:
        answering = {slot: request for slot, request in self.running.items() if request.answer}
        if not answering:
            return
        tokens, slots = np.zeros(SLOTS, int), np.full(SLOTS, PADDING)
        for row, (slot, request) in enumerate(answering.items()):
            tokens[row], slots[row] = request.answer[-1], slot
        picked, self.pool = step(self.model, self.pool, tokens, slots)
        for request, token in zip(answering.values(), picked.tolist(), strict=False):
            request.answer.append(token)

    def read_prompts(self) -> None:
        tokens, slots, ends = np.zeros(ROW, int), np.full(ROW, PADDING), np.zeros(SLOTS, int)
        used = 0
        for slot, request in self.running.items():
            piece = request.prompt[request.read :][: ROW - used]
            place = slice(used, used := used + len(piece))
            tokens[place], slots[place], ends[slot] = piece, slot, used - 1
            request.read += len(piece)
        if not used:
            return
        picked, self.pool = prefill(self.model, self.pool, tokens, slots, ends)
        for slot, request in self.running.items():
            if request.read == len(request.prompt) and not request.answer:
                request.answer.append(picked.tolist()[slot])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint; by default, a small random model")
    source = parser.parse_args(arguments).model
    small = MambaConfig(30, hidden_size=32, num_hidden_layers=2, tie_word_embeddings=False)
    model = MambaLM.from_pretrained(source) if source else MambaLM(small, key=jax.random.key(0))

    rng = np.random.default_rng(0)
    requests = [
        Request(rng.integers(model.config.vocab_size, size=length).tolist(), count, stop_token=3)
        for length, count in rng.integers(1, [60, 20], (12, 2)).tolist()
    ]
    server, to_come, ticks = Server(model), deque(requests), 0
    while to_come or server.waiting or server.running:
        for _ in range(min(rng.poisson(0.5), len(to_come))):
            server.waiting.append(to_come.popleft())
        server.tick()
        ticks += 1

    equal = 0
    for request in requests:
        count, stop = request.max_new_tokens, request.stop_token
        alone = model.generate([request.prompt], count, stop_tokens=[stop]).tolist()[0][-count:]
        equal += alone == request.answer + [stop] * (count - len(request.answer))
    print(f"After {ticks} ticks, {equal} of {len(requests)} answers equal those of generate.")


if __name__ == "__main__":
    main()
