"""Copy entries between caches and pages, and rotate them to new positions.

A page holds `PAGE_TOKENS` tokens of all layers. So one call moves all layers, and no program depends on a
chunk's length or on the number of chunks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mti_models.cache.layer_cache import KeyValues, LayerCache
from mti_models.cache.model_cache import Cache
from mti_models.config import LayerConfig
from mti_models.ops.backend import get_backend
from mti_models.sharding import DeviceMesh

PAGE_TOKENS = 64

# For each distinct `LayerConfig`, the entries of its layers, concatenated along the axis of the KV heads.
StackedEntries = tuple[KeyValues, ...]


class PagePlacement(NamedTuple):
    """The destination of one page."""

    row: int
    first_slot: int
    token_count: int  # the page's other tokens are padding
    position_shift: int


def group_layers(configs: Iterable[LayerConfig]) -> dict[LayerConfig, list[int]]:
    """Return the layer indices of each distinct config, in the order of `StackedEntries`."""
    groups: dict[LayerConfig, list[int]] = {}
    for index, config in enumerate(configs):
        groups.setdefault(config, []).append(index)
    return groups


@jax.jit
def stack_entries(layers: Sequence[LayerCache]) -> StackedEntries:
    def concatenate(indices: list[int], name: str) -> Array:
        return jnp.concatenate([getattr(layers[index], name) for index in indices], axis=1)

    groups = group_layers(layer.config for layer in layers).values()
    return tuple(KeyValues(concatenate(group, "keys"), concatenate(group, "values")) for group in groups)


def read_pages(stacked: StackedEntries, row: int, slots: range) -> tuple[StackedEntries, ...]:
    """Copy `slots` of one row. The last page ends with padding, whose values are arbitrary."""
    return tuple(_read_page(stacked, row, first_slot) for first_slot in slots[::PAGE_TOKENS])


@jax.jit
def _read_page(stacked: StackedEntries, row: int, first_slot: int) -> StackedEntries:
    def gather(array: Array) -> Array:
        heads, slots = jnp.arange(array.shape[1])[:, None], first_slot + jnp.arange(PAGE_TOKENS)[None]
        return get_backend().gather(array, (row, heads, slots))[None]

    return jax.tree.map(gather, stacked)


def write_pages(
    cache: Cache, capacity: int, pages: Sequence[tuple[StackedEntries, PagePlacement]]
) -> tuple[LayerCache, ...]:
    """Return the layers of `cache` with `capacity` slots and with `pages`. They share no buffer with it.

    The pages of each row must be in the order of their slots.
    """
    groups = group_layers(layer.config for layer in cache.layers)
    stacked = _allocate_entries(pages[0][0], len(cache.length), capacity + PAGE_TOKENS)
    slot_mask = np.zeros((len(cache.length), capacity), bool)
    for page, placement in pages:
        stacked = _write_page(stacked, page, placement, cache.long_rope, tuple(groups))
        slot_mask[placement.row, placement.first_slot :][: placement.token_count] = True
    layers, device_mask = list(cache.layers), jax.device_put(slot_mask)
    for entries, indices in zip(stacked, groups.values(), strict=True):
        for group_index, index in enumerate(indices):
            layers[index] = _merge_layer(layers[index], entries, group_index, device_mask)
    return tuple(layers)


@jax.jit(static_argnums=(1, 2))
def _allocate_entries(page: StackedEntries, batch_size: int, slot_count: int) -> StackedEntries:
    """The dtype is float32, since XLA's CPU backend copies a 16-bit array in order to update a part of it."""
    return jax.tree.map(
        lambda x: jnp.zeros((batch_size, x.shape[1], slot_count, x.shape[3]), jnp.float32), page
    )


@partial(jax.jit, static_argnums=4, donate_argnums=0)
def _write_page(
    stacked: StackedEntries,
    page: StackedEntries,
    placement: PagePlacement,
    long_rope: Bool[Array, "batch"],
    configs: tuple[LayerConfig, ...],
) -> StackedEntries:
    """It also writes the page's padding, which a later page overwrites or `_merge_layer` masks."""
    row, first_slot, _, position_shift = placement
    page = jax.tree.map(lambda array: array.astype(jnp.float32), page)
    moved = tuple(
        _shift_positions(config, entries, jnp.full((1, 1), position_shift), long_rope[row][None])
        for config, entries in zip(configs, page, strict=True)
    )
    return jax.tree.map(
        partial(jax.lax.dynamic_update_slice, start_indices=(row, 0, first_slot, 0)), stacked, moved
    )


def _shift_positions(
    config: LayerConfig, entries: KeyValues, shift: Int[Array, "1 1"], long_rope: Bool[Array, "1"]
) -> KeyValues:
    """Return `entries` as they would be `shift` positions later."""
    if config.rope is None:
        return entries
    name = "values" if config.is_latent else "keys"
    rope = replace(config.rope, amplitude=1.0)  # the stored vectors already have the attention factor
    (rotated,) = rope.apply([getattr(entries, name)], shift, long_rope)
    return entries._replace(**{name: rotated})


@jax.jit
def _merge_layer(
    layer: LayerCache, stacked: KeyValues, group_index: int, slot_mask: Bool[Array, "batch slots"]
) -> LayerCache:
    """The records of the newest queries and attention weights are cleared, since other tokens now follow."""
    layer, head_count = replace(layer, queries=None).grow_capacity(slot_mask.shape[1]), layer.config.kv_heads

    def merge(new: Array, old: Array) -> Array:
        heads = jax.lax.dynamic_slice_in_dim(new, group_index * head_count, head_count, axis=1)
        merged = jnp.where(slot_mask[:, None, :, None], heads[:, :, : layer.capacity].astype(old.dtype), old)
        return DeviceMesh.of(merged).shard_heads(merged)

    keys, values = map(merge, stacked, (layer.keys, layer.values))
    return replace(layer, keys=keys, values=values, attention=jnp.zeros_like(layer.attention))
