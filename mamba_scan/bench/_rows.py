"""What tables and plots call the things in a record. Older records lack some fields."""

from mamba_scan.bench._cases import DEFAULT_OP
from mamba_scan.bench._records import Record, Row
from mamba_scan.ops import OPERATORS


def device_name(record: Record) -> str:
    return str(record["device"].get("device_kind") or "an unnamed device")


def op_name(row: Row) -> str:
    return row.get("op", DEFAULT_OP)


def side_name(row: Row, which: str) -> str:
    return row.get(which, {}).get("side", which)


def shape_letters(row: Row) -> str:
    op = OPERATORS.get(op_name(row))
    return ",".join(op.shape) if op else "shape"


def shape_name(row: Row) -> str:
    sizes = (row.get(key) for key in ("batch", "seq", "dim", "head_size", "state"))
    return ",".join(str(size) for size in sizes if size)


def variant_name(row: Row) -> str:
    """The type and options."""
    return " ".join([row.get("dtype", ""), *row.get("options", ())]).strip()


def speedup(row: Row) -> float | None:
    return row["before_ms"] and row["after_ms"] and row["before_ms"] / row["after_ms"]
