"""What XLA's compile for an H100 makes of Mamba-2 in bfloat16. These counts need no GPU.

python -m benchmarks.mamba2_counts
"""

import math
import re

import jax
import jax.numpy as jnp

from mamba_scan import compute_mamba2_scan
from tests.support import offline

SHAPES = [(4, 4096, 24, 64, 128), (1, 16384, 48, 64, 128)]
_BYTES = {"pred": 1, "bf16": 2, "f32": 4, "s32": 4}
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


def traffic(program: jax.stages.Compiled) -> tuple[int, int]:
    """The operations, and their bytes, with each array counted once for each that touches it."""
    entry = (program.as_text() or "").partition("\nENTRY ")[2]
    sizes: dict[str, int] = {}
    operations = moved = 0
    for name, types, opcode, operands in re.findall(r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)", entry):
        arrays = re.findall(r"(\w+)\[([\d,]*)]", types)
        sizes[name] = sum(
            _BYTES[kind] * math.prod(map(int, re.findall(r"\d+", shape))) for kind, shape in arrays
        )
        if opcode not in _FREE:
            operations += 1
            moved += sizes[name] + sum(sizes[v] for v in set(re.findall(r"%[^\s,]+", operands)))
    return operations, moved


def with_backward(arrays: list, dy: jax.Array) -> tuple:
    y, pull_back = jax.vjp(compute_mamba2_scan, *arrays)
    return y, pull_back(dy)


def main() -> None:
    print("shape | direction | operations | bytes / floor | workspace / all states")
    for shape in SHAPES:
        batch, length, heads, _, states = shape
        x, b, delta = (
            jax.ShapeDtypeStruct(sizes, jnp.bfloat16)
            for sizes in (shape[:4], (batch, length, states), shape[:3])
        )
        a = jax.ShapeDtypeStruct((heads,), jnp.float32)
        arrays = [offline.placed(v, offline.mesh()) for v in (x, a, b, b, delta, a)]
        inputs, y = sum(v.size * v.dtype.itemsize for v in arrays), 2 * x.size
        # The backward reads the inputs again, and the gradient of y.
        for direction, floor, call in (
            ("forward", inputs + y, (compute_mamba2_scan, *arrays)),
            ("with backward", 3 * inputs + 2 * y, (with_backward, arrays, arrays[0])),
        ):
            program = offline.compile_for_h100(*call)
            operations, moved = traffic(program)
            workspace = program.memory_analysis().temp_size_in_bytes / (4 * math.prod(shape))
            print(f"{shape} | {direction} | {operations} | {moved / floor:.2f} | {workspace:.4f}")


if __name__ == "__main__":
    main()
