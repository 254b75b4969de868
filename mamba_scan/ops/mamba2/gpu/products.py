"""Matrix products on tensor cores, summed in float32.

Each warp owns whole rows of a result, so one product's result is the next one's left operand as it
stands. The right operand is always in shared memory. A product is started and later finished: on
Hopper it runs in the background meanwhile.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor
from triton.experimental.gluon.language.nvidia import ampere, hopper

from mamba_scan.ops.mamba2.gpu.plan import Plan

_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6
LARGEST = gl.constexpr(255.0 * 2**120)
"""That bfloat16 holds."""
_UNBIASED = gl.constexpr(1 + 0.72 * 2**-11)
"""Makes up for what truncating to TF32 takes on average. Rounding costs four instructions."""


@gluon.constexpr_function
def result_layout(columns: int, plan: Plan) -> gl.NVMMADistributedLayout:
    if plan.warpgroups:
        return gl.NVMMADistributedLayout([3, 0], [plan.warps, 1], [16, columns, 16])
    return gl.NVMMADistributedLayout([2, 0], [plan.warps, 1], [16, 8])


@gluon.constexpr_function
def operand_type(plan: Plan) -> gl.dtype:
    return gl.bfloat16 if plan.precision == "bfloat16" else gl.float32


@gluon.constexpr_function
def _is_shared(operand_type: Any) -> bool:
    return isinstance(operand_type, gl.shared_memory_descriptor_type)


@gluon.jit
def start(left: "Tensor | Shared", right: Shared, addend: Tensor, plan: gl.constexpr) -> Tensor:
    """left @ right + addend. `left` is in registers or shared memory, and `addend` may be None."""
    layout: gl.constexpr = result_layout(right.shape[1], plan)
    zero = gl.full([left.shape[0], right.shape[1]], 0.0, gl.float32, layout)
    total = zero if addend is None else addend
    if plan.warpgroups:
        if not _is_shared(left.type):
            left = _fragments(left, 0, layout, plan)
        total = hopper.warpgroup_mma(left, right, total, use_acc=addend is not None, is_async=True)
    elif plan.precision == "bfloat16":
        total = _by_slices(left, right, total, plan)
    else:
        # Tensor cores truncate their sums, which would bias a state that is carried for long.
        product = _by_slices(left, right, zero, plan)
        total = product if addend is None else product + addend
    return total


@gluon.jit
def finish(product: Tensor, later: gl.constexpr, plan: gl.constexpr) -> Tensor:
    """Waits for a product, but not for the `later` ones that were started after it."""
    if plan.warpgroups:
        product = hopper.warpgroup_mma_wait(later, [product])
    return product


@gluon.jit
def multiply(left: "Tensor | Shared", right: Shared, addend: Tensor, plan: gl.constexpr) -> Tensor:
    return finish(start(left, right, addend, plan), 0, plan)


@gluon.jit
def publish(plan: gl.constexpr) -> None:
    """Lets products see what was stored or copied to shared memory."""
    if plan.warpgroups:
        hopper.fence_async_shared()
        _barrier()


@gluon.jit
def saturated(value: Tensor) -> Tensor:
    """Finite unless it is NaN, so that a growth which overflows still leaves zero as zero."""
    layout: gl.constexpr = value.type.layout
    high = gl.full(value.shape, LARGEST, value.dtype, layout)
    low = gl.full(value.shape, -LARGEST, value.dtype, layout)
    pack: gl.constexpr = 2 if value.dtype == gl.bfloat16 else 1
    rest: gl.constexpr = ".NaN.bf16x2 $0, $1, $2;" if pack == 2 else ".NaN.f32 $0, $1, $2;"
    value = gl.inline_asm_elementwise(
        "min" + rest, "=r,r,r", [value, high], value.dtype, True, pack
    )
    return gl.inline_asm_elementwise("max" + rest, "=r,r,r", [value, low], value.dtype, True, pack)


@gluon.jit
def _fragments(
    operand: "Tensor | Shared", side: gl.constexpr, result: gl.constexpr, plan: gl.constexpr
) -> Tensor:
    layout: gl.constexpr = gl.DotOperandLayout(side, result, 2)
    if _is_shared(operand.type):
        return operand.load(layout).to(operand_type(plan))
    else:
        return gl.convert_layout(operand.to(operand_type(plan)), layout)


@gluon.jit
def _by_slices(left: "Tensor | Shared", right: Shared, total: Tensor, plan: gl.constexpr) -> Tensor:
    """`mma.sync` has both operands in registers, where only a few terms at a time have room."""
    half: gl.constexpr = right.shape[0] // 2
    if half >= 16:
        if _is_shared(left.type):
            first, second = left.slice(0, half, 1), left.slice(half, half, 1)
        else:
            first, second = left.reshape([left.shape[0], 2, half]).permute((0, 2, 1)).split()
        total = _by_slices(first, right.slice(0, half), total, plan)
        total = _by_slices(second, right.slice(half, half), total, plan)
    else:
        layout: gl.constexpr = total.type.layout
        p, q = _fragments(left, 0, layout, plan), _fragments(right, 1, layout, plan)
        # Types of 16 bits are exact in TF32.
        if left.dtype == gl.float32 and plan.precision == "three_tf32":
            total = ampere.mma_v2(_beyond_tf32(p), q, total, "tf32")
        if right.dtype == gl.float32 and plan.precision == "three_tf32":
            total = ampere.mma_v2(p, _beyond_tf32(q), total, "tf32")
        if left.dtype == gl.float32 and plan.precision == "tf32":
            p *= _UNBIASED
        if right.dtype == gl.float32 and plan.precision == "tf32":
            q *= _UNBIASED
        total = ampere.mma_v2(p, q, total, "tf32")
    return total


@gluon.jit
def _beyond_tf32(value: Tensor) -> Tensor:
    """The low bits, which tensor cores ignore."""
    kept = value.to(gl.int32, bitcast=True) & -(1 << 13)
    return value - kept.to(gl.float32, bitcast=True)
