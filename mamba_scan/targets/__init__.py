"""What any kernel stands on. Each target is a package, imported on first use, that has:

PLATFORM            what it runs on, as JAX names it
probe() -> Device   or raises `Unavailable`, with the reason
compiler() -> str   all beside our source that decides a kernel's code
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Target(NamedTuple):
    package: str
    default_on: str | None = None
    """The platform whose calls it serves unless another back end is named."""
    needs_proof: bool = False
    """Whether its kernels must match the reference before they become a new device's default."""
    in_process: bool = False
    """Whether a compiled program only names its kernels, which each process must then load."""
    exclusive: bool = False
    """Whether only one process at a time can hold the device."""
    linear_in_length: bool = False
    """Whether time is proportional to L, so that a short sequence ranks tiles as any other."""
    usual_dtype: str = "bfloat16"

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.package}")


TARGETS = {
    "triton": Target("gpu", default_on="cuda", needs_proof=True),
    "pallas": Target("tpu", needs_proof=True, exclusive=True),
    "numba": Target(
        "cpu", default_on="cpu", in_process=True, linear_in_length=True, usual_dtype="float32"
    ),
}
"""By the name of the implementation."""


def running_on(platform: str) -> str | None:
    """The implementation whose kernels are for this platform, be it the default there or not."""
    return next((name for name, each in TARGETS.items() if platform == each.load().PLATFORM), None)
