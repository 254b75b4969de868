"""What is stored after the final, with real kernels, planted errors and a made-up clock."""

import contextlib

import pytest

from mamba_scan import CpuTiles
from mamba_scan.bench import Case, Host
from mamba_scan.targets import cpu
from mamba_scan.tiles import store, tuned_table
from mamba_scan.tune import _job, _space, _track

pytestmark = pytest.mark.usefixtures("own_folders", "on_cpu")

CASE = Case(8, 70, 32, 4)
PRESENT, RIVAL = CpuTiles(1, 4, 4), CpuTiles(2, 16, 16)


@pytest.fixture
def tuned(monkeypatch):
    def tuned(rival_ms, wrong=lambda tiles, whole: False):
        """`rival_ms` is on the shortened sequence and on the whole. The present tiles take 1."""

        class Planted(Host):
            @property
            def whole(self):
                return self.work["arrays"]["x"].shape[1] == CASE.seq

            def outputs(self, tiles):
                scale = 1.01 if wrong(tiles, self.whole) else 1
                return {name: value * scale for name, value in super().outputs(tiles).items()}

            def sample(self, tiles, *_):
                return rival_ms[self.whole] if tiles == RIVAL else 1.0

        monkeypatch.setattr(_space, "_SHORT_UPDATES", 1)
        monkeypatch.setattr(_job, "candidates", lambda *_: {RIVAL: RIVAL})
        monkeypatch.setattr(_track.Track, "_new_host", lambda _: Planted())
        job = _job.Job(CpuTiles, cpu.probe(), CASE)
        store(CpuTiles, job.device, {job.key: PRESENT})
        with contextlib.closing(_track.Track(job.device)) as track:
            row = job.run(track, 600)
        return row, tuned_table(CpuTiles, job.device).entries[job.key]

    return tuned


@pytest.mark.parametrize(
    ("rival_ms", "rounds", "winner"),
    [((0.5, 0.5), 3, RIVAL), ((0.5, 0.9), 10, RIVAL), ((0.5, 1.1), 10, PRESENT)],
)
def test_the_whole_sequence_decides(tuned, rival_ms, rounds, winner):
    row, stored = tuned(rival_ms)
    assert (row["after"]["count"], stored) == (rounds, winner)


def test_a_winner_that_is_wrong_only_on_the_whole_sequence_is_not_stored(tuned):
    row, stored = tuned((0.5, 0.5), lambda tiles, whole: tiles == RIVAL and whole)
    assert (row["tuning"]["outcome"], stored) == ("undecided", PRESENT) and "is off" in row["error"]


def test_wrong_tiles_give_way_to_slower_ones(tuned):
    row, stored = tuned((2, 2), lambda tiles, _: tiles == PRESENT)
    assert (row["tuning"]["outcome"], stored) == ("replaced", RIVAL)
