import pytest

from tests.conftest import _TRITON, _serving

pytest.register_assert_rewrite("tests.ops.conv.cases")


@pytest.fixture(scope="module", params=["xla", "numba", _TRITON])
def implementation(request):
    with _serving(request.param) as name:
        yield name
