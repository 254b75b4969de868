"""Compiles the selective scan's candidate GPU tiles for each architecture, and models their cost.

Needs no GPU: python -m tuning.count
"""

import json
import multiprocessing
from dataclasses import asdict, replace
from typing import Any

import rich.progress
import triton

from benchmarks import modelled
from mamba_scan import GpuTiles
from mamba_scan._files import write_atomically
from mamba_scan.ops.mamba1.gpu import counts
from mamba_scan.targets.gpu.chip import LIMITS
from mamba_scan.tiles import Device, Problem
from tuning import RECORDS

# States by channels in one program. Every thread has 4 by 2, the patch with the fewest instructions
# for which the backward's tape fits in registers.
BLOCKS = {
    "forward": [(4, 64), (8, 32), (16, 16), (32, 16), (64, 16), (128, 16)],
    "backward": [(4, 64), (8, 64), (16, 32), (16, 64), (32, 32), (32, 64), (64, 32)],
}
DTYPE = "bfloat16"  # stands for every type, which changes only the loads and stores
STEPS = {"forward": 16, "backward": 8}


def count(job: tuple[str, str, tuple[int, int]]) -> list[dict[str, Any]]:
    """One block's row, and if that spills, one for half as many steps."""
    family, direction, block = job
    device, rows = Device("triton", family, family, 1), []
    longest = GpuTiles(*block, 4, 2, STEPS[direction])
    for tiles in (longest, replace(longest, steps=max(longest.steps // 2, longest.fewest_steps))):
        if tiles.misfit(device, direction, Problem(8, 2048, 1536, tiles.states)):
            continue
        found = counts.count(device, direction, tiles, (8, 2048, 1536, tiles.states), DTYPE)
        rows.append(
            {
                "family": family,
                "direction": direction,
                "tiles": asdict(tiles),
                "cycles": round(modelled.cycles_an_update(device, direction, tiles, DTYPE), 2),
                "instructions": round(found.instructions, 2),
                "spills": round(found.spills, 4),
                "registers": found.registers,
                "shared_bytes": found.shared_bytes,
                "warps_per_scheduler": found.warps_per_scheduler,
            }
        )
        if not found.spills:
            break
    return rows


def main() -> None:
    jobs = [
        (family, direction, block)
        for family in LIMITS
        for direction, blocks in BLOCKS.items()
        for block in blocks
    ]
    with multiprocessing.get_context("spawn").Pool() as pool:
        found = rich.progress.track(pool.imap(count, jobs), "Compiling", total=len(jobs))
        lines = ",\n".join(json.dumps(row) for rows in found for row in rows)
    text = f'{{"triton": "{triton.__version__}", "results": [\n{lines}\n]}}\n'
    write_atomically(RECORDS / "gpu-counts.json", text)


if __name__ == "__main__":
    main()
