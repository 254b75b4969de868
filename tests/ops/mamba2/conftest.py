import pytest

from mamba_scan.ops.mamba2.operator import MAMBA2
from mamba_scan.targets import TARGETS
from tests.conftest import _serving

pytest.register_assert_rewrite("tests.ops.mamba2.cases")

_TRITON = pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.slow])


@pytest.fixture(scope="module", params=["reference", "xla", "numba", _TRITON])
def implementation(request):
    if request.param in TARGETS and not MAMBA2.kernels_for(request.param):
        pytest.skip("no such kernels")
    with _serving(request.param) as name:
        yield name
