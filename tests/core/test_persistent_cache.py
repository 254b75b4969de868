"""The persistent cache gives a call on an Auto mesh its own program, in any process."""

import pytest

from tests.support import machines

PROGRAM = """
    import gc, jax, numpy as np
    from jax.sharding import AxisType, NamedSharding
    from mamba_scan import CpuTiles, TileConfig, compute_mamba_scan
    from tests.support import cases, programs

    hits = []
    jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
    arrays = cases.draw((4, 9, 8, 3), groups=(2, 1))
    mesh = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Auto,) * 2)
    x = jax.device_put(arrays["x"], NamedSharding(mesh, jax.P("i", None, "j")))
    config = TileConfig("numba", CpuTiles(1, 4, 4), CpuTiles(1, 4, 4))
    names = set()
    for options in [{}, {"reverse": True}, {"delta_softplus": True}, {"config": config}] * 2:
        scan = jax.jit(lambda v: compute_mamba_scan(**v, **options))
        program = scan.lower(arrays | {"x": x}).compile()
        cases.assert_accurate({"y": program(arrays | {"x": x})}, cases.expected(arrays, **options))
        names.add(program.as_text().partition('custom_call_target="mamba')[2][:40])
        del scan, program
        gc.collect()
    print(len(names), sum(hits))
"""


@pytest.mark.parametrize("by_address", [False, True])
@pytest.mark.slow
def test_each_call_gets_its_own_program(tmp_path, by_address):
    def run():
        printed = machines.run_python(
            PROGRAM,
            JAX_NUM_CPU_DEVICES=4,
            JAX_COMPILATION_CACHE_DIR=tmp_path,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0,
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY=not by_address,
        )
        return tuple(map(int, printed.split()))

    (programs, first_hits), (again, second_hits) = run(), run()
    assert programs == again == 4
    if not by_address:
        assert first_hits >= 4
        assert second_hits >= first_hits + 4
