import pytest

from tests.conftest import _TRITON, _serving


@pytest.fixture(scope="module", params=["reference", "xla", "numba", _TRITON])
def implementation(request):
    with _serving(request.param) as name:
        yield name
