import contextlib
import os

import jax
import pytest

from tests.support import machines
from tests.support.emulation import emulated_gpu, emulated_tpu

jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite("tests.support.cases")


@pytest.fixture(autouse=True, scope="session")
def _no_tuned_tiles(tmp_path_factory):
    os.environ["MAMBA_SCAN_TUNING_DIR"] = str(tmp_path_factory.mktemp("tuning"))


@contextlib.contextmanager
def _serving(name):
    """Makes an implementation usable: on its real device if there is one, else emulated."""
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


_TRITON = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=["reference", "xla", "numba", _TRITON, "pallas"])
def implementation(request):
    with _serving(request.param) as name:
        yield name


@pytest.fixture(scope="module")
def on_cpu():
    with _serving("numba"):
        yield
