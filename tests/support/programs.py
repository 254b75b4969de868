"""What a lowered or compiled program launches. Values alone would hide a fall to XLA."""

import math
import re
import zlib

import jax


def kernels(program):
    """The CPU kernels in a compiled program, sorted."""
    return sorted(re.findall(r'custom_call_target="mamba_scan_(\w+)_', program.as_text()))


def kernel_inputs(program):
    """The shapes of `x` that those kernels see."""
    found = re.findall(
        r'"mamba_scan_\w+", operand_layout_constraints={\w+\[(.*?)]', program.as_text()
    )
    return {tuple(map(int, shape.split(","))) for shape in found}


def collectives(program):
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({names})\S*\(", program.as_text()))


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def triton_calls(lowered):
    def walk(operation):
        for child in (op.operation for region in operation.regions for b in region for op in b):
            if child.name.endswith("custom_call") and "triton" in str(
                child.attributes["call_target_name"]
            ):
                yield child
            yield from walk(child)

    return list(walk(lowered.compiler_ir().operation))


def launched_ptx(lowered):
    """The PTX that each Triton launch of a lowered program hands to the driver."""
    configs = (call.attributes["mhlo.backend_config"] for call in triton_calls(lowered))
    messages = (zlib.decompress(config["opaque"].value_bytes) for config in configs)
    kernel = re.compile(rb"\.version.*?End function\s+}\n", re.DOTALL)
    return [kernel.search(message)[0].decode() for message in messages]


def gpu_kernels(lowered):
    return sorted(re.search(r"\.entry mamba_scan_(\w+)", ptx)[1] for ptx in launched_ptx(lowered))


def largest_exchange(program):
    """The most elements in any array that a collective makes."""
    made = re.findall(
        r"= (.*?) (?:all-\w+|collective-permute|reduce-scatter)\S*\(", program.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)]", " ".join(made))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)
