"""Keyed digests of the blocks of a cache, ours or that of transformers. It needs no model."""
