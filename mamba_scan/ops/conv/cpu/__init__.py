"""The convolution as SIMD kernels, for the CPU."""
