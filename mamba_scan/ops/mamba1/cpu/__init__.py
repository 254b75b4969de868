"""SIMD kernels."""
