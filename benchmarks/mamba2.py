"""Mamba-2 on the CPU, as ratios from interleaved rounds.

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

from benchmarks import mamba2_peers
from benchmarks.floor import multiply_adds
from benchmarks.overheads import Sampler, report, sampler
from mamba_scan import compute_mamba2_scan, mamba2_step
from mamba_scan.bench import Case, device_lock, interleave

Shape = tuple[int, ...]
SHAPES = [
    (1, 2048, 24, 64, 128),
    (1, 1024, 48, 32, 128),
    (1, 512, 24, 128, 256),
    (3, 700, 10, 72, 100),
]
MODES = ("fwd", "fwd_bwd")


def scan(shape: Shape, mode: str, function: Any = compute_mamba2_scan, **arrays: Any) -> Sampler:
    work = Case.of("mamba2", shape, mode).work()
    return sampler(work, functools.partial(function, **jax.device_put(arrays)))


def peers(shape: Shape, rounds: int) -> None:
    for mode in MODES:
        xla = functools.partial(compute_mamba2_scan, implementation="xla")
        others = {"default": scan(shape, mode), "xla": scan(shape, mode, xla)}
        base = scan(shape, mode, mamba2_peers.chunk_loop)
        report(f"the chunk loop, {mode}, {shape}", base, others, rounds)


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


def step(shape: Shape, rounds: int) -> None:
    for batch in (1, 16):
        one = (batch, 1, *shape[2:])
        work = Case.of("mamba2", one, "step").work()
        ours = {"default": sampler(work, mamba2_step)}
        report(f"a plain step, {one}", sampler(work, mamba2_peers.plain_step), ours, rounds)


PARTS = {part.__name__: part for part in (peers, peak, documents, length, step)}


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
