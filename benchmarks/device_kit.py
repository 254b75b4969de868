"""What to carry to a GPU machine that has no network, for `device_job --kit`.

python -m benchmarks.device_kit gather KIT

The kit holds the wheels that a CUDA image with JAX and PyTorch lacks. It also holds PTX from the
Triton installed here, so that a machine with an older one can check what users will run.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import mamba_scan
from mamba_scan.bench import Case, check, print_record
from mamba_scan.core.samples import every_option
from mamba_scan.ops import OPERATORS
from mamba_scan.targets import gpu
from mamba_scan.targets.gpu.runtime import Compiled
from tests.support import operators, programs
from tests.support.emulation import offline_gpu

WHEELS = ("msgspec", "platformdirs", "jax-linear-attention")
_COMPILE = "mamba_scan.targets.gpu.launch.compile_kernel"


def cases(op: str) -> list[Case]:
    """Every option at a ragged shape, and a real layer."""
    operator = OPERATORS[op]
    layer, own = (1, 1024, *operator.usual_shape[2:]), set(operator.options) - {"groups"}
    return [
        Case.of(op, operator.ragged_shape, "fwd_bwd", "float32", sorted(every_option(operator))),
        Case.of(op, layer, "fwd_bwd", "bfloat16", sorted(own)),
    ]


def gather(kit: Path, python: str, capability: int) -> None:
    wanted = "--no-deps", "--only-binary=:all:", f"--python-version={python}"
    platforms = (f"--platform=manylinux{name}_x86_64" for name in ("_2_28", "2014"))
    pip = sys.executable, "-m", "pip", "download", "--quiet", *wanted, *platforms
    subprocess.run([*pip, "--dest", kit, *WHEELS], check=True)
    for op in OPERATORS:
        built = {"triton": gpu.compiler(), "capability": capability}
        (kit / f"{op}.json").write_text(json.dumps(built | {"kernels": _compiled(op, capability)}))


def _compiled(op: str, capability: int) -> dict[str, Compiled]:
    from mamba_scan.targets.gpu.ptx import compile_kernel

    def keep(*arguments: Any) -> Compiled:
        return kernels.setdefault(_key(*arguments), compile_kernel(*arguments))

    kernels: dict[str, Compiled] = {}
    with offline_gpu(capability), mock.patch(_COMPILE, keep):
        for case in cases(op):
            work = case.work()
            arrays = {name: v for name, v in work["arrays"].items() if name != "dy"}
            function = partial(getattr(mamba_scan, work["function"]), **work["switches"])
            programs.lower_for_cuda(operators.with_gradients(function), arrays)
    return kernels


def check_carried(kit: Path, op: str, out: str | None) -> bool:
    """Runs the kit's PTX. A kernel that the kit lacks is an error."""
    built = json.loads((kit / f"{op}.json").read_bytes())

    def carried(*arguments: Any) -> Compiled:
        return Compiled(*built["kernels"][_key(*arguments)])

    print(f"PTX from Triton {built['triton']}")
    with offline_gpu(built["capability"]), mock.patch(_COMPILE, carried):
        print_record(record := check("triton", cases=cases(op), out=out))
    return record["status"] == "pass"


def _key(kernel: Any, plan: Any, types: tuple, *rest: Any) -> str:
    return repr((kernel.__name__, plan, sorted(types), *rest))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["gather", "check"])
    parser.add_argument("kit", type=Path)
    parser.add_argument("op", nargs="?", choices=OPERATORS, default="mamba1", help="to check")
    parser.add_argument("--python", default="3.12", help="the GPU machine's")
    parser.add_argument("--capability", type=int, default=90, help="the GPU's")
    parser.add_argument("--out", metavar="FILE", help="where to save the check's record")
    options = parser.parse_args()
    if options.action == "check":
        return 0 if check_carried(options.kit, options.op, options.out) else 1
    gather(options.kit, options.python, options.capability)
    return 0


if __name__ == "__main__":
    sys.exit(main())
