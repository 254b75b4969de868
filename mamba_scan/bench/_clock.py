"""Takes samples in turn, so that whatever the machine is doing falls on all sides alike."""

import contextlib
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import filelock
import jax

from mamba_scan._files import shared_lock

K = TypeVar("K")

_OWN_RANDOM = random.Random()


def interleave(
    samplers: Mapping[K, Callable[[], float]],
    rounds: int,
    *,
    failed: Callable[[K, Exception], object] | None = None,
    pause: Callable[[float], object] = time.sleep,
    shuffle: Callable[[list[K]], object] = _OWN_RANDOM.shuffle,
) -> dict[K, list[float]]:
    """One sample from each side in each round, in milliseconds.

    The order turns from round to round, so each side takes each place equally often. If `failed`
    is given, a side that raises is reported to it and left out, and the others go on.
    """
    samples: dict[K, list[float]] = {key: [] for key in samplers}
    keys, last_ms = list(samplers), 0.0
    shuffle(keys)  # or, under drift, the middle round would always favour the same side
    for round_ in range(rounds):
        cycle, turn = divmod(round_, len(keys) or 1)
        order = keys[turn:] + keys[:turn]
        for key in order[:: -1 if cycle % 2 else 1]:
            if key not in samples:
                continue
            # A slow rival may still be freeing gigabytes, which would stall the next side.
            pause(min(0.1, 0.002 + last_ms / 4e3))
            try:
                samples[key].append(last_ms := samplers[key]())
            except Exception as error:
                if failed is None:
                    raise
                failed(key, error)
                del samples[key]
    return samples


@contextlib.contextmanager
def device_lock() -> Iterator[None]:
    """Held by whatever is timing on this machine's default platform. It may be taken again."""
    lock = shared_lock(Path(tempfile.gettempdir()), jax.default_backend())
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for another benchmark to release {lock.lock_file}", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield
