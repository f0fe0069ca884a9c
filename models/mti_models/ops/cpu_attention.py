"""Select an attention kernel and its tile sizes on the CPU. The sizes were measured with AVX2."""

import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array

from mti_models.ops.attention_types import AttentionKernel, AttentionSource, PerHead
from mti_models.ops.cpu_attention_decode import ENTRY_BLOCK_SIZE, DecodeAttention
from mti_models.ops.cpu_attention_prompt import PromptAttention
from mti_models.ops.linalg import einsum_float32

_MAX_SMALL_QUERY_COUNT = 64

# Decoding. A vector is one entry of one KV head in one row.
_MIN_DECODE_VECTORS = 4096
_DECODE_TILE_VECTORS = 3072
_MIN_DECODE_TILE_ENTRIES = 64  # shorter tiles take twice as long to compile
_MAX_DECODE_GROUP_SIZE = 4

# Prompts. A score is one query of one head against one entry.
_MIN_TILED_SCORES = 1 << 19
_MIN_UNTILED_SCORES = 1 << 20  # with one tile of entries, there is nothing to skip
_PROMPT_TILE_SCORES = 3 << 16  # smaller tiles take several KV heads
_PROMPT_TILE_QUERIES = 768  # over the heads that share a KV head
_PROMPT_TILE_ENTRIES = 512
_MAX_UNTILED_ENTRIES = 768  # products with half as many entries lose more than skipping a tile saves


def compute_scores(query: Array, keys: Array) -> Array:
    """XLA repacks a product's right operand, so a few queries go on the right."""
    if not 1 < query.shape[-2] <= _MAX_SMALL_QUERY_COUNT:
        return einsum_float32("bhqd,bhed->bhqe", query, keys)
    return optimization_barrier(einsum_float32("bhed,bhdq->bheq", keys, optimization_barrier(query.mT))).mT


def select_kernel(query: PerHead, source: AttentionSource) -> AttentionKernel | None:
    """Return a kernel with tiles for these shapes, or None where the reference attention is as fast."""
    batch_size, head_count, query_count, _ = query.shape
    kv_head_count, entry_count = source.keys.shape[1:3]
    group_size = head_count // kv_head_count
    if query_count == 1 and group_size <= _MAX_DECODE_GROUP_SIZE:
        # The reference's matrix products are faster if they can read the entries as they are stored.
        is_float32 = source.keys.dtype == jnp.float32
        return None if is_float32 else _select_decode_kernel(batch_size * kv_head_count, entry_count)
    is_tiled = entry_count > _MAX_UNTILED_ENTRIES
    score_count = batch_size * head_count * query_count * entry_count
    if score_count < (_MIN_TILED_SCORES if is_tiled else _MIN_UNTILED_SCORES):
        return None
    tile_queries = _balance_tiles(query_count, max(1, _PROMPT_TILE_QUERIES // group_size))
    tile_entries = _balance_tiles(entry_count, _PROMPT_TILE_ENTRIES) if is_tiled else entry_count
    max_heads = min(kv_head_count, max(1, _PROMPT_TILE_SCORES // (group_size * tile_queries * tile_entries)))
    tile_heads = max(count for count in range(1, max_heads + 1) if kv_head_count % count == 0)
    return PromptAttention(tile_heads, tile_queries, tile_entries)


def _select_decode_kernel(head_count: int, entry_count: int) -> DecodeAttention | None:
    """`head_count` counts the KV heads of all rows."""
    if head_count * entry_count < _MIN_DECODE_VECTORS or entry_count < _MIN_DECODE_TILE_ENTRIES:
        return None
    if entry_count < 2 * _MIN_DECODE_TILE_ENTRIES:  # two tiles would overlap
        return None if entry_count % ENTRY_BLOCK_SIZE else DecodeAttention(entry_count)
    max_entries = max(_MIN_DECODE_TILE_ENTRIES, _DECODE_TILE_VECTORS // head_count)
    block_count = _balance_tiles(-(-entry_count // ENTRY_BLOCK_SIZE), max_entries // ENTRY_BLOCK_SIZE)
    return DecodeAttention(max(_MIN_DECODE_TILE_ENTRIES, block_count * ENTRY_BLOCK_SIZE))


def _balance_tiles(size: int, max_tile_size: int) -> int:
    """Return the smallest tile size that covers `size` with as few tiles as `max_tile_size` does."""
    return -(-size // -(-size // max_tile_size))
