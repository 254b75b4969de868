"""The sweeps that the shipped tile tables are built from. See docs/tuning.md."""

import json
from pathlib import Path

from mamba_scan.core.operator import Shape

RECORDS = Path(__file__).with_name("records")


def shape_set(name: str) -> list[Shape]:
    sets = json.loads(Path(__file__).with_name("shapes.json").read_bytes())
    return [tuple(shape) for shape in sets[name]["shapes"]]
