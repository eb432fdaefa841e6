"""Benchmarks beside peers, one file a suite."""
