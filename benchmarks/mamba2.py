"""Mamba-2 on the CPU: its share of the processor's peak, and what documents and length cost.

python -m benchmarks.mamba2 [--part NAME]... [--shape B,L,H,P,S]...
"""

import argparse
import functools
import math
import os
import statistics
from typing import Any

import jax
import numpy as np

from benchmarks.floor import multiply_adds
from benchmarks.overheads import Sampler, report, sampler
from mamba_scan import compute_mamba2_scan
from mamba_scan.bench import Case, device_lock, interleave

Shape = tuple[int, ...]
SHAPES = [(1, 2048, 24, 64, 128)]
MODES = ("fwd", "fwd_bwd")


def scan(shape: Shape, mode: str, **arrays: Any) -> Sampler:
    work = Case.of("mamba2", shape, mode).work()
    return sampler(work, functools.partial(compute_mamba2_scan, **jax.device_put(arrays)))


def peak(shape: Shape, rounds: int) -> None:
    """Two multiply-adds an update, and for chunks of 32, 16 more for each channel and step."""
    sides = {"scan": scan(shape, "fwd"), "one": multiply_adds()}
    ours, one = map(statistics.median, interleave(sides, rounds).values())
    floor = one * math.prod(shape) * (2 + 16 / shape[-1]) / len(os.sched_getaffinity(0))
    print(f"| the multiply-adds alone | default, fwd, {shape} | {floor / ours:.2f} | {floor:.4g} |")


def documents(shape: Shape, rounds: int) -> None:
    batch, length, heads, head_size, states = shape
    starts = np.broadcast_to(np.arange(length) % 200 == 0, (batch, length))
    ids = starts.cumsum(dtype="int32").reshape(batch, length) - 1
    pool = np.zeros((starts.sum(), states, heads, head_size), "float32")
    for mode in MODES:
        others = {
            "documents of 200 steps": scan(shape, mode, segment_ids=ids),
            "slots of 200 steps": scan(shape, mode, slots=ids, initial_state=pool),
        }
        report(f"one document, {mode}, {shape}", scan(shape, mode), others, rounds)


def length(shape: Shape, rounds: int) -> None:
    short = (shape[0], 1024, *shape[2:])
    for mode in MODES:
        longer = {"L = 10,240": scan((shape[0], 10_240, *shape[2:]), mode)}
        report(f"{mode}, {short}", scan(short, mode), longer, rounds)


PARTS = {part.__name__: part for part in (peak, documents, length)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--shape", action="append", type=lambda s: tuple(map(int, s.split(","))))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print("| what | against | ratio of times | ms |\n| --- | --- | --- | --- |")
    with device_lock():
        for name in options.part or PARTS:
            for shape in options.shape or SHAPES:
                PARTS[name](shape, options.rounds)


if __name__ == "__main__":
    main()
