"""What options, transformations and lengths cost, as ratios from interleaved rounds.

python -m benchmarks.overheads
"""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from mamba_scan import compat, compute_mamba_scan
from mamba_scan.bench import Case, device_lock, interleave
from mamba_scan.bench._host import Host, Work

Sampler = Callable[[], float]
LAYER = Case(2, 1024, 1536, 16)


def report(title: str, base: Sampler, others: dict[str, Sampler], rounds: int = 25) -> None:
    first, *rest = interleave({"": base} | others, rounds).values()
    for name, samples in zip(others, rest, strict=True):
        ratio = statistics.median(p / q for p, q in zip(samples, first, strict=True))
        print(f"| {name} | {title} | {ratio:.2f} | {statistics.median(samples):.4g} |", flush=True)


def sampler(work: Work, function: Any = compute_mamba_scan) -> Sampler:
    host = Host()
    host.load(work)
    host.prepare(0, function)
    return functools.partial(host.sample, 0)


def timed(function: Callable[..., Any], *arguments: Any, calls: int = 1) -> Sampler:
    def sample() -> float:
        jax.block_until_ready(function(*arguments))
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(function(*arguments))
        return 1e3 * (time.perf_counter() - start) / calls

    return sample


def through_compat(case: Case) -> Sampler:
    """With arrays that lie in mamba_ssm's layout, so that none of its transposes cancels."""
    work = case.work()
    work["arrays"] = {
        name: value.mT if value.ndim > 1 else value for name, value in work["arrays"].items()
    }
    return sampler(work, lambda x, a, b, c, dt, d: compat.selective_scan_fn(x, dt, a, b, c, d))


def options() -> None:
    for mode in ("fwd", "fwd_bwd"):
        bare = replace(LAYER, mode=mode)
        chosen = [
            ("z", "delta_bias", "delta_softplus"),
            ("segment_ids",),
            ("mask",),
            ("reverse",),
            ("groups",),
        ]
        others = {
            ", ".join(names): sampler(replace(bare, options=names).work()) for names in chosen
        }
        others |= {
            dtype: sampler(replace(bare, dtype=dtype).work()) for dtype in ("bfloat16", "float16")
        }
        others["vmap over the batch"] = sampler(
            bare.work(), jax.vmap(compute_mamba_scan, (0, None, 0, 0, 0, None))
        )
        others["compat"] = through_compat(bare)
        report(f"the bare call, {mode}", sampler(bare.work()), others)


def lengths() -> None:
    for mode in ("fwd", "fwd_bwd"):
        short, long = (sampler(Case(1, length, 512, 16, mode).work()) for length in (4096, 40960))
        report(f"L = 4,096, {mode}", short, {"L = 40,960": long}, 10)
    long, short = (sampler(Case(*rows, 1024, 16).work()) for rows in ((32, 2048), (4096, 16)))
    report("B, L = 32, 2048", long, {"B, L = 4096, 16": short}, 7)


def cores() -> None:
    for mode in ("fwd", "fwd_bwd"):
        sample = sampler(Case(1, 20000, 128, 16, mode).work())
        wall, busy = time.perf_counter(), time.process_time()
        ms = statistics.median(sample() for _ in range(20))
        ratio = (time.process_time() - busy) / (time.perf_counter() - wall)
        print(f"| cores' time at B = 1, D = 128, {mode} | wall time | {ratio:.2f} | {ms:.4g} |")


def dispatch() -> None:
    arrays = jax.device_put(tuple(Case(1, 16, 64, 16).work()["arrays"].values()))
    trivial = jax.jit(lambda x, *_: x + 1, keep_unused=True)
    calls = {"jitted call": jax.jit(compute_mamba_scan), "eager call": compute_mamba_scan}
    others = {name: timed(function, *arrays, calls=500) for name, function in calls.items()}
    report("a trivial jitted function", timed(trivial, *arrays, calls=500), others)


def lowering() -> None:
    arrays = tuple(LAYER.work()["arrays"].values())

    def lower(layers: int, transform: Callable[..., Any]) -> None:
        def model(x: Any, *rest: Any) -> Any:
            for _ in range(layers):
                x = compute_mamba_scan(x, *rest)
            return x.sum()

        jax.clear_caches()
        jax.jit(transform(model)).lower(*arrays)

    for name, transform in (("forward", lambda f: f), ("gradient", jax.grad)):
        many = {f"lowering 48 layers, {name}": timed(lower, 48, transform)}
        report("one layer", timed(lower, 1, transform), many, 7)


if __name__ == "__main__":
    print("| this | against | ratio | ms |\n| --- | --- | --- | --- |")
    with device_lock():
        for measure in (options, lengths, cores, dispatch, lowering):
            measure()
