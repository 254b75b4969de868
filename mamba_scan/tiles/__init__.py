"""Which tiles a call gets: the tables, the look-up and the user's store.

Each kernel brings its own tile type, a subclass of `Tiles`. Nothing here knows any of them.
"""

from mamba_scan.tiles._config import DIRECTIONS, Device, Problem, TileConfig, Tiles
from mamba_scan.tiles._lookup import look_up
from mamba_scan.tiles._table import Key, Size, Table
from mamba_scan.tiles._tuned import store, tuned_path, tuned_table

__all__ = [
    "DIRECTIONS",
    "Device",
    "Key",
    "Problem",
    "Size",
    "Table",
    "TileConfig",
    "Tiles",
    "look_up",
    "store",
    "tuned_path",
    "tuned_table",
]
