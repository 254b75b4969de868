"""The A/B runs behind docs/performance.md: python -m benchmarks.experiments FOLDER [NAME...]"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from benchmarks import peers
from mamba_scan import compute_mamba_scan
from mamba_scan.bench import Case, Record, Side, collect, compare, print_record
from mamba_scan.core.operator import Shape
from tuning import shape_set

FASTEST_PEERS = {
    "mamba1": "benchmarks.peers:lax_scan",
    "mamba2": "benchmarks.mamba2_peers:chunk_loop",
    "conv": "benchmarks.conv_peers:shifted_multiplies",
}
USUAL_OPTIONS = {"conv": ("bias", "activation")}
STEP_SIZES = {"mamba1": (1536, 16), "mamba2": (24, 64, 128), "conv": (1536, 4)}
"""Those of mamba-130m and mamba2-130m."""


def cases(
    shapes: Sequence[Shape], modes: Sequence[str] = ("fwd", "fwd_bwd"), op: str = "mamba1"
) -> list[Case]:
    options = USUAL_OPTIONS.get(op, ())
    return [Case.of(op, shape, mode, options=options) for shape in shapes for mode in modes]


def against_fastest(op: str, shapes: Sequence[Shape], **settings: Any) -> Record:
    chosen = cases(shapes, op=op)
    return compare(FASTEST_PEERS[op], ["default", "xla"], chosen, rounds=10, **settings)


def judging(**settings: Any) -> Record:
    """The selective scan against `lax.scan`, on shapes that nothing was tuned on."""
    return against_fastest("mamba1", shape_set("judging"), **settings)


def judging_mamba2(**settings: Any) -> Record:
    """Mamba-2 against the chunk loop, at mamba2-130m's shape and ones that nothing was tuned on."""
    shapes = [(1, 2048, *STEP_SIZES["mamba2"]), *shape_set("judging-mamba2")]
    return against_fastest("mamba2", shapes, **settings)


def judging_conv(**settings: Any) -> Record:
    """The convolution against shifted multiplies, on shapes that nothing was tuned on."""
    return against_fastest("conv", shape_set("judging-conv"), **settings)


def extremes(**settings: Any) -> Record:
    """The selective scan against `lax.scan`, on odd, tiny and huge sizes."""
    return against_fastest("mamba1", shape_set("extremes"), **settings)


def state_sizes(**settings: Any) -> Record:
    """The selective scan against `lax.scan`, from S = 16 to 128."""
    chosen = cases(shape_set("state-sizes"))
    return compare(FASTEST_PEERS["mamba1"], "default", chosen, rounds=10, **settings)


def other_libraries(**settings: Any) -> Record:
    """Every installed peer against the default."""
    sides = [f"benchmarks.peers:{name}" for name in peers.installed() if name != "lax_scan"]
    return compare("default", sides, cases([(8, 1024, 128, 16)]), rounds=10, **settings)


def fixed_tiles(out: Path, **settings: Any) -> Record:
    """The tiles for S = 16 at every state size, against the table."""
    records = []
    for case in cases(shape_set("state-sizes"), ("fwd", "bwd")):
        found = Side("default").explain(replace(case, state=16))
        assert found, "the default is this package"

        def tiles_for_16_states(*arrays: jax.Array, config: Any = found.config) -> jax.Array:
            return compute_mamba_scan(*arrays, config=config)

        records.append(compare(tiles_for_16_states, "default", [case], **settings))
    return collect(records[0], [record["results"][0] for record in records[1:]], out)


def step(out: Path, **settings: Any) -> Record:
    """Each operator's single step against the same in plain JAX."""
    records = []
    for op, sizes in STEP_SIZES.items():
        plain = FASTEST_PEERS[op].partition(":")[0] + ":plain_step"
        chosen = cases([(batch, 1, *sizes) for batch in (1, 64)], ["step"], op)
        records.append(compare(plain, "default", chosen, rounds=40, **settings))
    return collect(records[0], [row for record in records[1:] for row in record["results"]], out)


EXPERIMENTS: dict[str, Callable[..., Record]] = {
    run.__name__.replace("_", "-"): run
    for run in (
        judging,
        judging_mamba2,
        judging_conv,
        extremes,
        state_sizes,
        fixed_tiles,
        other_libraries,
        step,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    options = parser.parse_args()
    if unknown := set(options.names) - EXPERIMENTS.keys():
        parser.error(f"there is no experiment {min(unknown)!r}")
    for name in options.names or EXPERIMENTS:
        run = EXPERIMENTS[name]
        print_record(run(out=options.folder / f"{name}.json", note=run.__doc__, progress=True))


if __name__ == "__main__":
    main()
