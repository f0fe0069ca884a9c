"""Recompute the entries of scattered tokens. Each reads all earlier entries, whether recomputed or not."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mti_jax.core.padding import compute_chunk_size, round_up_length
from mti_models.cache.indexing import gather_slots, scatter_slots
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache
from mti_models.cache.token_batch import TokenBatch
from mti_models.forward import run_layers
from mti_models.layers.embedding import Embedder, Hidden
from mti_models.ops.backend import get_backend
from mti_models.ops.control_flow import contains_tracer
from mti_models.transformer import Block, Transformer

SlotMask = Bool[np.ndarray, "batch slots"]
HiddenBySlot = Float[Array, "batch slots hidden"]

_scatter_hidden = jax.jit(scatter_slots, donate_argnums=0)


def recompute_entries(
    model: Transformer,
    cache: Cache,
    slot_mask: SlotMask,
    layer_range: range,
    inputs: HiddenBySlot | None = None,
) -> tuple[Cache, HiddenBySlot | None]:
    """Overwrite the entries of `slot_mask` in `layer_range`. It donates those layers of `cache`.

    Args:
        inputs: The input of the range's first layer. By default, the embeddings of the cache's tokens.

    Returns:
        The cache, and the `inputs` of the layer after the range, if the model has one.
    """
    outputs, donate = None, not contains_tracer((model, cache, inputs))
    if layer_range.stop < len(model.blocks):
        outputs = jax.device_put(np.zeros((*slot_mask.shape, model.config.hidden_size), np.float32))
    for ordinals, token_mask in map(model.mesh.shard_batch, _split_ordinals(slot_mask)):
        hidden, token_batch = _gather_inputs(
            model.embedder, cache.drop_layers(), ordinals, token_mask, inputs
        )
        results = run_layers(
            model.blocks,
            hidden,
            token_batch,
            cache.layers,
            layer_range=layer_range,
            write=True,
            donate=donate,
            output_tokens=0 if outputs is None else None,
        )
        cache = replace(cache, layers=results.states)
        if outputs is not None:
            outputs = _scatter_hidden(outputs, token_batch.slots, results.hidden)
    return cache, outputs


def _split_ordinals(slot_mask: SlotMask) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield ascending ordinals and their token mask, in passes whose width depends only on a bucket."""
    token_counts = slot_mask.sum(1, keepdims=True)
    if not (longest := int(token_counts.max())):
        return
    width = round_up_length(compute_chunk_size(round_up_length(longest), get_backend().prefill_chunk_tokens))
    selected_first = np.argsort(~slot_mask, axis=1, kind="stable").astype(np.int32)
    for start in range(0, longest, width):
        indices = start + np.arange(width)
        # Padding repeats the last ordinal, so that it doesn't widen the range of entries that a kernel loads.
        ordinals = np.take_along_axis(selected_first, np.minimum(indices, token_counts - 1), axis=1)
        yield ordinals, indices < token_counts


@jax.jit
def _gather_inputs(
    embedder: Embedder,
    cache: Cache,
    ordinals: Int[Array, "batch tokens"],
    token_mask: Bool[Array, "batch tokens"],
    inputs: HiddenBySlot | None,
) -> tuple[Hidden, TokenBatch]:
    token_batch = TokenBatch.build(ordinals, token_mask, cache.long_rope, cache.soft)
    if inputs is not None:
        return gather_slots(inputs, ordinals[..., None]), token_batch
    return embedder.embed_inputs(gather_slots(cache.tokens, ordinals), token_batch, cache.soft), token_batch


@jax.jit
def compute_key_deviations(
    block: Block, layer: LayerCache, cache: Cache, inputs: HiddenBySlot
) -> Float[Array, "batch slots"]:
    """Return the squared distance of each key of `layer` from the one that `block` gives for `inputs`."""
    token_batch = cache.build_token_batch(cache.capacity, cache.length, jnp.zeros_like(cache.length))
    fresh = layer.get_attention_operands(block.project(inputs, token_batch).entries).keys
    stored = layer.get_attention_operands().keys
    return jnp.square(fresh.astype(jnp.float32) - stored.astype(jnp.float32)).sum((1, 3))
