"""Benchmarks: their data, how each kind of model answers them, and their figures."""
