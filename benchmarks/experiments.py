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

LAX_SCAN = "benchmarks.peers:lax_scan"


def cases(
    shapes: Sequence[Shape], modes: Sequence[str] = ("fwd", "fwd_bwd"), **more: Any
) -> list[Case]:
    return [Case(*shape, mode, **more) for shape in shapes for mode in modes]


def state_sizes(**settings: Any) -> Record:
    """The default against `lax.scan`, from S = 16 to 128."""
    shapes = [*shape_set("state-sizes"), (1, 2048, 1536, 16)]
    return compare(LAX_SCAN, "default", cases(shapes), **settings | {"rounds": 10})


def judging(**settings: Any) -> Record:
    """The default and `xla` against `lax.scan`, on shapes that nothing was tuned on."""
    return _both_against_lax_scan("judging", **settings)


def extremes(**settings: Any) -> Record:
    """The default and `xla` against `lax.scan`, on odd, tiny and huge sizes."""
    return _both_against_lax_scan("extremes", **settings)


def _both_against_lax_scan(shapes: str, **settings: Any) -> Record:
    chosen = cases(shape_set(shapes))
    return compare(LAX_SCAN, ["default", "xla"], chosen, **settings | {"rounds": 10})


def other_libraries(**settings: Any) -> Record:
    """Every installed peer against the default."""
    sides = [f"benchmarks.peers:{name}" for name in peers.installed() if name != "lax_scan"]
    return compare("default", sides, cases([(8, 1024, 128, 16)]), **settings | {"rounds": 10})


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


def step(**settings: Any) -> Record:
    """`mamba_step` against the same step in plain JAX."""
    chosen = cases([(1, 1, 1536, 16), (64, 1, 1536, 16)], ["step"])
    return compare("benchmarks.peers:plain_step", "default", chosen, **settings | {"rounds": 40})


EXPERIMENTS: dict[str, Callable[..., Record]] = {
    function.__name__.replace("_", "-"): function
    for function in (other_libraries, state_sizes, fixed_tiles, step, judging, extremes)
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
