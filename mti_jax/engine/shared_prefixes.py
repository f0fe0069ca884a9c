"""Compute and store once the entries of a prefix that all rows of a batch have, such as few-shot examples."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mti_jax.core.padding import pad_sequences, round_up_length
from mti_jax.engine.entrywise_pass import build_pass_hooks
from mti_jax.engine.plan import Plan, find_attention_layers
from mti_jax.engine.prefill import prefill_prompts
from mti_jax.engine.shared_prompts import select_cache_rows
from mti_jax.inputs.examples import Examples, count_common_prefix
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache
from mti_models.prefill import extend_cache
from mti_models.sharding import DeviceMesh
from mti_models.transformer import Transformer

SHARED_PREFIX_UNIT = 32  # tokens; each prefix length compiles


def prefill_sharing_prefix(
    model: Transformer,
    examples: Examples,
    token_counts: np.ndarray,
    capacity: int,
    plans: Sequence[Plan],
    entrywise_plan: Plan | None = None,
) -> Cache:
    """`prefill_prompts`, but the layers that `plans` don't edit hold the rows' common prefix once."""
    if not (prefix_length := _find_prefix_length(model, examples, token_counts)):
        return prefill_prompts(model, examples, token_counts, capacity, plans, entrywise_plan=entrywise_plan)
    prefix = prefill_prompts(
        model, examples[[0]], np.array([prefix_length]), capacity, plans, entrywise_plan=entrywise_plan
    )
    row_indices = np.zeros(len(examples), np.int32)
    layers = tuple(fork_layer(layer, row_indices, prefix_length) for layer in prefix.layers)
    cache = replace(select_cache_rows(prefix.drop_layers(), row_indices), layers=layers)
    edited_layers = {index for plan in plans for index in plan.layers}
    cache = unshare_prefixes(cache, edited_layers if all(plan.is_local for plan in plans) else None)
    suffixes = [row[prefix_length:count] for row, count in zip(examples.tokens, token_counts, strict=True)]
    suffix_counts = (token_counts - prefix_length).clip(0)
    tokens = pad_sequences(suffixes, round_up_length(suffix_counts.max()))
    record_attention = find_attention_layers(plans, len(model.blocks))
    hooks = build_pass_hooks(entrywise_plan)
    return extend_cache(
        model, cache, tokens, suffix_counts, capacity, record_attention, packs_tokens=True, hooks=hooks
    )


@jax.jit(static_argnames="prefix_length")
def fork_layer(
    layer: LayerCache, row_indices: Int[Array | np.ndarray, "rows"], prefix_length: int
) -> LayerCache:
    """Select `row_indices`. With a `prefix_length`, they are all equal, and those slots are stored once."""
    if layer.config.is_recurrent:
        return jax.tree.map(lambda leaf: leaf[row_indices], layer)
    if prefix_length and not layer.shared_prefix:
        layer = jax.tree.map(lambda leaf: leaf[row_indices[:1]], layer).share_prefix(prefix_length)
        row_indices = jnp.zeros_like(row_indices)
    forked = jax.tree.map(lambda leaf: leaf[row_indices], replace(layer, shared_prefix=None))
    return replace(forked, shared_prefix=layer.shared_prefix)


def unshare_prefixes(cache: Cache, layers: Collection[int] | None = None) -> Cache:
    """Give each row a copy of the shared prefix in `layers`, which defaults to all layers."""
    unshared = (
        layer.unshare_prefix() if (layers is None or index in layers) and layer.shared_prefix else layer
        for index, layer in enumerate(cache.layers)
    )
    return replace(cache, layers=tuple(unshared))


def _find_prefix_length(model: Transformer, examples: Examples, token_counts: np.ndarray) -> int:
    """Each row keeps a token of its own to prefill. A row without any is padding."""
    rows = [row[: count - 1] for row, count in zip(examples.tokens, token_counts, strict=True) if count]
    depends_on_row = (
        examples.sources or examples.override_maps or examples.cached_rows or model.config.rope_switch
    )
    if len(rows) < 2 or not token_counts[0] or depends_on_row or model.mesh != DeviceMesh():
        return 0
    return count_common_prefix(min(rows), max(rows)) // SHARED_PREFIX_UNIT * SHARED_PREFIX_UNIT
