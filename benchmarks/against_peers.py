"""Our GPU kernels against jax-linear-attention's, in bfloat16, as a model's layer calls them.

python -m benchmarks.against_peers OP [IMPLEMENTATION] [--out FILE]
"""

import argparse
from typing import NamedTuple

from mamba_scan.bench import Case, compare, print_record


class Contest(NamedTuple):
    peers: str
    """The module that holds them."""
    options: tuple[str, ...]
    shapes: list[tuple[int, ...]]
    """First those for which the peer publishes times, then one that nothing was tuned on."""


CONTESTS = {
    "mamba1": Contest(
        "benchmarks.peers",
        ("z", "delta_bias", "delta_softplus"),
        [(8, 2048, 1536, 16), (1, 4096, 8192, 16), (3, 1024, 2560, 16)],
    ),
    "mamba2": Contest(
        "benchmarks.mamba2_peers",
        ("delta_bias", "delta_softplus"),
        [(4, 4096, 24, 64, 128), (1, 16384, 48, 64, 128), (3, 1024, 80, 64, 128)],
    ),
    "conv": Contest(
        "benchmarks.conv_peers", ("bias", "activation"), [(8, 4096, 4096, 4), (3, 1024, 2560, 4)]
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", choices=CONTESTS)
    parser.add_argument("implementation", nargs="?", default="triton")
    parser.add_argument("--out", metavar="FILE", help="where to save the record")
    options = parser.parse_args()
    peers, on, shapes = CONTESTS[options.op]
    cases = [
        Case.of(options.op, shape, mode, "bfloat16", on)
        for shape in shapes
        for mode in ("fwd", "fwd_bwd")
    ]
    peer = f"{peers}:jax_linear_attention"
    print_record(compare(peer, options.implementation, cases, rounds=10, out=options.out))


if __name__ == "__main__":
    main()
