"""The A/B's statistics, on a simulated clock."""

import collections
import contextlib
import itertools
import os

import numpy as np
import pytest

from mamba_scan.bench import ROUNDS, Worker, device_lock, interleave
from mamba_scan.bench._statistics import contrast, summarise
from tests.support import machines


def simulate(seed, slowdown=1.0, drift=0.0, rounds=ROUNDS):
    """3% noise, a stall in one sample of 20, and a machine that slows by `drift` a sample."""
    rng, ticks = np.random.default_rng(seed), itertools.count()

    def side(ms):
        def sample():
            stall = 2 if rng.random() < 0.05 else 1
            return ms * rng.lognormal(0, 0.03) * stall * (1 + drift * next(ticks))

        return sample

    samples = interleave(
        {0: side(1), 1: side(slowdown)}, rounds, pause=lambda _: None, shuffle=rng.shuffle
    )
    return contrast(samples[0], samples[1])


def verdicts(**settings):
    return collections.Counter(simulate(seed, **settings)["verdict"] for seed in range(100))


def test_a_side_against_itself_gets_no_verdict():
    assert verdicts()[None] >= 95


def test_a_planted_slowdown_is_found():
    assert verdicts(slowdown=1.15)["slower"] >= 95
    assert verdicts(slowdown=1 / 1.15)["faster"] >= 95


@pytest.mark.parametrize("drift", [0.02, -0.02])
def test_drift_favours_neither_side(drift):
    runs = [simulate(seed, drift=drift) for seed in range(100)]
    assert all(run["verdict"] is None for run in runs)
    assert abs(np.mean([run["speedup"] for run in runs]) - 1) < 0.01


def test_too_few_samples_get_no_verdict():
    found = simulate(0, slowdown=10, rounds=9)
    assert (found["iqr_overlap"], found["verdict"]) == (False, None)


def test_the_interval_holds_the_true_ratio():
    intervals = [simulate(seed, slowdown=2)["speedup_ci95"] for seed in range(100)]
    assert sum(low <= 0.5 <= high for low, high in intervals) >= 90
    assert np.median(np.diff(intervals)) < 0.05


def test_summary():
    found = summarise(range(101))
    assert {name: found[name] for name in found if name != "samples_ms"} == dict(
        count=101, mean=50, min=0, q1=25, p50=50, q3=75, p90=90, p95=95, p99=99, max=100
    )


@pytest.mark.parametrize("sides", [2, 3, 4])
def test_each_side_takes_each_place_equally_often(sides):
    order = []
    samplers = {i: lambda i=i: order.append(i) or 1 for i in range(sides)}
    interleave(samplers, 2 * sides, pause=lambda _: None)
    places = collections.Counter((i % sides, side) for i, side in enumerate(order))
    assert list(places.values()) == [2] * sides**2


def test_the_pause_is_longer_after_a_slow_side():
    pauses = []
    interleave(
        {"slow": lambda: 300, "fast": lambda: 1}, 1, pause=pauses.append, shuffle=lambda _: None
    )
    assert pauses[1] > 10 * pauses[0] > 0


def test_a_worker_is_scheduled_with_its_parent_but_misses_its_ctrl_c():
    with contextlib.closing(Worker()) as worker:
        assert worker.apply(os.getsid, 0) == os.getsid(0)
        assert worker.apply(os.getpgid, 0) != os.getpgid(0)


@pytest.mark.usefixtures("own_folders")
def test_a_second_benchmark_waits_for_the_device():
    source = "from mamba_scan.bench import *\nwith device_lock(): print('mine')"
    with device_lock(), device_lock():
        second = machines.start("-c", source, JAX_PLATFORMS="" if machines.has_gpu() else "cpu")
        assert any("Waiting for another benchmark" in line for line in second.stderr)
        assert second.poll() is None
    assert machines.finish(second) == "mine"
