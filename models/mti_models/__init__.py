"""Flax NNX transformers with an explicit KV cache, and their checkpoint loader."""
