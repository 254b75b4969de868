"""The compile time of a first gradient, each in a new process: python -m benchmarks.first_call"""

import os
import subprocess
import sys
import tempfile

_PROGRAM = """
import re, time, jax, benchmarks, mamba_scan
from mamba_scan.bench import Case
arrays = Case(8, 2048, 1536, 16).work()["arrays"]
gradient = jax.jit(jax.value_and_grad(lambda v: mamba_scan.compute_mamba_scan(**v).sum()))
jax.devices()
start = time.perf_counter()
{}
print(f"{{time.perf_counter() - start:.1f}} s")
"""
_HERE = "gradient.lower(arrays).compile()"
_FOR_SM_90 = """
from mamba_scan.targets.gpu.resources import assemble
from tests.support import emulation, programs
with emulation.offline_gpu(90):
    for ptx in programs.launched_ptx(programs.lower_for_cuda(gradient, arrays)):
        assemble(re.sub(r"[.]loc\\s.*", "", ptx), 90)
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        for name, step in [("cold", _HERE), ("warm cache", _HERE), ("for sm_90", _FOR_SM_90)]:
            print(name, end=": ", flush=True)
            command = [sys.executable, "-c", _PROGRAM.format(step)]
            subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=False)
