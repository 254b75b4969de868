"""Records as tables, for a terminal or as Markdown."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

from mamba_scan.bench._parity import OUTPUTS
from mamba_scan.bench._records import Record, Row
from mamba_scan.bench._rows import (
    device_name,
    op_name,
    shape_letters,
    shape_name,
    side_name,
    speedup,
)


class _Table(NamedTuple):
    title: str
    rows: list[dict[str, str]]
    """Cells by column. A column in which all are empty is left out."""

    @property
    def columns(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) for row in self.rows)]


def print_record(record: Record) -> None:
    table = _tabulate(record)
    console = rich.console.Console()
    if not console.is_terminal:
        console.width = 10_000
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in table.columns:
        cells = [name, *(row.get(name, "") for row in table.rows)]
        one_word = all(re.fullmatch(r"\S{0,16}", cell) for cell in cells)  # such as a shape
        drawn.add_column(Text(_printable(name)), overflow="fold", no_wrap=one_word)
    for row in table.rows:
        drawn.add_row(*(Text(_printable(row.get(name, ""))) for name in table.columns))
    console.print(Text(_printable(table.title)), drawn)


def markdown(record: Record) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*|<>\[\]&]|\b_|_\b)", r"\\\1", _printable(text))

    table = _tabulate(record)
    cells = ([row.get(name, "") for name in table.columns] for row in table.rows)
    lines = [table.columns, ["---"] * len(table.columns), *cells]
    body = ("| " + " | ".join(map(escape, line)) + " |" for line in lines)
    return "\n".join([escape(table.title), "", *body])


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _tabulate(record: Record) -> _Table:
    """An operator that all rows share moves to the title, and names the axes of their shapes."""
    title, rows = _by_kind(record)
    if len(ops := {row["op"] for row in rows if "op" in row}) == 1:
        names = {"shape": shape_letters(record["results"][0])}
        title = f"{min(ops)}: {title}"
        rows = [{names.get(k, k): cell for k, cell in row.items() if k != "op"} for row in rows]
    return _Table(title, rows)


def _by_kind(record: Record) -> _Table:
    rows, config = record["results"], record["config"]
    where = f"on {device_name(record)}"
    if record.get("kind") == "check":
        title = (
            f"{config.get('side')} against {config.get('reference')} {where}: {record['status']}"
        )
        result = _errors if config.get("reference") == "float64" else _bits
        cells = [_case(row) | _back_end(row) | result(row) | _status(row) for row in rows]
        return _Table(title, cells)
    if record.get("kind") == "gate":
        candidate = f"{config.get('side')} in {config.get('dtype')}"
        title = f"{config.get('model')} with {candidate} {where}: {record['status']}"
        return _Table(title, _quality(record))
    where += f", {config.get('rounds', 'unknown')} rounds"
    befores, afters = ({side_name(row, which) for row in rows} for which in ("before", "after"))
    tuned = any("tuning" in row for row in rows)
    if len(befores) == 1 and len(afters) > 1 and not tuned:
        return _Table(f"Speed-up over {min(befores)} {where}; ~ marks no verdict", _matrix(rows))
    if len(befores) == 1 and not tuned:
        title = f"Before: {min(befores)}. After: {min(afters)}. Timed {where}"
        title = f"Timed {where}" if "before" not in rows[0] else title
        return _Table(title, [_case(row) | _timing(row) for row in rows])
    named = [{which: side_name(row, which) for which in ("before", "after")} for row in rows]
    cells = [_case(row) | names | _timing(row) for row, names in zip(rows, named, strict=True)]
    return _Table(f"Timed {where}", cells)


def _case(row: Row) -> dict[str, str]:
    return {
        "op": op_name(row),
        "shape": shape_name(row),
        "mode": row["mode"],
        "type": row.get("dtype", ""),
        "options": " ".join(row.get("options", ())),
    }


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else ""


def _timing(row: Row) -> dict[str, str]:
    ratio, interval = speedup(row), row.get("speedup_ci95")
    spread = "IQRs overlap" if row["iqr_overlap"] else "IQRs apart, too few rounds"
    kernels = {which: row.get(which, {}).get("kernel") or {} for which in ("before", "after")}
    return {
        "before ms": _number(row["before_ms"]),
        "after ms": _number(row["after_ms"]),
        **{f"{which} kernel ms": _number(k.get("p50")) for which, k in kernels.items()},
        "speed-up": f"{ratio:.2f}" if ratio else "",
        "95% interval": f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "",
        "verdict": row.get("error") or row.get("verdict") or f"none: {spread}",
        "tiles": row.get("tuning", {}).get("outcome", ""),
    }


def _matrix(rows: list[Row]) -> list[dict[str, str]]:
    lines: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for row in rows:
        ratio, doubt = speedup(row), "" if row.get("verdict") else "~"
        cell = row.get("error") or (f"{doubt}{ratio:.2f}" if ratio else "no timing")
        lines[(*_case(row).values(), str(row.get("inputs")))] |= _case(row) | {
            f"{side_name(row, 'before')} ms": _number(row["before_ms"]),
            side_name(row, "after"): cell,
        }
    return list(lines.values())


def _back_end(row: Row) -> dict[str, str]:
    return {"back end": row.get("implementation") or ""}


def _status(row: Row) -> dict[str, str]:
    return {"status": ": ".join(filter(None, [row["status"], row.get("error")]))}


def _errors(row: Row) -> dict[str, str]:
    """Of the outputs and of the gradients, the error that comes closest to its limit."""
    limits = {name: facts.get("limit") for name, facts in row["arrays"].items()}

    def worst(names: list[str]) -> str:
        if not names:
            return ""
        name = max(names, key=lambda name: _error(row, name) / (limits[name] or 1))
        limit = f" / {limits[name]:.1e}" if limits[name] else ""
        return f"{name} {_error(row, name):.1e}{limit}"

    return {
        "output error / limit": worst([name for name in limits if name in OUTPUTS]),
        "gradient error / limit": worst([name for name in limits if name not in OUTPUTS]),
    }


def _bits(row: Row) -> dict[str, str]:
    if not row["arrays"]:
        return {"largest difference": "", "different elements": ""}
    worst = max(row["arrays"], key=lambda name: _error(row, name))
    different = sum(facts["different_elements"] or 0 for facts in row["arrays"].values())
    return {
        "largest difference": f"{_error(row, worst):.1e} in {worst}" if different else "0",
        "different elements": f"{different:,}",
    }


def _error(row: Row, name: str) -> float:
    error = row["arrays"][name]["relative_error"]
    return math.inf if error is None else error


def _quality(record: Record) -> list[dict[str, str]]:
    summary, limits = record.get("summary", {}), record["config"].get("limits")
    rows = record["results"] + [
        {"window": statistic} | {metric: found.get(statistic) for metric, found in summary.items()}
        for statistic in summary.get("kl", ())
    ]
    if isinstance(limits, dict):
        rows.append({"window": "limit"} | limits)
    return [
        {
            "window": str(row["window"]),
            "mean KL": _number(row.get("kl")),
            "KL limit": _number(row.get("kl_limit")),
            "top-1 agreement": _number(row.get("top1_agreement")),
            "status": row.get("status", ""),
        }
        for row in rows
    ]
