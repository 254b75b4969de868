"""The tuner, with real workers and kernels. The clock is made up, so that no test is timed."""

import io
import os
import tempfile
from pathlib import Path

import jax
import pytest

from mamba_scan import CpuTiles, explain
from mamba_scan.bench import Worker
from mamba_scan.targets import cpu
from mamba_scan.tiles import Key, Problem, Table
from mamba_scan.tiles._tuned import store, tuned_path
from mamba_scan.tune import _contest, _job, _search, _track, _tune
from tests.support import cases, machines

PROBLEM = Problem(8, 70, 32, 4)
LINE = "tune --implementation numba --shape 8,70,32,4"
PRESENT, GOOD, BEST = CpuTiles(1, 4, 4), CpuTiles(2, 8, 8), CpuTiles(2, 16, 16)
FAULTY = {
    CpuTiles(4, 4, 4): "dropped_carry",
    CpuTiles(4, 4, 8): "crashes",
    CpuTiles(4, 8, 8): "hangs",
    CpuTiles(4, 8, 16): "wrong_final_state",
}
KEYS = [Key.of(direction, PROBLEM) for direction in ("forward", "backward")]


@pytest.fixture
def arrange(command, monkeypatch):
    def arrange(milliseconds, faulty=()):
        def candidates(kind, device, direction, problem):
            return {tiles: tiles for tiles in (*milliseconds, *faulty)}

        def search(field, starts, track, has_time):
            every = field if track.case.mode == "fwd" else milliseconds
            return _search.search(list(milliseconds), [*starts, *every], track, has_time)

        def target(track, tiles):
            return (
                f"tests.support.planted:{FAULTY[tiles]}" if tiles in faulty else real(track, tiles)
            )

        def call(worker, method, *arguments):
            hanging = method == "prepare" and str(arguments[1]).endswith("hangs")
            worker.timeout = 1 if hanging else None
            result = real_call(worker, method, *arguments)
            if method == "sample":  # faulty tiles are the fastest
                return 0.5 if arguments[0] in faulty else milliseconds[arguments[0]]
            return result

        real, real_call = _track.Track.target, Worker._call
        monkeypatch.setattr(_job, "candidates", candidates)
        monkeypatch.setattr(_job, "search", search)
        monkeypatch.setattr(_contest, "_has_a_chance", lambda *_: False)
        monkeypatch.setattr(_track.Track, "target", target)
        monkeypatch.setattr(Worker, "_call", call)
        store(CpuTiles, cpu.probe(), dict.fromkeys(KEYS, PRESENT))

    return arrange


def table():
    return Table.read(tuned_path(CpuTiles, cpu.probe()), [CpuTiles]).entries


@pytest.mark.slow
def test_the_best_is_stored_and_faulty_candidates_fail_alone(arrange, command):
    arrange({PRESENT: 3.0, GOOD: 2.0, BEST: 1.0}, FAULTY)
    status, text, record = command(LINE)
    assert (status, table()) == (0, dict.fromkeys(KEYS, BEST))
    assert (
        str(tuned_path(CpuTiles, cpu.probe())) in text
        and "Remove that file" in text
        and "replaced" in text
    )
    forward, _ = record["results"]
    assert (forward["speedup"], forward["verdict"], forward["tuning"]["timed"]) == (3, "faster", 5)
    dropped = forward["tuning"]["dropped"]
    assert "is off" in dropped["4,4,4"]
    assert "state is off" in dropped["4,8,16"]
    assert "process ended" in dropped["4,4,8"] and "no answer" in dropped["4,8,8"]

    source = """
        from mamba_scan import explain
        from tests.support import cases
        print(explain(**cases.draw((9, 500, 32, 3))).source)
    """
    assert machines.run_python(source) == "tuned"


@pytest.mark.slow
def test_tiles_are_kept_unless_beaten_and_an_interruption_loses_no_decision(
    arrange, command, monkeypatch
):
    arrange({PRESENT: 1.0, GOOD: 1.0})
    tuned_path(CpuTiles, cpu.probe()).unlink()
    store(CpuTiles, cpu.probe(), {key._replace(fill=None): PRESENT for key in KEYS})

    def search(field, starts, track, has_time):
        if track.case.mode == "bwd":
            raise KeyboardInterrupt
        return track.compile([GOOD, PRESENT])

    monkeypatch.setattr(_job, "search", search)
    status, _, record = command(LINE)
    assert (status, [row["tuning"]["outcome"] for row in record["results"]]) == (130, ["kept"])
    assert (table()[KEYS[0]], KEYS[1] in table()) == (PRESENT, False)


def test_a_spent_budget_says_what_is_left(arrange, command):
    arrange({PRESENT: 1.0})
    status, text, record = command(f"{LINE} --budget 0.01")
    assert (status, record["results"]) == (0, []) and "2 entries to go" in text
    assert record["contests"][0]["winner"] == "numba", "what the table lacks comes first"


def test_tunes_in_the_same_second_keep_their_own_records(command, monkeypatch):
    monkeypatch.setattr(_tune.time, "strftime", lambda _: "noon")
    monkeypatch.setattr(_tune, "Track", lambda _: io.StringIO())
    monkeypatch.setattr(_job.Job, "run", lambda *_: {})
    monkeypatch.setattr(_contest.Contest, "run", lambda *_: {})
    paths = {_tune.tune([(1, 8, 8, 2)])["paths"]["record"] for _ in range(2)}
    assert len(paths) == 2 and all(Path(path).exists() for path in paths)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770], ids=oct)
def test_two_users_share_a_folder(mode, monkeypatch):
    source = """
        import jax, os, tempfile
        from mamba_scan.bench import device_lock
        from mamba_scan import CpuTiles
        from mamba_scan.targets import cpu
        from mamba_scan.tiles import Key, store
        device = cpu.probe()
        jax.devices()
        tempfile.tempdir = os.environ["MAMBA_SCAN_TUNING_DIR"]
        os.umask(0o077)
        os.setgroups([4000])
        for user, states in ((4001, 2), (4002, 4), (4001, 8)):
            os.setresgid(user, user, 0), os.setresuid(user, user, 0)
            with device_lock():
                store(CpuTiles, device, {Key("forward", "float32", states): CpuTiles(1, 8, 8)})
            os.setresuid(0, 0, 0)
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, 0, 4000)
        Path(folder).chmod(mode)
        monkeypatch.setenv("MAMBA_SCAN_TUNING_DIR", folder)
        machines.run_python(source)
        assert {key.states for key in table()} == {2, 4, 8}


def test_an_unreadable_table_stops_the_tuner_at_once(command):
    path = tuned_path(CpuTiles, cpu.probe())
    path.parent.mkdir()
    path.write_text("{ my notes")
    with pytest.warns(UserWarning, match="shipped tiles"):
        status, text, _ = command(LINE)
    assert (status, path.read_text()) == (2, "{ my notes") and "untouched" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--budget 0", "positive"),
        ("--shape 99999,99999,99999,16", "GB"),
        ("--implementation pallas", "runs on tpu"),
    ],
)
def test_bad_usage(command, arguments, message):
    status, text, _ = command(f"tune {arguments}")
    assert status == 2 and message in text


@pytest.mark.slow
def test_tpu_tiles_are_tuned_by_the_same_command(command):
    from tests.support.emulation import emulated_tpu

    with emulated_tpu():
        assert command("tune --implementation pallas --shape 1,40,128,2 --dtype float32")[0] == 0
        found = explain(
            **cases.draw((1, 40, 128, 2)), implementation="pallas", device=jax.devices("cpu")[0]
        )
    assert found.source == "tuned"
