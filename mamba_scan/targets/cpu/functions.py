"""The exponential, softplus and sigmoid of vectors, to float32 accuracy."""

from collections.abc import Sequence

from llvmlite import ir

from mamba_scan.targets.cpu.emit import builder
from mamba_scan.targets.cpu.simd import (
    Floats,
    bits,
    fma,
    integers,
    lanewise,
    where_less,
)
from mamba_scan.targets.numerics import (
    EXP2,
    LARGEST,
    LOG1P_OVER_X,
    LOG2_E,
    MANTISSA_BITS,
    ROUNDER,
)

MODERATE = 125.0
"""Below this magnitude, a power of two neither overflows nor underflows."""


def exp2(z: Floats, moderate: bool = False) -> Floats:
    """2**z. Knowing that |z| < MODERATE saves three instructions, and gives the same bits."""
    b = builder()
    if not moderate:
        z = clipped(z, -127.0, 128.0)
    rounded = z + ROUNDER
    fraction = z - (rounded - ROUNDER)

    def scale(value: ir.Value, whole: ir.Value) -> ir.Value:
        exponent = b.shl(bits(whole), integers(whole, MANTISSA_BITS))
        return b.bitcast(b.add(bits(value), exponent), value.type)

    power = lanewise(scale, _polynomial(EXP2, fraction), rounded)
    return power if moderate else fma(z, 0.0, power)  # adding to its bits may have lost a NaN


def clipped(x: Floats, low: float, high: float) -> Floats:
    """A NaN stays."""
    x = where_less(x, low, low, x)
    return where_less(high, x, high, x)


def finite(x: Floats) -> Floats:
    return clipped(x, -LARGEST, LARGEST)


def softplus_and_sigmoid(x: Floats) -> tuple[Floats, Floats]:
    """LLVM drops whichever is not used."""
    small = exp2(abs(x) * -LOG2_E)
    softplus = fma(small, _polynomial(LOG1P_OVER_X, small), where_less(0.0, x, x, 0.0))
    return softplus, where_less(x, 0.0, small, 1.0) / (1.0 + small)


def sigmoid(x: Floats) -> Floats:
    return softplus_and_sigmoid(x)[1]


def _polynomial(coefficients: Sequence[float], x: Floats) -> Floats:
    total = fma(coefficients[-1], x, coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = fma(total, x, coefficient)
    return total
