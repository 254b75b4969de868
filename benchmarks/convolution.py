"""The convolution with bias and SiLU against XLA's own, and what its options cost.

python -m benchmarks.convolution [B,L,D,W ...]
"""

import sys
from dataclasses import replace

from benchmarks import conv_peers
from benchmarks.overheads import report, sampler
from mamba_scan import causal_conv1d
from mamba_scan.bench import Case, device_lock

USUAL = ("bias", "activation")
SHAPES = ("8,256,256,4", "1,1500,2560,4")


def measure(text: str) -> None:
    for mode in ("fwd", "fwd_bwd"):
        case = Case.of("conv", tuple(map(int, text.split(","))), mode, "float32", USUAL)
        flagged = replace(case, options=(*USUAL, "segment_ids", "mask"))
        others = {"documents and a mask": sampler(flagged.work(), causal_conv1d)}
        ours, title = sampler(case.work(), causal_conv1d), f"the plain call at {text}, {mode}"
        report(title, ours, others, rounds=21)
        grouped = sampler(case.work(), conv_peers.grouped_convolution)
        report(title, ours, {"lax.conv_general_dilated": grouped}, rounds=2)


if __name__ == "__main__":
    print("| this | against | ratio | ms |\n| --- | --- | --- | --- |")
    with device_lock():
        for shape in sys.argv[1:] or SHAPES:
            measure(shape)
