"""Benchmarks: what the method retains, and what it costs."""
