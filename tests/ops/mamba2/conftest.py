import pytest

from tests.support.serving import fixture_of

pytest.register_assert_rewrite("tests.ops.mamba2.cases")

implementation = fixture_of("reference", "xla", "numba", "triton")
