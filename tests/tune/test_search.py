"""The search on made-up landscapes, and the pruning on real compiler output."""

import itertools
from dataclasses import astuple

import numpy as np
import pytest

from mamba_scan import CpuTiles, GpuTiles, TpuTiles
from mamba_scan.bench import ROUNDS
from mamba_scan.tiles import DIRECTIONS, Key, Problem
from mamba_scan.tune._search import search
from mamba_scan.tune._space import candidates, distance
from tests.support.emulation import imaginary_gpu, imaginary_tpu

GPU, PROBLEM = imaginary_gpu(90), Problem(8, 2048, 1536, 64, "bfloat16")
GRID = [CpuTiles(*each) for each in itertools.product((1, 2, 4, 8), (8, 16, 32), (64, 128, 256))]


class Landscape:
    """Its clock goes on by 2 s for a wave of compiles, and by 10 ms for a sample."""

    def __init__(self, sample, width=2, broken=()):
        self.sample, self.width, self.broken = sample, width, broken
        self.waves, self.samples = [], []

    @property
    def seconds(self):
        return 2 * len(self.waves) + 0.01 * len(self.samples)

    def compile(self, wave):
        self.waves.append(wave)
        return [tiles for tiles in wave if tiles not in self.broken]

    def race(self, wave, rounds):
        self.samples += wave * rounds
        return {tiles: [self.sample(tiles) for _ in range(rounds)] for tiles in wave}


def bowl(best):
    return lambda tiles: 1.2 ** distance(tiles, best)


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("width", [2, 8])
def test_it_ends_near_a_hidden_best_in_a_fifth_of_a_sweep(direction, width):
    field = list(candidates(GpuTiles, GPU, direction, PROBLEM))
    points, behind, shares = np.log2([astuple(tiles) for tiles in field]), [], []
    for seed in range(40):
        # A skewed bowl, so that the fields interact, with noise, stalls and tiles that fail.
        rng = np.random.default_rng(seed)
        best, skew = rng.integers(len(field) // 2), rng.normal(0.15 * np.eye(6), 0.08)
        true = dict(zip(field, 1 + (((points - points[best]) @ skew) ** 2).sum(1), strict=True))

        def sample(tiles, true=true, rng=rng):
            return true[tiles] * rng.lognormal(0, 0.02) * (2 if rng.random() < 0.05 else 1)

        timer = Landscape(sample, width, set(field[::7]) - {field[best]})
        behind.append(true[search(field, field[:1], timer, lambda: True)[0]] - 1)
        shares.append(timer.seconds / (len(field) * (2 / width + 0.01 * ROUNDS)))
        assert {len(wave) for wave in timer.waves} == {width}, "no worker stands idle"
    assert np.mean(behind) < 0.03 and np.mean(shares) < 0.2


def test_it_walks_to_a_far_corner_and_compiles_nothing_twice():
    timer = Landscape(bowl(GRID[-1]), width=1)
    assert search(GRID, [GRID[0], GRID[0]], timer, lambda: True)[0] == GRID[-1]
    compiled = list(itertools.chain(*timer.waves))
    assert len({*compiled}) == len(compiled) < len(GRID) / 2


def test_a_clear_loser_gets_two_samples_and_a_close_rival_more():
    ms = dict(zip(GRID, (1, 1.01, 1.5), strict=False))
    timer = Landscape(ms.get, width=3)
    assert search(list(ms), GRID[:1], timer, lambda: True) == list(ms)
    assert [timer.samples.count(tiles) for tiles in ms] == [10, 10, 2]


def test_it_goes_on_past_tiles_that_fail():
    timer = Landscape(bowl(GRID[0]), broken=GRID[:-1])
    assert search(GRID, GRID[:1], timer, lambda: True) == GRID[-1:]
    assert search(GRID, GRID[:1], Landscape(None, broken=GRID), lambda: True) == []


def test_out_of_time_it_decides_on_what_it_has():
    timer = Landscape(bowl(GRID[-1]))
    assert search(GRID, GRID[:2], timer, lambda: False) == [GRID[1], GRID[0]]


@pytest.mark.parametrize("device", [GPU, imaginary_gpu(86), imaginary_tpu()], ids=lambda d: d.kind)
def test_the_default_shapes_have_candidates_that_fit(device):
    kind = GpuTiles if device.implementation == "triton" else TpuTiles
    problems = [Problem(*shape) for shape in kind.tuning_shapes()]
    keys = {Key.of("forward", problem) for problem in problems}
    assert {key.states for key in keys} == {4, 8, 16, 32, 64, 128, 256}
    assert len(keys) == 14
    for problem in problems:
        found = candidates(kind, device, "backward", problem)
        assert len(found) >= 4
        for tiles, entry in found.items():
            assert entry.fit(device, "backward", problem) == tiles
            assert not entry.misfit(device, "backward", problem)


@pytest.mark.gpu
@pytest.mark.slow
def test_tiles_that_spill_are_pruned():
    pytest.importorskip("triton")
    call = GPU, "backward", Problem(8, 2048, 1536, 16, "bfloat16")
    assert GpuTiles(16, 32, 4, 2, 4).waste(*call) is None
    assert "spills" in GpuTiles(16, 32, 4, 4, 8).waste(*call)
