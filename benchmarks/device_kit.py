"""What to carry to a GPU machine that has no network, for `device_job --kit`.

python -m benchmarks.device_kit gather KIT

The kit holds the wheels that a plain CUDA image with JAX and PyTorch lacks. It also holds PTX from
the Triton installed here, so that a machine with an older one still checks what users will run.
"""

import argparse
import contextlib
import json
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from mamba_scan.bench import Case, check, options_of, print_record
from mamba_scan.ops import OPERATORS
from mamba_scan.targets import gpu
from mamba_scan.targets.gpu import launch
from mamba_scan.targets.gpu.runtime import Compiled

WHEELS = ("msgspec", "platformdirs", "jax-linear-attention")


def cases(op: str) -> list[Case]:
    operator = OPERATORS[op]
    options = [name for name in options_of(operator) if name != "slots"]
    layer = 1, 1024, *operator.usual_shape[2:]
    return [
        Case.of(op, operator.ragged_shape, "fwd_bwd", "float32", options),
        Case.of(op, layer, "fwd_bwd", "bfloat16", [n for n in operator.options if n != "groups"]),
    ]


def gather(kit: Path, python: str) -> None:
    from tests.support.emulation import offline_gpu

    wanted = "--no-deps", "--only-binary=:all:", f"--python-version={python}"
    platforms = (f"--platform=manylinux{name}_x86_64" for name in ("_2_28", "2014"))
    pip = sys.executable, "-m", "pip", "download", "--quiet", *wanted, *platforms
    subprocess.run([*pip, "--dest", kit, *WHEELS], check=True)
    for op in OPERATORS:
        with offline_gpu(90):
            kernels = _compiled(op)
        (kit / f"{op}.json").write_text(json.dumps({"triton": gpu.compiler(), "kernels": kernels}))


def _key(kernel: Any, *rest: Any) -> str:
    return repr((kernel.__name__, *rest))
