"""Records as a picture: time against state size, and speed-up by shape. Needs matplotlib."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from mamba_scan._files import BadInput
from mamba_scan.bench._records import Record, Row
from mamba_scan.bench._tables import shape_name, side_name, speedup, variant_name

MOST_ROWS = 1000

_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def plot(records: Sequence[Record], path: str | Path) -> None:
    """Draws a line of panels for each A/B record."""
    timed = [
        (record, rows)
        for record in records
        if record.get("kind", "bench") == "bench"
        and (rows := [row for row in record["results"] if speedup(row) and not row.get("error")])
    ]
    if not timed:
        raise BadInput("these records hold no timings to plot.")
    if (count := sum(len(rows) for _, rows in timed)) > MOST_ROWS:
        raise BadInput(f"these records hold {count:,} timings, and a plot takes {MOST_ROWS:,}.")
    heights = [max(5.0, 1.2 + 0.22 * len(rows)) for _, rows in timed]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(14, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(timed), squeeze=False, height_ratios=heights)
        for part, (record, rows) in zip(parts.flat, timed, strict=True):
            part.suptitle(str(record["device"].get("device_kind", "")))
            modes = list(dict.fromkeys(row["mode"] for row in rows))
            *by_mode, last = part.subplots(1, len(modes) + 1)
            for axes, mode in zip(by_mode, modes, strict=True):
                _time_by_state(axes, [row for row in rows if row["mode"] == mode])
            _speedup_by_shape(last, rows)
        figure.savefig(path, dpi=110)


def _time_by_state(axes: Axes, rows: list[Row]) -> None:
    """A colour for each B, L, D and a style for each side; bands span the quartiles."""
    lines: dict[tuple[str, str], dict[int, tuple[float, ...]]] = defaultdict(dict)
    several = len({variant_name(row) for row in rows}) > 1
    for row in rows:
        family = shape_name(row).rpartition(",")[0] + (f" {variant_name(row)}" if several else "")
        for which in ("before", "after"):
            median, facts = row[f"{which}_ms"], row.get(which, {})
            band = facts.get("q1", median), median, facts.get("q3", median)
            lines[family, side_name(row, which)][row["state"]] = band
    families, sides = (list(dict.fromkeys(names)) for names in zip(*lines, strict=True))
    for (family, side), points in lines.items():
        states, colour = sorted(points), f"C{families.index(family)}"
        low, median, high = zip(*(points[state] for state in states), strict=True)
        style = ("o--", "s-", "^:", "d-.")[sides.index(side) % 4]
        axes.plot(states, median, style, color=colour, markersize=4, label=f"{family} {side}")
        axes.fill_between(states, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.set(title=rows[0]["mode"], xlabel="state size", ylabel="ms", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_formatter(NullFormatter())
    axes.legend(fontsize=7, loc="upper center", bbox_to_anchor=(0.5, -0.18), frameon=False)


def _speedup_by_shape(axes: Axes, rows: list[Row]) -> None:
    several = len({side_name(row, "after") for row in rows}) > 1
    labels = [
        f"{shape_name(row)} {row['mode']}" + (f" {side_name(row, 'after')}" if several else "")
        for row in rows
    ]
    ratios = [speedup(row) or 1 for row in rows]
    colours = ["0.7" if row["iqr_overlap"] else "C0" for row in rows]
    bars = axes.barh(range(len(rows)), ratios, color=colours, tick_label=labels)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.01)
    axes.set(title="speed-up (grey: IQRs overlap)", xlabel="before / after")
