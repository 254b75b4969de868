"""The compile time of a first gradient, each in a new process.

python -m benchmarks.first_call [OP]

It times this machine's default device and, where that is no GPU, XLA's whole compile for an H100.
"""

import os
import subprocess
import sys
import tempfile

_PROGRAM = """
import time, jax
from mamba_scan.ops import OPERATORS
from tests.support import offline, operators
op = OPERATORS["{op}"]
arrays, function = operators.draw(op, (8, *op.usual_shape[1:]))
gradient = jax.value_and_grad(lambda v: function(**v).sum())
{prepare}
jax.devices()
start = time.perf_counter()
{compile}
print(f"{{time.perf_counter() - start:.1f}} s")
"""
_HERE = {"prepare": "", "compile": "jax.jit(gradient).lower(arrays).compile()"}
_FOR_AN_H100 = {
    "prepare": "arrays = {k: offline.placed(v, offline.mesh()) for k, v in arrays.items()}",
    "compile": "offline.compile_for_h100(gradient, arrays)",
}


def main(op: str = "mamba1") -> None:
    import jax

    places = {jax.default_backend(): _HERE}
    if "gpu" not in places:
        places["an H100, with no device"] = _FOR_AN_H100
    for place, steps in places.items():
        with tempfile.TemporaryDirectory() as cache:
            folders = dict.fromkeys(
                ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"), cache
            )
            environment = os.environ | folders | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            for state in ("cold", "in a second process"):
                print(f"{op} for {place}, {state}", end=": ", flush=True)
                command = [sys.executable, "-c", _PROGRAM.format(op=op, **steps)]
                subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
