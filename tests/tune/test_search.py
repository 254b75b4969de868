"""The search on a simulated clock, and the pruning on real compiler output."""

import math
from dataclasses import astuple

import numpy as np
import pytest

from mamba_scan import GpuTiles, TpuTiles
from mamba_scan.bench import ROUNDS, interleave
from mamba_scan.tiles import DIRECTIONS, Key, Problem
from mamba_scan.tune._search import halve
from mamba_scan.tune._space import candidates
from tests.support.emulation import imaginary_gpu, imaginary_tpu

GPU, PROBLEM = imaginary_gpu(90), Problem(8, 2048, 1536, 64, "bfloat16")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("seed", range(5))
def test_halving_finds_a_hidden_best_with_a_fraction_of_the_samples(direction, seed):
    field, rng, taken = (
        list(candidates(GpuTiles, GPU, direction, PROBLEM)),
        np.random.default_rng(seed),
        [],
    )
    best = field[rng.integers(len(field))]
    broken = set(field[::7]) - {best}

    def true_ms(tiles):
        pairs = zip(astuple(tiles), astuple(best), strict=True)
        return 1 + 0.04 * sum(abs(math.log2(p / q)) for p, q in pairs)

    def sample(tiles):
        if tiles in broken:
            raise RuntimeError
        taken.append(tiles)
        return true_ms(tiles) * rng.lognormal(0, 0.03) * (2 if rng.random() < 0.05 else 1)

    def race(alive, rounds):
        samplers = {tiles: lambda tiles=tiles: sample(tiles) for tiles in alive}
        return interleave(
            samplers, rounds, failed=lambda *_: None, pause=lambda _: None, shuffle=rng.shuffle
        )

    (winner,) = halve(field, race, 1, 2, lambda: True)
    assert true_ms(winner) < 1.05
    assert len(taken) < ROUNDS * len(field) / 2


def test_out_of_time_it_decides_on_what_it_has():
    races = []
    found = halve(
        [5, 3, 9, 1, 7],
        lambda alive, _: races.append(1) or {n: [n] for n in alive},
        2,
        2,
        lambda: False,
    )
    assert (found, races) == ([1, 3], [1])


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
def test_tiles_that_spill_are_pruned():
    pytest.importorskip("triton")
    call = GPU, "backward", Problem(8, 2048, 1536, 16, "bfloat16")
    assert GpuTiles(16, 32, 4, 2, 4).waste(*call) is None
    assert "spills" in GpuTiles(16, 32, 4, 4, 8).waste(*call)
