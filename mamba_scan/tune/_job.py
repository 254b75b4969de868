"""The tiles of one shape, type and direction: a search, and then an A/B with the present ones."""

import functools
import time
from dataclasses import asdict, dataclass, replace

import jax

from mamba_scan.bench import ROUNDS, Case, Row, Run, Side, race, spell
from mamba_scan.targets import TARGETS
from mamba_scan.tiles import Device, Key, TileConfig, Tiles, look_up, store
from mamba_scan.tune._search import halve
from mamba_scan.tune._space import candidates
from mamba_scan.tune._track import Track, direction_of

_FINALISTS = 3
# Where time is proportional to L, the first heats run on only so many updates.
_HEAT_UPDATES = 1 << 22


@dataclass(frozen=True)
class Job:
    kind: type[Tiles]
    device: Device
    case: Case

    @property
    def direction(self) -> str:
        return direction_of(self.case)

    @property
    def key(self) -> Key:
        return Key.of(self.direction, self.case.problem)

    def run(self, track: Track, seconds: float) -> Row:
        present, _ = look_up(self.kind, self.device, self.case.problem)
        incumbent = getattr(present, self.direction)
        entries = candidates(self.kind, self.device, self.direction, self.case.problem)
        configs = {
            tiles: present.with_part(self.direction, tiles) for tiles in (incumbent, *entries)
        }
        best, timed = self._search(track, configs, seconds)

        finalists = incumbent, best or incumbent
        sides = [
            Side(spell(tiles), present.implementation, configs[tiles], op=self.case.op)
            for tiles in finalists
        ]
        runs = [Run(side, self.case, track.host(), key) for key, side in enumerate(sides)]
        (row,) = race(runs, self.case, ROUNDS, 0, track.truth if best else None)
        chosen = best and _decide(row, incumbent, best, incumbent in track.dropped)
        if chosen:
            store(self.kind, self.device, {self.key: entries.get(chosen, chosen)})
        search = {
            "key": self.key._asdict(),
            "entry": chosen and asdict(entries.get(chosen, chosen)),
            "outcome": "undecided" if not chosen else "kept" if chosen == incumbent else "replaced",
            "candidates": len(configs),
            "timed": timed,
            "dropped": {spell(tiles): reason for tiles, reason in track.dropped.items()},
        }
        return row | {"tuning": search}

    def _search(
        self, track: Track, configs: dict[Tiles, TileConfig], seconds: float
    ) -> tuple[Tiles | None, int]:
        """The fastest candidate that passes parity, and how many were timed."""
        start, case = time.monotonic(), self.case
        track.dropped.clear()

        def within(share: float) -> bool:
            return time.monotonic() < start + share * seconds

        heat = case
        if TARGETS[self.device.implementation].linear_in_length:
            steps = _HEAT_UPDATES // (case.batch * case.problem.channels * case.state)
            heat = replace(case, seq=min(case.seq, max(steps, 2 * (case.operator.chunk or 32))))
        try:
            entered = track.enter(heat, configs, functools.partial(within, 0.45))
            alive = halve(entered, track.race, _FINALISTS, 2, functools.partial(within, 0.6))
            if heat != case:
                track.move_to(case)
            return next(iter(halve(alive, track.race, 1, 4, lambda: False)), None), len(entered)
        except (MemoryError, jax.errors.JaxRuntimeError):
            return None, 0


def _decide(row: Row, incumbent: Tiles, challenger: Tiles, incumbent_failed: bool) -> Tiles | None:
    """From their A/B. Tiles that fail both there and in the search give way without a verdict."""
    if not row["error"]:
        return challenger if row["verdict"] == "faster" else incumbent
    challenger_ran = row["after_ms"] and not row["after"]["error"]
    return challenger if incumbent_failed and challenger_ran else None
