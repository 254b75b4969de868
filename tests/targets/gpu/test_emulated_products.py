"""The emulator's tensor cores against a witness that we did not write: Triton's own `tl.dot`."""

import re

import ml_dtypes
import numpy as np
import pytest

from tests.support import ptx

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.gpu

ROWS, BLOCKS = tl.constexpr(64), tl.constexpr(3)


@triton.jit
def block(array, rows: tl.constexpr, columns: tl.constexpr, transposed: tl.constexpr):
    row, column = tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :]
    return tl.load(array + (column * rows + row if transposed else row * columns + column))


@triton.jit
def chained(p, q, r, out, n: tl.constexpr, transposed: tl.constexpr):
    """The loop copies its operands in the background. The last product has one in registers."""
    total = tl.zeros([ROWS, n], tl.float32)
    for i in range(BLOCKS):
        left = block(p + i * ROWS * n, ROWS, n, transposed)
        total = tl.dot(left, block(q + i * n * n, n, n, transposed), total)
    total = tl.dot(total.to(r.dtype.element_ty), block(r, n, n, transposed))
    tl.store(out + tl.arange(0, ROWS)[:, None] * n + tl.arange(0, n)[None, :], total)


def multiply(capability, dtype, n, transposed, edit=lambda source: source):
    """Small integers make every sum exact. Returns the PTX."""
    random = np.random.default_rng(0)
    p, q, r = (random.integers(-1, 2, s) for s in [(3, 64, n), (3, n, n), (n, n)])
    kind = {np.float32: "*fp32", np.float16: "*fp16", ml_dtypes.bfloat16: "*bf16"}[dtype]
    constants = {"n": n, "transposed": transposed}
    signature = (
        dict.fromkeys("pqr", kind) | {"out": "*fp32"} | dict.fromkeys(constants, "constexpr")
    )
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(4)}
    built = triton.compile(
        triton.compiler.ASTSource(chained, signature, constants, aligned),
        target=triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    stored = [np.array(v.mT if transposed else v, dtype, order="C") for v in (p, q, r)]
    inputs, out = dict(zip("pqr", stored, strict=True)), np.full((64, n), np.nan, np.float32)
    source = edit(built.asm["ptx"])
    ptx.run(source, built.metadata.shared, 1, 4, [*inputs, "out"], inputs, {"out": out})
    np.testing.assert_array_equal(out, (p @ q).sum(0) @ r)
    return source


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("capability", "dtype", "n", "instruction"),
    [
        (80, ml_dtypes.bfloat16, 32, "mma.sync.aligned.m16n8k16"),
        (80, np.float32, 32, "mma.sync.aligned.m16n8k8"),
        (90, np.float16, 16, "wgmma.mma_async.sync.aligned.m64n16k16"),
        (90, ml_dtypes.bfloat16, 32, "wgmma.mma_async.sync.aligned.m64n32k16"),
        (90, ml_dtypes.bfloat16, 128, "wgmma.mma_async.sync.aligned.m64n128k16"),
    ],
)
def test_dot_equals_numpy(capability, dtype, n, instruction, transposed):
    source = multiply(capability, dtype, n, transposed)
    assert instruction in source
    assert "cp.async" in source


@pytest.mark.parametrize(
    ("removed", "fault"),
    [
        (r"cp\.async\.wait_group", "before a copy to it has been waited for"),
        (r"fence\.proxy\.async", "stored with no fence"),
    ],
)
def test_a_removed_wait(removed, fault):
    with pytest.raises(ptx.Fault, match=fault):
        multiply(90, ml_dtypes.bfloat16, 32, False, lambda s: re.sub(removed + "[^;]*;", "", s))
