"""Pure functions that update a `Cache` to match the transcripts of its rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mti_jax.conversations.transcript import TokenMask, Transcript
from mti_jax.core.padding import pad_sequences, round_up_length
from mti_jax.engine.shared_prefixes import unshare_prefixes
from mti_jax.inputs.embedding_overrides import build_input_overrides
from mti_jax.inputs.examples import count_common_prefix
from mti_models.cache.indexing import NO_EXPIRY
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache
from mti_models.cache.recurrent_state import has_recurrent_layers
from mti_models.cache.visibility import Visibility
from mti_models.layers.embedding import Hidden
from mti_models.layers.token_mixer import LayerHooks
from mti_models.prefill import compute_hidden_states, extend_cache
from mti_models.rebuild import recompute_queries
from mti_models.stored_tokens import recompute_attention
from mti_models.transformer import Transformer

Rows = Sequence[Transcript]
Hooks = Mapping[int, LayerHooks]
Ordinals = Int[np.ndarray, "batch"]


def get_stored_lengths(rows: Rows) -> Ordinals:
    return np.array([row.stored_length for row in rows], np.int32)


def prefill_tokens(
    model: Transformer, cache: Cache, rows: Rows, stops: Ordinals, capacity: int, hooks: Hooks
) -> Cache:
    """Store each row's tokens from the ordinal `cache.length` to `stops`."""
    inputs = _prepare_pass(model, cache, rows, stops)
    return replace(
        extend_cache(model, *inputs, capacity, record_attention=range(len(cache.layers)), hooks=hooks),
        soft=None,
    )


def compute_unread_states(
    model: Transformer, cache: Cache, rows: Rows, stops: Ordinals, hooks: Hooks
) -> Hidden:
    """Return the last block's output for the tokens that `prefill_tokens` would store."""
    return compute_hidden_states(model, *_prepare_pass(model, cache, rows, stops), hooks)


def recompute_entries(
    model: Transformer, cache: Cache, rows: Rows, masks: list[TokenMask], layer_count: int, hooks: Hooks
) -> Cache:
    """Recompute the lowest `layer_count` layers, from the first token in each row's mask to the last.

    With a recurrent layer, a row that has any stored token in its mask is recomputed entirely.
    """
    lengths, row_ordinals = np.asarray(cache.length), [np.flatnonzero(mask) for mask in masks]
    stops = np.minimum([ordinals.max(initial=-1) + 1 for ordinals in row_ordinals], lengths)
    starts = np.minimum([ordinals.min(initial=NO_EXPIRY) for ordinals in row_ordinals], stops)
    if (starts == stops).all():
        return cache
    if has_recurrent_layers(model.config):
        starts, stops = np.where(starts < stops, 0, lengths), lengths
    lower_cache = rewind_cache(replace(cache, layers=cache.layers[:layer_count]), starts)
    return rewind_cache(prefill_tokens(model, lower_cache, rows, stops, cache.capacity, hooks), lengths)


def attach_overrides(model: Transformer, cache: Cache, rows: Rows, starts: Ordinals | int = 0) -> Cache:
    """Attach the input overrides for a pass from `starts`. Between passes, only `rows` hold them."""
    return replace(
        cache, soft=build_input_overrides(model.config, [row.override_map for row in rows], starts)
    )


def allocate_queries(cache: Cache, query_counts: Mapping[int, int | None]) -> Cache:
    """Record the queries of the tokens to come, in the layers of `query_counts` and in no others."""
    layers = (
        layer if layer.config.is_recurrent else layer.allocate_queries(query_counts.get(index, 0))
        for index, layer in enumerate(cache.layers)
    )
    return replace(cache, layers=tuple(layers))


def complete_queries(model: Transformer, cache: Cache, rows: Rows) -> Cache:
    """Recompute the recorded queries, unless they are those of the newest stored tokens.

    Tokens stored before `allocate_queries`, a rewind and a partial recomputation all leave other ones.
    """
    records = {index: layer.queries for index, layer in enumerate(cache.layers) if layer.queries is not None}

    def is_complete(ordinals: np.ndarray) -> bool:
        newest = np.asarray(cache.length)[:, None] + np.arange(-ordinals.shape[1], 0)
        return np.array_equal(np.sort(ordinals), np.maximum(newest, -1))

    if all(is_complete(np.asarray(record.ordinals)) for record in records.values()):
        return cache
    query_counts = {index: record.limit for index, record in records.items()}
    return replace(recompute_queries(model, attach_overrides(model, cache, rows), query_counts), soft=None)


