import numpy as np
import pytest

from benchmarks import traffic
from mamba_scan import GpuTiles
from tests.support.emulation import imaginary_gpu

pytestmark = pytest.mark.gpu

LANE = np.arange(32)


@pytest.mark.parametrize(
    ("addresses", "size", "store", "cycles"),
    [
        (4 * LANE, 4, False, 1),
        (128 * LANE, 4, False, 32),
        (16 * LANE, 16, False, 4),
        (16 * (LANE // 2), 16, False, 2),
        (16 * (LANE // 2), 16, True, 4),
        (8 * (LANE % 8), 8, False, 2),
        (8 * (LANE % 2), 8, False, 1),
    ],
)
def test_the_cycles_of_one_access(addresses, size, store, cycles):
    assert traffic.shared_cycles(addresses, np.ones(32, bool), size, store) == cycles


def test_the_forward_meets_no_bank_conflict_and_loads_in_pairs():
    tiles = GpuTiles(16, 16, 4, 2, 16, 0)
    found = traffic.count(imaginary_gpu(90), "forward", tiles, 16, "float32")
    # For a step of 8 updates: dt and drive, b and c, the parts of y out and back, and staging.
    assert found.shared_cycles * 8 == 2 * 1 + 2 * 2 + 2 * 2 + 2
    # Five arrays of 16 values a step, and a state every 32.
    assert found.global_bytes == 4 * (5 / 16 + 1 / 32)
