"""Benchmarks, and the peers that they run beside. See docs/benchmarking.md."""
