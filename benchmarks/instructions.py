"""What the assembler makes of the GPU kernels, with the table's tiles. Needs no GPU.

python -m benchmarks.instructions [sm_90] [bfloat16]
"""

import argparse

from mamba_scan._operands import Problem
from mamba_scan.backends.gpu import resources
from mamba_scan.bench import DTYPES
from mamba_scan.bench._sides import spell
from mamba_scan.tiles import DIRECTIONS, Device, look_up
from mamba_scan.tiles._limits import GPU_LIMITS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", default="sm_90", choices=GPU_LIMITS)
    parser.add_argument("dtype", nargs="?", default="bfloat16", choices=DTYPES)
    options = parser.parse_args()
    device = Device("triton", options.family, options.family, cores=1)
    columns = [
        "S",
        "direction",
        "tiles",
        "instructions",
        "spills",
        "registers",
        "shared KB",
        "warps",
    ]
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    for states, gated in [*((n, False) for n in (16, 32, 64, 128, 256)), (16, True)]:
        shape = (8, 2048, 1536, states)
        config, _ = look_up(device, Problem(*shape, options.dtype))
        for direction in DIRECTIONS:
            tiles = getattr(config, direction)
            found = resources.count(device, direction, tiles, shape, options.dtype, gated)
            name, spelled = f"{states}{', gated' * gated}", spell(tiles)
            print(
                f"| {name} | {direction} | {spelled} "
                f"| {found.instructions:.1f} | {found.spills:.2g} | {found.registers} "
                f"| {found.shared_bytes / 1024:.0f} | {found.warps_per_scheduler:g} |"
            )


if __name__ == "__main__":
    main()
