import concurrent.futures
import json
from dataclasses import replace

import pytest

from mamba_scan import CpuTiles, GpuTiles, explain
from mamba_scan._files import BadInput
from mamba_scan.targets import cpu
from mamba_scan.targets.gpu.chip import LIMITS
from mamba_scan.tiles import DIRECTIONS, Device, Key, Problem, Table, _lookup, look_up
from mamba_scan.tiles._tuned import store, tuned_path
from tests.support import cases, machines
from tests.support.emulation import imaginary_gpu

pytestmark = pytest.mark.usefixtures("own_folders", "on_cpu")

PROBLEM = Problem(8, 1024, 1024, 16)
KEY, TILES = Key.of("forward", PROBLEM), CpuTiles(1, 4, 16)
DEVICE = Device("numba", "made up", "avx2", 2)


def read(path):
    return Table.read(path, [CpuTiles])


def test_sources_in_order(monkeypatch):
    shipped = {}
    monkeypatch.setattr(_lookup, "_shipped", lambda kind, name: shipped.get(name))

    def found():
        config, source = look_up(CpuTiles, DEVICE, PROBLEM)
        return config.forward, source

    assert found() == (CpuTiles.by_rule(DEVICE, "forward", PROBLEM), "modelled")
    for name, source, tiles in [
        ("avx2", "modelled", CpuTiles(2, 4, 16)),
        ("made up", "measured", CpuTiles(4, 4, 16)),
    ]:
        shipped[name] = Table(CpuTiles, name, source, {KEY._replace(fill=None): tiles}, 1)
        assert found() == (tiles, source)
    store(CpuTiles, DEVICE, {KEY: TILES})
    assert found() == (TILES, "tuned")


def test_an_entry_holds_for_nearby_shapes_only():
    store(CpuTiles, DEVICE, {KEY: TILES})
    for near in {"length": 77}, {"states": 13}, {"batch": 4, "channels": 3000}:
        assert look_up(CpuTiles, DEVICE, replace(PROBLEM, **near))[1] == "tuned"
    for far in {"states": 64}, {"dtype": "bfloat16"}, {"batch": 1, "channels": 128}:
        assert look_up(CpuTiles, DEVICE, replace(PROBLEM, **far))[1] == "modelled"


@pytest.mark.parametrize("family", [*LIMITS, "sm_87", "sm_200"])
def test_gpu_tiles_fit_at_every_size_and_give_a_thread_no_more_work(family):
    device = Device("triton", "made up", family, 100)
    for states in [*range(1, 300), 512, 5000]:
        for length, channels in (1, 1), (1, 1000), (100, 20), (100, 1000):
            problem = Problem(2, length, channels, states, "bfloat16")
            config, source = look_up(GpuTiles, device, problem)
            assert source == "modelled"
            for direction in DIRECTIONS:
                tiles = getattr(config, direction)
                assert not tiles.misfit(device, direction, problem)
                assert tiles.thread_states * tiles.thread_channels in (4, 8) or states < 3


def test_a_gpu_that_would_be_loaded_unevenly_gets_finer_tiles_unless_they_were_timed():
    device, uneven = replace(imaginary_gpu(86), cores=132), Problem(8, 2048, 1536, 16, "bfloat16")
    coarse, _ = look_up(GpuTiles, device, replace(uneven, batch=88))
    fine, _ = look_up(GpuTiles, device, uneven)
    assert fine.forward == replace(coarse.forward, thread_channels=1) != coarse.forward
    assert fine.backward == replace(coarse.backward, channels=32) != coarse.backward
    store(GpuTiles, device, {Key.of(each, uneven): getattr(coarse, each) for each in DIRECTIONS})
    assert look_up(GpuTiles, device, uneven) == (coarse, "tuned")


def test_one_narrow_row_still_gives_every_core_a_task():
    config, _ = look_up(CpuTiles, DEVICE, Problem(1, 1000, 128, 16))
    assert max(config.forward.task_channels, config.backward.task_channels) <= 32
    config, _ = look_up(CpuTiles, replace(DEVICE, cores=64), Problem(1, 1000, 2048, 16))
    assert max(config.forward.task_channels, config.backward.task_channels) <= 32


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]}", "", "not valid JSON"),
        (
            '"channels": 4',
            '"channels": 5',
            r"expected a power of two. - at `\$.entries\[0\].tiles`",
        ),
        ('"channels": 4', '"lanes": 4', "lanes"),
        ('"forward"', '"sideways"', r"\$.entries\[0\].direction"),
        ('"device_kind": "', '"device_kind": "other ', "is for 'other"),
        ('"op": "mamba1"', '"op": "other"', "is for 'other' on 'numba'"),
        ('"schema_version": 2', '"schema_version": 3', "schema version 3"),
    ],
)
def test_a_bad_table_gets_one_warning_and_is_never_overwritten(old, new, message):
    arrays, device = cases.draw((1, 5, 16, 2)), cpu.probe()
    key, shipped = Key.of("forward", Problem(1, 5, 16, 2)), explain(**arrays)
    store(CpuTiles, device, {key: TILES})
    path = tuned_path(CpuTiles, device)
    path.write_text(damaged := path.read_text().replace(old, new))
    with pytest.warns(UserWarning, match=f"shipped tiles.*{path.name}.*{message}") as warnings:
        assert explain(**arrays) == explain(**arrays) == shipped
    assert len(warnings) == 1
    with pytest.raises(BadInput, match="untouched"):
        store(CpuTiles, device, {key: TILES})
    assert path.read_text() == damaged


def test_tiles_too_large_for_the_chip_reach_no_kernel():
    device, huge = imaginary_gpu(86), GpuTiles(64, 64, 4, 2, 8)
    store(GpuTiles, device, {Key.of("backward", PROBLEM): huge})
    with pytest.warns(UserWarning, match="bytes of shared memory"):
        assert look_up(GpuTiles, device, PROBLEM)[1] == "modelled"


def test_an_outdated_table_is_set_aside_whole():
    path, old = (
        tuned_path(CpuTiles, DEVICE),
        Table(CpuTiles, DEVICE.kind, "tuned", {KEY: TILES}, kernel_version=0),
    )
    path.parent.mkdir()
    path.write_text(old.to_json())
    with pytest.warns(UserWarning, match="tuned for other kernels"):
        assert look_up(CpuTiles, DEVICE, PROBLEM)[1] == "modelled"
    store(CpuTiles, DEVICE, {KEY._replace(states=2): TILES})
    assert read(path.with_suffix(".kernels-0.json")) == old
    assert list(read(path).entries) == [KEY._replace(states=2)]


def test_a_stored_table_still_opens_whole_even_from_an_editor(tmp_path):
    stored = machines.ROOT / "tests/data/table-v1.json"
    (tmp_path / "a.json").write_text(stored.read_text(), "utf-8-sig", newline="\r\n")
    old = json.loads(stored.read_bytes())
    entries = [entry | {"head_size": 1} for entry in old["entries"]]
    new = old | {"schema_version": 2, "op": "mamba1", "entries": entries}
    assert json.loads(read(tmp_path / "a.json").to_json()) == new


def test_two_writers_lose_nothing():
    keys = [KEY._replace(fill=4**i) for i in range(40)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: store(CpuTiles, DEVICE, {key: TILES}), keys))
    assert read(tuned_path(CpuTiles, DEVICE)).entries.keys() == set(keys)
