"""Benchmarks, and the peers that they run beside. See docs/benchmarking.md."""

from importlib import metadata

if any(found.version.startswith("3.6.") for found in metadata.distributions(name="triton")):
    import triton.backends.nvidia.driver

    # Without this constant, which that version lacks, jax-triton stubs out its NVIDIA back end.
    triton.backends.nvidia.driver.TMA_TF32 = 11
