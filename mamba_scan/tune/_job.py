"""The tiles of one shape, type and direction: a search, and then an A/B with the present ones."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import jax

from mamba_scan.bench import FEWEST_SAMPLES, Case, Row, Run, Side, Truth, race, spell
from mamba_scan.tiles import Device, Key, TileConfig, Tiles, look_up, store
from mamba_scan.tune._search import search
from mamba_scan.tune._space import candidates, shortened
from mamba_scan.tune._track import Track, direction_of

_SEARCH_SHARE = 0.7  # of a job's time; the rest is for parity and the A/B
_UNOPPOSED_ROUNDS = 3  # only for the record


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
        end = time.monotonic() + _SEARCH_SHARE * seconds
        present, _ = look_up(self.kind, self.device, self.case.problem)
        incumbent = getattr(present, self.direction)
        entries = candidates(self.kind, self.device, self.direction, self.case.problem)
        try:
            track.start(shortened(self.case, self.device), present)
            starts = [incumbent, *list(entries)[:1]]
            ranking = search(list(entries), starts, track, lambda: time.monotonic() < end)
        except (MemoryError, jax.errors.JaxRuntimeError):
            ranking = []
        best = next(filter(track.is_right, ranking), None)
        sound = best is not None and (best == incumbent or track.is_right(incumbent))

        row = self._final(track, present, best or incumbent, sound)
        chosen = best and _decide(row, incumbent, best, sound)
        if chosen:
            store(self.kind, self.device, {self.key: entries.get(chosen, chosen)})
        found = {
            "key": self.key._asdict(),
            "entry": chosen and asdict(entries.get(chosen, chosen)),
            "outcome": "undecided" if not chosen else "kept" if chosen == incumbent else "replaced",
            "candidates": len({incumbent, *entries}),
            "timed": len(ranking),
            "dropped": {spell(tiles): reason for tiles, reason in track.dropped.items()},
        }
        return row | {"tuning": found}

    def _final(self, track: Track, present: TileConfig, best: Tiles, sound: bool) -> Row:
        """The A/B on the whole case. `sound` says that both sides have just matched float64."""

        def entered(tiles: Tiles, host: Any) -> Run:
            config = present.with_part(self.direction, tiles)
            side = Side(spell(tiles), present.implementation, config, op=self.case.op)
            return Run(side, self.case, host, tiles, strict=not sound)

        before = entered(incumbent := getattr(present, self.direction), track.host())
        # One process makes the fairest race, but unsound tiles may take it down.
        after = before if best == incumbent else entered(best, track.host(0 if sound else -1))
        rounds = _UNOPPOSED_ROUNDS if after is before else FEWEST_SAMPLES
        truth = None
        if sound:
            known = track.truth.result()
            truth = _FirstSide({}, known.types, known.limits)
        return race([before, after], self.case, rounds, 0, truth)[0]


class _FirstSide(Truth):
    """Holds later sides to the results of the first, which spares a long run in float64."""

    def fault(self, got: dict[str, Any], floor: float = 0) -> str | None:
        if self.arrays:
            return super().fault(got, floor)
        self.arrays.update({name: value.astype("float64") for name, value in got.items()})
        return None


def _decide(row: Row, incumbent: Tiles, challenger: Tiles, sound: bool) -> Tiles | None:
    """From their A/B. Tiles that fail both there and in the search give way without a verdict."""
    if not row["error"]:
        return challenger if row["verdict"] == "faster" else incumbent
    challenger_ran = row["after_ms"] and not row["after"]["error"]
    return challenger if challenger_ran and not sound else None
