"""What can be counted of the GPU kernels, with the table's tiles. Needs no GPU.

python -m benchmarks.instructions [sm_90] [bfloat16]
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import traffic
from mamba_scan import GpuTiles
from mamba_scan._rounding import ceil_div
from mamba_scan.bench import DTYPES, spell
from mamba_scan.core.arrays import from_gradients
from mamba_scan.ops.mamba1.gpu import counts
from mamba_scan.ops.mamba1.operands import Mode, Operands
from mamba_scan.targets.gpu.chip import LIMITS, SCHEDULERS
from mamba_scan.targets.gpu.launch import Launch
from mamba_scan.tiles import DIRECTIONS, Device, Problem, look_up
from tests.support.emulation import imaginary_gpu
from tuning import shape_set

Row = dict[str, object]


def costs(device: Device, dtype: str) -> Iterator[Row]:
    """Of one update, where the sequence is not split."""
    device = replace(device, cores=1)
    for states, gated in [*((n, False) for n in (16, 32, 64, 128, 256)), (16, True), (32, True)]:
        shape = (8, 2048, 1536, states)
        config, _ = look_up(GpuTiles, device, Problem(*shape, dtype))
        for direction in DIRECTIONS:
            tiles = getattr(config, direction)
            found = counts.count(device, direction, tiles, shape, dtype, gated)
            moved = traffic.count(device, direction, tiles, states, dtype, gated)
            yield {
                "S": f"{states}{', gated' * gated}",
                "direction": direction,
                "tiles": spell(tiles),
                "instructions": f"{found.instructions:.1f}",
                "shared cycles": f"{SCHEDULERS * moved.shared_cycles:.1f}",
                "bytes": f"{moved.global_bytes:.2f}",
                "barriers": f"{found.opcodes.get('BAR', 0):.2f}",
                "spills": f"{found.spills:.1g}",
                "registers": found.registers,
                "shared KB": round(found.shared_bytes / 1024),
                "warps": f"{found.warps_per_scheduler:g}",
            }


def launches(device: Device, dtype: str) -> Iterator[Row]:
    """How much of the chip each shape fills, gated."""
    for shape in [(1, 2048, 1536, 16), *shape_set("published"), *shape_set("state-sizes")]:
        config, _ = look_up(GpuTiles, device, Problem(*shape, dtype))
        v = counts.abstract_operands(shape, dtype, gated=True)
        row: Row = {"B,L,D,S": ",".join(map(str, shape))}
        for direction in DIRECTIONS:
            tiles = getattr(config, direction)
            *_, main = counts.launches_of(direction, v, Mode(checkpoints=True), tiles, device)
            warps = main.programs * tiles.warps / (SCHEDULERS * device.cores)
            length, span_length = main.scalars["extent"]
            row[f"{direction} spans"] = ceil_div(length, span_length)
            row[f"{direction} warps"] = f"{warps:.1f}"
        yield row | {"workspace": f"{workspace(main, v) / (4 * math.prod(shape)):.0%}"}


def workspace(backward: Launch, v: Operands) -> int:
    """The bytes of its checkpoints, summaries and partial sums."""
    scratch = [backward.inputs.get(name) for name in ("checkpoints", "local", "decay")]
    gradients = from_gradients(backward.outputs)
    pairs = ((part, getattr(v, name)) for name, part in gradients.items())
    scratch += [part for part, whole in pairs if part.size > whole.size]
    return sum(kind.size * kind.dtype.itemsize for kind in scratch if kind is not None)


def print_table(rows: list[Row]) -> None:
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", default="sm_90", choices=LIMITS)
    parser.add_argument("dtype", nargs="?", default="bfloat16", choices=DTYPES)
    options = parser.parse_args()
    device = imaginary_gpu(int(options.family.removeprefix("sm_")))
    for table in (costs, launches):
        print_table(list(table(device, options.dtype)))


if __name__ == "__main__":
    main()
