"""Does the search find what trying everything finds? python -m tuning.exhaustive

From deliberately bad tiles, in a scratch table, this runs the tuner. Then it checks every candidate
and times it for a benchmark's rounds, compiled in parallel as the tuner's are. Both start their own
workers, with an empty cache. Last, the two winners race: the sweep's is "before".
"""

import contextlib
import os
import statistics
import tempfile
import time

from mamba_scan import CpuTiles
from mamba_scan.bench import ROUNDS, Case, Side, compare, print_record
from mamba_scan.tiles import DIRECTIONS, Device, Key, TileConfig, Tiles, look_up, store
from mamba_scan.tune import tune
from mamba_scan.tune._space import candidates
from mamba_scan.tune._track import Track

SHAPE = (4, 2048, 512, 32)
CASES = {"forward": Case(*SHAPE, "fwd"), "backward": Case(*SHAPE, "bwd")}
PROBLEM = CASES["forward"].problem
BAD = CpuTiles(1, 4, 32)


def sweep(device: Device, present: TileConfig) -> TileConfig:
    best: dict[str, Tiles] = {}
    with contextlib.closing(Track(device)) as track:
        for direction, case in CASES.items():
            track.start(case, present)
            every = list(candidates(CpuTiles, device, direction, PROBLEM))
            samples = track.race(track.compile(every, check=True), ROUNDS)
            medians = {tiles: statistics.median(values) for tiles, values in samples.items()}
            best[direction] = min(medians, key=medians.__getitem__)
    return TileConfig("numba", **best)


def main(folder: str) -> None:
    os.environ["MAMBA_SCAN_TUNING_DIR"] = folder
    found = Side.of("numba").explain(CASES["forward"])
    assert found and found.device and found.config
    # For every size, or the tuner would take this one for tuned, and race "xla" first.
    keys = [Key.of(each, PROBLEM)._replace(fill=None) for each in DIRECTIONS]
    store(CpuTiles, found.device, dict.fromkeys(keys, BAD))

    os.environ["NUMBA_CACHE_DIR"], start = f"{folder}/tuner", time.monotonic()
    print_record(tune([SHAPE], implementation="numba"))
    tuning = time.monotonic() - start
    tuned, _ = look_up(CpuTiles, found.device, PROBLEM)

    os.environ["NUMBA_CACHE_DIR"], start = f"{folder}/sweep", time.monotonic()
    swept = sweep(found.device, found.config)
    sweeping = time.monotonic() - start

    print_record(compare(swept, tuned, CASES.values(), rounds=40))
    print(
        f"The tuner took {tuning:.1f} s, {tuning / sweeping:.0%} of the sweep's {sweeping:.1f} s."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
