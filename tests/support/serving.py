"""Makes each implementation usable: on its real device if there is one, and else emulated."""

import contextlib

import jax
import pytest

from tests.support import machines
from tests.support.emulation import emulated_gpu, emulated_tpu

_MARKS = {
    "reference": [pytest.mark.slow],
    "triton": [pytest.mark.gpu, pytest.mark.slow],
    "pallas": [pytest.mark.slow],
}


@contextlib.contextmanager
def serving(name):
    if name == "triton" and not machines.has_gpu():
        pytest.importorskip("triton")
        with emulated_gpu():
            yield name
    elif name == "pallas" and jax.default_backend() != "tpu":
        with jax.default_device(jax.devices("cpu")[0]), emulated_tpu():
            yield name
    else:
        with jax.default_device(jax.devices("cpu")[0] if name == "numba" else None):
            yield name


def fixture_of(*names):
    """A fixture that serves each of these in turn."""
    choices = [pytest.param(name, marks=_MARKS.get(name, ())) for name in names]

    @pytest.fixture(scope="module", params=choices)
    def implementation(request):
        with serving(request.param) as name:
            yield name

    return implementation
