"""Finds the best tiles for this device, and saves them where every later call finds them."""

from mamba_scan.tune._tune import BUDGET, tune

__all__ = ["BUDGET", "tune"]
