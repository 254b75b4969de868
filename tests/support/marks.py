"""Which cases `make test` runs. CI runs them all."""

import pytest


def slow_but(quick, cases):
    """`cases` for `parametrize`, with all but the `quick` ones marked slow."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
