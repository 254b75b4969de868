"""What the tests are running on, and fresh processes to run things in."""

import functools
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]


@functools.cache
def has_gpu():
    return jax.default_backend() == "gpu"


needs_cuda_lowering = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)),
    reason="needs JAX's CUDA plugin",
)


def start(*arguments, **environment):
    """A new Python process on the CPU."""
    changes = {"JAX_PLATFORMS": "cpu", **{k: str(v) for k, v in environment.items()}}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | changes,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return output.strip()


def run_python(source, **environment):
    return finish(start("-c", textwrap.dedent(source), **environment))
