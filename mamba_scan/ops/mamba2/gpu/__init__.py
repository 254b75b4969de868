"""Kernels on tensor cores, in Gluon and Triton."""
