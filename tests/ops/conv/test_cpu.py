import numpy as np
import pytest

from mamba_scan import ConvCpuTiles, TileConfig
from tests.ops.conv import cases

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize("tiles", [(4, 8), pytest.param((64, 64), marks=pytest.mark.slow)], ids=str)
def test_any_tiles_are_right(tiles):
    config = TileConfig("numba", ConvCpuTiles(*tiles), ConvCpuTiles(*tiles))
    given = cases.draw((2, 600, 139, 3), (*cases.USUAL, "slots", "mask"))
    cases.assert_conforms(given, config=config)


def test_the_weights_gradients_stay_accurate_over_a_long_row():
    x = np.full((1, 2**20, 1), 0.1, "float32")
    upstream = x, np.zeros((1, 1, 1), "float32")
    got = cases.run({"x": x, "weight": np.ones((2, 1), "float32")}, upstream)
    np.testing.assert_allclose(got["dweight"], 0.01 * x.size, rtol=5e-5)