def complete_attention(model: Transformer, cache: Cache, layers: Collection[int]) -> Cache:
    """Record the attention weights of `layers` in the rows that have read no token since a given cache."""
    weights = [
        cache.layers[index].attention for index in layers if not cache.layers[index].config.is_recurrent
    ]
    if not weights:
        return cache
    row_mask = (np.asarray(cache.length) > 0) & ~np.asarray(weights[0]).any(1)
    return recompute_attention(model, cache, row_mask, layers)


def apply_visibility(cache: Cache, rows: Rows) -> Cache:
    """Copy the transcripts' `until` to every layer, and keep the evictions that defenses have made."""
    if all(row.visible.all() for row in rows):
        return cache
    until = pad_sequences([row.until[: cache.capacity] for row in rows], cache.capacity, NO_EXPIRY)
    return _update_untils(cache, _merge_untils, cache.length, until)


def mask_hidden_entries(cache: Cache) -> Cache:
    """Hide the entries that are hidden now from all queries, including earlier ones."""
    return _update_untils(cache, _zero_finite_untils)


def rewind_cache(cache: Cache, lengths: Ordinals) -> Cache:
    """Set `cache.length`. The entries after it are masked until they are overwritten.

    A recurrent state is then valid only at length 0 and at its old length; see `CacheState.rewind`.
    """
    layers = [index for index, layer in enumerate(cache.layers) if layer.prefix_length > np.min(lengths)]
    return replace(unshare_prefixes(cache, layers), length=jax.device_put(np.array(lengths, np.int32)))


def find_valid_lengths(cache: Cache, old_rows: Rows, new_rows: Rows) -> Ordinals:
    """Return `cache.length` without the tokens that appended text has merged with, or a new last token."""
    lengths = np.array(cache.length)
    for index, (old, new) in enumerate(zip(old_rows, new_rows, strict=True)):
        start = len(old) - old.tail.token_count
        unchanged_length = start + count_common_prefix(old.tokens[start:], new.tokens[start:])
        if unchanged_length < len(old):
            lengths[index] = min(lengths[index], unchanged_length, new.stored_length)
    return lengths


@jax.jit(static_argnames="targets")
def splice_layer(
    layer: LayerCache,
    source: LayerCache,
    slot_mask: Bool[np.ndarray, "batch slots"],
    head_mask: Bool[np.ndarray, "kv_heads"],
    targets: tuple[str, ...],
) -> LayerCache:
    """Copy the selected slots and heads of the arrays named by `targets` from `source`."""
    source = source.grow_capacity(max(source.capacity, layer.capacity))
    mask = slot_mask[:, None, :, None] & head_mask[None, :, None, None]
    arrays: dict[str, Any] = {
        name: jnp.where(mask, getattr(source, name)[:, :, : layer.capacity], getattr(layer, name))
        for name in targets
    }
    return replace(layer, **arrays)


def _prepare_pass(
    model: Transformer, cache: Cache, rows: Rows, stops: Ordinals
) -> tuple[Cache, np.ndarray, np.ndarray]:
    starts = np.asarray(cache.length)
    counts = np.maximum(stops - starts, 0).astype(np.int32)
    tokens = [
        row.tokens[start : start + count] for row, start, count in zip(rows, starts, counts, strict=True)
    ]
    width = round_up_length(max(1, counts.max()))
    return attach_overrides(model, cache, rows, starts), pad_sequences(tokens, width), counts


def _update_untils(cache: Cache, update: Callable[..., list[Visibility]], *arguments: Any) -> Cache:
    """Call `update` once for all layers, and pass it only their visibility, so that no entry is copied."""
    visibilities = update(list(map(Visibility.from_layer, cache.layers)), *arguments)
    return replace(cache, layers=tuple(map(Visibility.apply_to, visibilities, cache.layers)))


@jax.jit
def _merge_untils(visibilities: list[Visibility], length: Array, new_until: Array) -> list[Visibility]:
    def merge(until: Array, head_until: Array | None) -> Visibility:
        until = jnp.where(until <= length[:, None], jnp.minimum(until, new_until), new_until)
        return Visibility(until if head_until is None else jnp.minimum(until, head_until.max(1)), head_until)

    return [merge(*visibility) for visibility in visibilities]


@jax.jit
def _zero_finite_untils(visibilities: list[Visibility]) -> list[Visibility]:
    return jax.tree.map(lambda until: jnp.where(until == NO_EXPIRY, until, 0), visibilities)
