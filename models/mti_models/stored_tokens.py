"""Prefill a range of the tokens that a cache has recorded, with concrete lengths."""

from collections.abc import Collection
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Bool, Int

from mti_models.cache.model_cache import Cache
from mti_models.cache.recurrent_state import has_recurrent_layers
from mti_models.prefill import extend_cache
from mti_models.transformer import Transformer

Ordinals = Int[np.ndarray, "batch"]

_WIDTH_UNIT = 16


def read_stored_tokens(
    model: Transformer,
    cache: Cache,
    starts: Ordinals,
    stops: Ordinals,
    record_attention: Collection[int] = (),
) -> Cache:
    """Return a cache of the lengths `stops`, with new entries for `cache.tokens` from `starts` on."""
    counts = (stops - starts).astype(np.int32)
    cache = replace(cache, length=model.mesh.shard_batch(jax.device_put(starts.astype(np.int32))))
    if not counts.any():
        return cache
    ordinals = starts[:, None] + np.arange(-(-counts.max() // _WIDTH_UNIT) * _WIDTH_UNIT)
    tokens = np.take_along_axis(np.asarray(cache.tokens), ordinals.clip(max=cache.capacity - 1), 1)
    return extend_cache(model, cache, tokens, counts, cache.capacity, record_attention)


def recompute_attention(
    model: Transformer, cache: Cache, row_mask: Bool[np.ndarray, "batch"], layers: Collection[int]
) -> Cache:
    """Record the attention weights of the last token in the rows of `row_mask`. No entry changes.

    That token is read again in a scratch copy, or with recurrent layers, the whole row.
    """
    if not layers or not row_mask.any():
        return cache
    lengths = np.asarray(cache.length)
    starts = np.where(row_mask, 0 if has_recurrent_layers(model.config) else lengths - 1, lengths)
    reread = read_stored_tokens(model, cache, starts, lengths, layers)
    updated = (
        old if old.config.is_recurrent else replace(old, attention=new.attention)
        for old, new in zip(cache.layers, reread.layers, strict=True)
    )
    return replace(cache, layers=tuple(updated))
