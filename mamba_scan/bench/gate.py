"""The quality gate: does a faster path change what a model says?"""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mamba_scan._files import BadInput
from mamba_scan.bench import _calls
from mamba_scan.bench._cases import Case, sha256
from mamba_scan.bench._clock import device_lock
from mamba_scan.bench._records import Record, Row, collect, new_record, with_progress
from mamba_scan.bench._sides import Side, SideLike
from mamba_scan.models import Mamba2Config, MambaConfig, MambaLM

WINDOWS, WINDOW = 5, 2048
TOKENS = WINDOWS * WINDOW
LIMITS = {
    # The largest mean KL divergence in nats, and the least top-1 agreement, of any window.
    "float32": (1e-6, 0.995),
    "float16": (1e-3, 0.97),
    "bfloat16": (5e-3, 0.92),
}
# How much a fault shows differs by a factor of 1e8 between models, so the divergence must also stay
# near that of the reference on rounded inputs: to the type, or for float32 to its stated accuracy.
OVER_ROUNDING = 1.5
_ROUNDED_BITS = {"float32": (8, 16), "float16": (5, 10), "bfloat16": (8, 7)}  # exponent, mantissa


def gate(
    model: MambaLM,
    candidate: SideLike = "default",
    dtype: str = "float32",
    tokens: np.ndarray | None = None,
    *,
    max_kl: float | None = None,
    min_agreement: float | None = None,
    name: str = "",
    seed: int = 0,
    out: str | Path | None = None,
    progress: bool = False,
) -> Record:
    """Runs the model with the `candidate` scan on inputs of `dtype`, and with the reference.

    The windows are the first 5 times 2,048 of `tokens`, or else seeded random ids. Returns a
    record whose `status` is "pass" or "fail".
    """
    config = model.config
    case = _case(config, dtype)
    side = Side.of(candidate, case.op)
    reference = _function(Side.of("reference", case.op), case)
    scans = [
        _converted(lambda value: value.astype(dtype), _function(side, case)),
        _converted(lambda value: jax.lax.reduce_precision(value, *_ROUNDED_BITS[dtype]), reference),
        reference,
    ]
    windows = _windows(tokens, config.vocab_size, seed)
    limits = {
        "kl": LIMITS[dtype][0] if max_kl is None else max_kl,
        "top1_agreement": LIMITS[dtype][1] if min_agreement is None else min_agreement,
    }
    source = "given" if tokens is not None else f"random, seed {seed}"
    record = new_record("gate", op=case.op, model=name, dtype=dtype, tokens=source, limits=limits)
    record["config"] |= side.facts(case)
    record["status"] = "incomplete"

    def rows() -> Iterator[Row]:
        for index, window in enumerate(with_progress(windows, "Gating", progress)):
            # Or a GPU's rounded matrix products would blow up differences in the last bit.
            with jax.default_matmul_precision("highest"):
                got, rounded, want = (
                    np.asarray(model(window[None], scan=scan)[0, :-1]) for scan in scans
                )
            kl, agreement = _mean_kl(want, got), float((got.argmax(1) == want.argmax(1)).mean())
            rounding_kl = _mean_kl(want, rounded)
            kl_limit = max_kl or min(limits["kl"], OVER_ROUNDING * rounding_kl)
            passed = kl <= kl_limit and agreement >= limits["top1_agreement"]
            yield {
                "window": index,
                "predictions": len(got),
                "kl": kl,
                "rounding_kl": rounding_kl,
                "kl_limit": kl_limit,
                "top1_agreement": agreement,
                "status": "pass" if passed else "fail",
                "tokens_sha256": sha256(window),
                "logits_sha256": sha256(got),
                "reference_logits_sha256": sha256(want),
            }
        record["summary"] = {metric: _summary(record["results"], metric) for metric in limits}
        passed = all(row["status"] == "pass" for row in record["results"])
        record["status"] = "pass" if passed else "fail"

    with device_lock():
        return collect(record, rows(), out, [side.table_path])


def _case(config: MambaConfig | Mamba2Config, dtype: str) -> Case:
    """The scan of one window in one layer."""
    if isinstance(config, MambaConfig):
        return Case(1, WINDOW, config.channels, config.state_size, dtype=dtype)
    shape = 1, WINDOW, config.heads, config.head_dim, config.state_size
    return Case.of("mamba2", shape, dtype=dtype)


def _summary(rows: list[Row], metric: str) -> dict[str, float]:
    statistics: dict[str, Any] = {"mean": np.mean, "min": np.min, "max": np.max, "std": np.std}
    return {name: float(f([row[metric] for row in rows])) for name, f in statistics.items()}


def _windows(tokens: np.ndarray | None, vocabulary: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    ids = np.ravel(rng.integers(vocabulary, size=TOKENS) if tokens is None else tokens)[:TOKENS]
    if len(ids) < TOKENS:
        raise BadInput(f"there are {len(ids):,} tokens, and the gate needs {TOKENS:,}.")
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary:
        raise BadInput(f"token ids must be integers from 0 to {vocabulary - 1} for this model.")
    return ids.astype(np.int32).reshape(WINDOWS, WINDOW)


def _function(side: Side, case: Case) -> Callable[..., Any]:
    if side.commit:
        raise BadInput("the gate cannot run a git revision; check that out instead.")
    target = side.target(case)
    own = _calls.function(case.operator)
    return functools.partial(own, **target) if isinstance(target, dict) else target


def _converted(convert: Callable[[Any], Any], scan: Callable[..., Any]) -> Callable[..., Any]:
    """`scan`, with `convert` applied to what it reads and writes at each step."""

    def converted(
        x: Any, a: Any, b: Any, c: Any, delta: Any, d: Any, z: Any, **options: Any
    ) -> Any:
        x, b, c, delta, z = map(convert, (x, b, c, delta, z))
        y, state = scan(x, a, b, c, delta, d, z=z, **options)
        return convert(y), state

    return converted


def _mean_kl(reference: np.ndarray, candidate: np.ndarray) -> float:
    """In float64, a row at a time: in float32 the divergence would drown in rounding."""

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - math.log(np.exp(shifted).sum())

    pairs = zip(map(log_softmax, reference), map(log_softmax, candidate), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))
