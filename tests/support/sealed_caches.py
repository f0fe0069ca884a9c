"""Transformers caches of synthetic numbers, and calls that seal them with one key and model id."""

import math

import torch
from transformers import DynamicCache, cache_utils

import mti_jax as mti

KEY, MODEL_ID = bytes(range(100, 132)), "modèle@1"
WINDOW = 7


def seal(cache, tokens, **options):
    return mti.seal_cache(cache, KEY, tokens=tokens, model_id=MODEL_ID, **options)


def verify(cache, manifest, tokens):
    return mti.verify_cache(cache, manifest, KEY, tokens=tokens, model_id=MODEL_ID)


def build_tensor(seed, *shape, dtype=torch.float32):
    """Return small integers, which are exact in every dtype and on every platform."""
    return ((torch.arange(math.prod(shape)) * 37 + 11 * seed) % 251 - 125).reshape(shape).to(dtype)


def append_columns(cache, start, stop, row_count=2, dtype=torch.float32):
    for index, layer in enumerate(cache.layers):
        keys, values = (
            build_tensor(2 * index + part, row_count, 2, 64, 4 - part, dtype=dtype) for part in (0, 1)
        )
        layer.update(keys[:, :, start:stop], values[:, :, start:stop])
    return cache


def build_cache(column_count, is_static=False, **options):
    """Return a cache whose layers 0 and 1 are global, and whose layer 2 has a window."""
    cache = DynamicCache()
    if is_static:
        cache.layers = [cache_utils.StaticLayer(64) for _ in range(2)]
        cache.layers.append(cache_utils.StaticSlidingWindowLayer(64, WINDOW))
    else:
        cache.layers = [cache_utils.DynamicLayer() for _ in range(2)]
        cache.layers.append(cache_utils.DynamicSlidingWindowLayer(WINDOW))
    cache.layer_class_to_replicate = None
    return append_columns(cache, 0, column_count, **options)


def build_tokens(*lengths):
    return [list(range(100 * row, 100 * row + length)) for row, length in enumerate(lengths)]


def flip_bit(tensor, index):
    """Flip the lowest bit of one element, in place."""
    tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16)[index] ^= 1
