import pytest

from tests.support.serving import fixture_of

pytest.register_assert_rewrite("tests.ops.conv.cases")

implementation = fixture_of("xla", "numba", "triton")
