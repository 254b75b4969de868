"""Does the search find what trying everything finds? python -m tuning.exhaustive

From deliberately bad tiles, in a scratch table, this runs the tuner. Then it times every candidate
for a full A/B's rounds, compiled in parallel as the tuner's are, and compares the two winners.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

from mamba_scan import CpuTiles
from mamba_scan.bench import ROUNDS, Case, Side, compare, print_record
from mamba_scan.tiles import DIRECTIONS, Key, TileConfig, Tiles, look_up
from mamba_scan.tiles._tuned import store
from mamba_scan.tune import tune
from mamba_scan.tune._space import candidates
from mamba_scan.tune._track import Track

SHAPE = (4, 2048, 512, 32)
CASES = {"forward": Case(*SHAPE, "fwd"), "backward": Case(*SHAPE, "bwd")}


def main(folder: str) -> None:
    os.environ["MAMBA_SCAN_TUNING_DIR"] = folder
    found, problem = Side("numba", "numba").explain(CASES["forward"]), CASES["forward"].problem
    assert found and found.device and found.config
    store(
        CpuTiles, found.device, {Key.of(each, problem): CpuTiles(1, 4, 32) for each in DIRECTIONS}
    )

    os.environ["NUMBA_CACHE_DIR"], start = f"{folder}/tuner", time.monotonic()
    print_record(tune([SHAPE], implementation="numba"))
    print(f"The tuner took {time.monotonic() - start:.0f} s.")
    fresh = f"from mamba_scan.bench._sides import *; print(Side('').explain(Case(*{SHAPE})))"
    subprocess.run([sys.executable, "-c", fresh], check=True)

    os.environ["NUMBA_CACHE_DIR"], start = f"{folder}/sweep", time.monotonic()
    best: dict[str, Tiles] = {}
    with contextlib.closing(Track(found.device)) as track:
        for direction, case in CASES.items():
            every = candidates(CpuTiles, found.device, direction, problem)
            configs = {tiles: found.config.with_part(direction, tiles) for tiles in every}
            samples = track.race(track.enter(case, configs, lambda: True), ROUNDS)
            medians = {tiles: statistics.median(values) for tiles, values in samples.items()}
            best[direction] = min(medians, key=medians.__getitem__)
    print(f"The sweep took {time.monotonic() - start:.0f} s.")
    tuned, _ = look_up(CpuTiles, found.device, problem)
    print_record(compare(TileConfig("numba", **best), tuned, CASES.values(), rounds=40))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
