"""The tiles of one shape, type and direction: a search, and then the final."""

import time
from dataclasses import asdict, dataclass

import jax

from mamba_scan.bench import Case, Row, spell
from mamba_scan.tiles import Device, Key, Tiles, look_up, store
from mamba_scan.tune._final import final
from mamba_scan.tune._search import search
from mamba_scan.tune._space import candidates, shortened
from mamba_scan.tune._track import Track, direction_of

_SEARCH_SHARE = 0.7  # of a job's time; the rest is for parity and the final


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
        row, chosen = final(track, self.case, present, next(filter(track.is_right, ranking), None))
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
