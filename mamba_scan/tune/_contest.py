"""Which back end serves a call by default: the kernels race `xla`."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from mamba_scan.bench import FEWEST_SAMPLES, Case, Row, Run, Side, interleave, race
from mamba_scan.targets import TARGETS
from mamba_scan.tiles import Device, Size, Tiles, store
from mamba_scan.tune._space import shortened
from mamba_scan.tune._track import Track

_HOPELESS = 1.5  # times the time of the usual back end, in a first look


@dataclass(frozen=True)
class Contest:
    kind: type[Tiles]
    device: Device
    case: Case

    @property
    def key(self) -> Size:
        return Size.of(self.case.problem)

    def run(self, track: Track) -> Row:
        """The challenger must be right, faster in one mode, and slower in neither."""
        usual, challenger = "xla", self.kind.implementation
        if TARGETS[challenger].default_on:
            usual, challenger = challenger, usual
        sides = [Side.of(name, self.case.op) for name in (usual, challenger)]
        rows = []
        if _has_a_chance(track.host(), sides, shortened(self.case, self.device)):
            for mode in ("fwd", "fwd_bwd"):
                case, host = replace(self.case, mode=mode), track.host()
                runs = [Run(side, case, host, key, strict=True) for key, side in enumerate(sides)]
                rows += race(runs, case, FEWEST_SAMPLES, seed=0)
        verdicts = {"slower" if row["error"] else row["verdict"] for row in rows}
        winner = challenger if "faster" in verdicts and "slower" not in verdicts else usual
        store(self.kind, self.device, {}, {self.key: winner})
        return self.case.row() | {"usual": usual, "winner": winner, "results": rows}


def _has_a_chance(host: Any, sides: list[Side], case: Case) -> bool:
    """Two rounds with no float64 to compute, which is all that most contests take."""
    try:
        host.load(case.work())
        for key, side in enumerate(sides):
            host.prepare(key, side.target(case))
        samplers = {key: functools.partial(host.sample, key) for key in range(len(sides))}
        usual, challenger = map(min, interleave(samplers, 2).values())
    except Exception:
        return False
    return challenger < _HOPELESS * usual
