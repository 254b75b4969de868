"""The kernels against `xla`, on a made-up clock."""

import functools
import types

import jax
import pytest

from mamba_scan import CpuTiles, TpuTiles, compute_mamba_scan, explain
from mamba_scan.bench import Case, Host
from mamba_scan.targets import cpu, tpu
from mamba_scan.tiles import Size, store, tuned_path
from mamba_scan.tune._contest import Contest
from tests.support import planted
from tests.support.emulation import imaginary_tpu

pytestmark = pytest.mark.usefixtures("own_folders", "on_cpu")

CASE = Case(2, 8, 4, 2)


def default_for(*shape, dtype="float32", **keywords):
    return explain(**Case(*shape, dtype=dtype).outline(), **keywords).implementation


def contest(xla_ms, xla=None):
    class Timed(Host):
        def sample(self, key):
            return xla_ms[self.work["mode"] != "fwd"] if key else 1.0

        def prepare(self, key, target):
            return super().prepare(key, xla if key and xla else target)

    return Contest(CpuTiles, cpu.probe(), CASE).run(types.SimpleNamespace(host=Timed))


def test_xla_becomes_the_default_near_where_it_won():
    assert contest((0.5, 1.0))["winner"] == "xla"
    assert default_for(2, 8, 4, 2) == default_for(1, 16, 5, 3) == "xla"
    for elsewhere in [(2, 17, 4, 2), (2, 8, 9, 2), (8, 8, 1, 2), (2, 8, 4, 5)]:
        assert default_for(*elsewhere) == "numba"
    assert default_for(2, 8, 4, 2, dtype="bfloat16") == "numba"
    assert default_for(2, 8, 4, 2, implementation="numba") == "numba"
    lowered = jax.jit(compute_mamba_scan).lower(**CASE.outline())
    assert "custom_call" not in lowered.as_text()

    store(CpuTiles, cpu.probe(), {}, {Size.of(Case(2, 16, 4, 2).problem): "numba"})
    assert (default_for(2, 9, 4, 2), default_for(2, 15, 4, 2)) == ("xla", "numba")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("xla_ms", "xla"), [((0.5, 1.2), None), ((0.5, 0.5), planted.wrong_gradient)]
)
def test_it_does_not_if_its_gradient_is_slower_or_wrong(xla_ms, xla):
    assert contest(xla_ms, xla)["winner"] == default_for(2, 8, 4, 2) == "numba"


def test_a_hopeless_challenger_gets_no_full_race():
    found = contest((2.0, 0.1))
    assert (found["winner"], found["results"]) == ("numba", [])


def test_a_tpu_uses_its_kernels_where_they_won_and_fit(monkeypatch):
    monkeypatch.setattr(tpu, "probe", imaginary_tpu)
    on_tpu = functools.partial(default_for, device="tpu")
    assert on_tpu(1, 64, 128, 900) == "xla"
    won = {Size.of(Case(1, 64, 128, 900).problem): "pallas"}
    store(TpuTiles, imaginary_tpu(), {}, won)
    assert (on_tpu(1, 64, 128, 450), on_tpu(1, 64, 128, 1800)) == ("pallas", "xla")


def test_a_table_that_names_another_back_end_is_not_used():
    store(CpuTiles, cpu.probe(), {}, {Size.of(CASE.problem): "triton"})
    with pytest.warns(UserWarning, match=r"winners\[0\]") as caught:
        assert default_for(2, 8, 4, 2) == "numba"
    assert str(tuned_path(CpuTiles, cpu.probe())) in str(caught[0].message)
