"""The final: the best tiles of a search meet the present ones on the whole call."""

from dataclasses import replace
from typing import Any

from mamba_scan.bench import FEWEST_SAMPLES, Case, Row, Run, Side, Truth, race, spell
from mamba_scan.tiles import TileConfig, Tiles
from mamba_scan.tune._track import Track, direction_of

_FEW_ROUNDS = 3
_LANDSLIDE = 1.25  # a speed-up that a few rounds show beyond doubt


def final(
    track: Track, case: Case, present: TileConfig, best: Tiles | None
) -> tuple[Row, Tiles | None]:
    """Their row, and the tiles to store, if any. `best` has matched float64 on the track."""
    direction = direction_of(case)
    incumbent = getattr(present, direction)
    sound = best is not None and (best == incumbent or track.is_right(incumbent))

    def entered(tiles: Tiles, host: Any) -> Run:
        config = present.with_part(direction, tiles)
        side = Side(spell(tiles), present.implementation, config, op=case.op)
        return Run(side, case, host, tiles, strict=not sound)

    def meet(rounds: int) -> Row:
        before = after = entered(incumbent, track.host())
        if best and best != incumbent:
            # One process makes the fairest race, but unsound tiles may take it down.
            after = entered(best, track.host(0 if sound else -1))
        truth = _FirstSide(**vars(replace(track.truth.result(), arrays={}))) if sound else None
        return race([before, after], case, rounds, 0, truth)[0]

    if best is None or best == incumbent:
        row = meet(_FEW_ROUNDS)
        return row, None if row["error"] else best
    if sound and _is_landslide(track.race([incumbent, best], 2), incumbent, best):
        row = meet(_FEW_ROUNDS)
        samples = {incumbent: row["before"].get("samples_ms"), best: row["after"].get("samples_ms")}
        if not row["error"] and _is_landslide(samples, incumbent, best):
            return row | {"verdict": "faster"}, best
    row = meet(FEWEST_SAMPLES)
    if not row["error"]:
        return row, best if row["verdict"] == "faster" else incumbent
    # Tiles that fail both here and on the track give way without a verdict.
    return row, best if not sound and row["after_ms"] and not row["after"]["error"] else None


def _is_landslide(samples: dict[Tiles, list[float]], loser: Tiles, winner: Tiles) -> bool:
    return len(samples) == 2 and min(samples[loser]) > _LANDSLIDE * max(samples[winner])


class _FirstSide(Truth):
    """Holds later sides to the results of the first, which spares a long run in float64."""

    def fault(self, got: dict[str, Any], floor: float = 0) -> str | None:
        if self.arrays:
            return super().fault(got, floor)
        self.arrays.update({name: value.astype("float64") for name, value in got.items()})
        return None
