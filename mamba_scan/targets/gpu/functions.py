"""Softplus and sigmoid, to float32 accuracy."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.targets import numerics

LOG2_E, LN_2 = gl.constexpr(numerics.LOG2_E), gl.constexpr(numerics.LN_2)
_LARGEST = gl.constexpr(numerics.LARGEST)
_LOG1P_OVER_X = gl.constexpr(numerics.LOG1P_OVER_X)
_DEGREE = gl.constexpr(len(numerics.LOG1P_OVER_X) - 1)


@gluon.jit
def finite(x: Tensor) -> Tensor:
    """An infinity as the largest finite value. A NaN stays."""
    return gl.where(x < -_LARGEST, -_LARGEST, gl.where(x > _LARGEST, _LARGEST, x))


@gluon.jit
def softplus(x: Tensor) -> Tensor:
    small = gl.exp2(gl.abs(x) * -LOG2_E)
    ratio = _LOG1P_OVER_X[_DEGREE]
    for power in gl.static_range(_DEGREE - 1, -1, -1):
        ratio = ratio * small + _LOG1P_OVER_X[power]
    return gl.maximum(x, 0.0) + ratio * small


@gluon.jit
def softplus_slope(x: Tensor) -> Tensor:
    """The sigmoid, from the exponential that `softplus` takes anyway."""
    small = gl.exp2(gl.abs(x) * -LOG2_E)
    return gl.where(x < 0.0, small, 1.0) * _reciprocal(1.0 + small)


@gluon.jit
def sigmoid(x: Tensor) -> Tensor:
    return _reciprocal(1.0 + gl.exp2(x * -LOG2_E))


@gluon.jit
def _reciprocal(x: Tensor) -> Tensor:
    """For x from 1, where the range checks of a full division would be wasted."""
    return gl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1
    )
