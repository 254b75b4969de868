"""Records as a picture: speed-up by shape, and time against state size. Needs matplotlib."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from mamba_scan._files import BadInput
from mamba_scan.bench._records import Record, Row
from mamba_scan.bench._rows import (
    device_name,
    op_name,
    shape_letters,
    shape_name,
    side_name,
    speedup,
    variant_name,
)

MOST_ROWS = 1000

_MODES = {"fwd": "forward", "bwd": "backward", "fwd_bwd": "forward + backward"}
_CURVES_HEIGHT = 3.8  # inches

_Curves = dict[tuple[str, str], dict[int, tuple[float, float, float]]]
"""By the rest of the shape and the side, and then by state size: the three quartiles."""


def plot(records: Sequence[Record], path: str | Path) -> None:
    """For each A/B record and operator, a bar for each row, and a curve where state sizes vary."""
    groups = [
        (record, rows)
        for record in records
        if record.get("kind", "bench") == "bench"
        for rows in _by(op_name, filter(_is_timed, record["results"])).values()
    ]
    if not groups:
        raise BadInput("these records hold no timings to plot.")
    if (count := sum(len(rows) for _, rows in groups)) > MOST_ROWS:
        raise BadInput(f"these records hold {count:,} timings, and a plot takes {MOST_ROWS:,}.")
    heights = [sum(_heights(rows)) for _, rows in groups]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(11, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights)
        for part, (record, rows) in zip(parts.flat, groups, strict=True):
            part.suptitle(f"{op_name(rows[0])} on {device_name(record)}", weight="bold")
            _draw(part, rows)
        figure.savefig(path, dpi=110)


def _is_timed(row: Row) -> bool:
    return bool(speedup(row)) and not row.get("error")


def _by(key: Callable[[Row], str], rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _by_mode(rows: list[Row]) -> dict[str, list[Row]]:
    return _by(lambda row: _MODES.get(row["mode"]) or row["mode"], rows)


def _heights(rows: list[Row]) -> list[float]:
    """Of the bars, and of the curves if there are any."""
    modes = _by_mode(rows).values()
    return [1.4 + 0.22 * max(map(len, modes))] + [_CURVES_HEIGHT] * any(map(_curves, modes))


def _draw(part: SubFigure, rows: list[Row]) -> None:
    modes, heights = _by_mode(rows), _heights(rows)
    grid = part.subplots(len(heights), len(modes), squeeze=False, height_ratios=heights)
    for (bars, *below), (mode, own) in zip(grid.T, modes.items(), strict=True):
        _speedup_by_shape(bars, own)
        bars.set_title(mode)
        for axes in below:
            _time_by_state(axes, own)


def _side(row: Row, which: str) -> str:
    """A function goes by its own name, and the default by the package's."""
    name = side_name(row, which)
    if name == "default":
        return "mamba_scan"
    return name if "git:" in name else name.rpartition(":")[2]


def _varying(rows: list[Row], *parts: Callable[[Row], str]) -> Callable[[Row], str]:
    """What tells a row from the others, of these parts."""
    kept = [part for part in parts if len(set(map(part, rows))) > 1]
    return lambda row: "".join(f", {part(row)}" for part in kept)


def _speedup_by_shape(axes: Axes, rows: list[Row]) -> None:
    detail = _varying(
        rows,
        variant_name,
        lambda row: _side(row, "after"),
        lambda row: f"over {_side(row, 'before')}",
    )
    ratios = [speedup(row) or 1 for row in rows]
    colours = ["0.7" if row["iqr_overlap"] else "C0" for row in rows]
    labels = [shape_name(row) + detail(row) for row in rows]
    bars = axes.barh(range(len(rows)), ratios, color=colours, tick_label=labels)
    axes.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios], padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    before, after = ({_side(row, which) for row in rows} for which in ("before", "after"))
    label = "speed-up" + f" of {min(after)}" * (len(after) == 1)
    label += f" over {min(before)}" * (len(before) == 1)
    label += "\n(grey: within the noise)" * ("0.7" in colours)
    axes.set(xlabel=label, ylabel=shape_letters(rows[0]))


def _curves(rows: list[Row]) -> _Curves:
    curves: _Curves = defaultdict(dict)
    detail = _varying(rows, variant_name)
    for row in rows:
        family = shape_name(row).rpartition(",")[0] + detail(row)
        for which in ("before", "after"):
            median, facts = row[f"{which}_ms"], row.get(which, {})
            band = facts.get("q1", median), median, facts.get("q3", median)
            curves[family, _side(row, which)][row["state"]] = band
    return {key: points for key, points in curves.items() if len(points) > 1}


def _time_by_state(axes: Axes, rows: list[Row]) -> None:
    """A colour for each shape and a style for each side; bands span the quartiles."""
    if not (curves := _curves(rows)):
        axes.set_axis_off()
        return
    families, sides = (list(dict.fromkeys(names)) for names in zip(*curves, strict=True))
    letters, _, last = shape_letters(rows[0]).rpartition(",")
    for (family, side), points in curves.items():
        states, colour = sorted(points), f"C{families.index(family)}"
        low, median, high = zip(*(points[state] for state in states), strict=True)
        style = ("o--", "s-", "^:", "d-.")[sides.index(side) % 4]
        label = f"{side} at {letters} = {family}"
        axes.plot(states, median, style, color=colour, markersize=4, label=label)
        axes.fill_between(states, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.set(xlabel=last, ylabel="time in ms", xscale="log", yscale="log")
    axes.set_xticks(sorted({state for points in curves.values() for state in points}))
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom / 1.6, top * 1.6)  # so that it spans two ticks at least
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if top < 300 * bottom else (1,)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())
    axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)
