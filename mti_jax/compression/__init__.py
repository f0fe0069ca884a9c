"""Lossy cache storage: quantization and eviction."""
