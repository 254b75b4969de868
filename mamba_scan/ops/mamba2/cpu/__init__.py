"""SIMD kernels: matrix products over chunks, in registers."""
