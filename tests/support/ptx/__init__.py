"""Runs PTX in NumPy, and fails on the faults that a GPU would hide or make flaky."""

from tests.support.ptx.machine import Access, run
from tests.support.ptx.memory import Fault

__all__ = ["Access", "Fault", "parameters", "run"]


def parameters(launch):
    """What a launch passes to its kernel: buffers by name, and integers."""
    given = {name: [name] for name in launch.inputs | launch.outputs} | {"extent": launch.extent}
    return [value for name in launch.kernel.arg_names for value in given.get(name, [])]
