"""Runs PTX in NumPy, and fails on the faults that a GPU would hide or make flaky."""

from tests.support.ptx.machine import Access, run
from tests.support.ptx.memory import Fault

__all__ = ["Access", "Fault", "run"]
