"""Convert a transformers cache to a `Cache`, which has no padding and keeps the entries past a window."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from mti_models.cache.model_cache import Cache, get_layer_arrays, replace_layer_arrays
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON, has_recurrent_layers
from mti_models.cache.transformers_reader import (
    TokenColumns,
    TransformersLayer,
    locate_tokens,
    read_integer_rows,
    read_transformers_layers,
)
from mti_models.config import LayerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.prefill import create_cache, get_empty_states
from mti_models.stored_tokens import read_stored_tokens, recompute_attention

_CAPACITY_UNIT = 32  # also the least number of free slots
_MAX_LAYOUT_ERROR = 0.02  # squared and relative; bfloat16's rounding gives about 1e-4


class _Layout(NamedTuple):
    """Where the tokens are in a padded batch, and how their positions were counted."""

    columns: TokenColumns
    counts_padding: bool = False  # as in a forward pass without `position_ids`, unlike in `generate`


def convert_from_transformers(lm: LanguageModel, source: Any, tokens: Any, attention_mask: Any) -> Cache:
    """See `Cache.from_transformers`."""
    if not isinstance(lm, LanguageModel):
        raise MTIError(f"the first argument is a {type(lm).__name__}; give the model that mti.load returns")
    lm.require("Cache.from_transformers", "decoder")
    layers, rows = read_transformers_layers(source), read_integer_rows("tokens", tokens)
    _check_layers(lm, layers, len(rows))
    column_count = layers[0].column_count
    masks = [attention_mask] if attention_mask is not None else _list_masks(lm, rows, column_count)
    candidates = [locate_tokens(rows, column_count, mask) for mask in masks]
    empty = _create_empty_cache(lm, candidates[0])
    layout = _select_layout(lm, empty, layers, candidates)
    mask = layout.columns.mask
    if has_recurrent_layers(lm.config) and (np.diff(mask.astype(int)) < 0).any():
        raise MTIError(f"cache has padding after a token, and {NO_ENTRIES_REASON}; pad the batch on the left")

    lengths = mask.sum(1, dtype=np.int32)
    dropped_counts = mask[:, : max(layer.first_column for layer in layers)].sum(1)
    cache = read_stored_tokens(lm.model, empty, np.zeros_like(lengths), dropped_counts)
    converted_layers = tuple(
        _fill_layer(*pair, layout, cache.long_rope) for pair in zip(cache.layers, layers, strict=True)
    )
    cache = lm.model.mesh.shard_batch(replace(cache, layers=converted_layers, length=jax.device_put(lengths)))
    if layout.columns.next_tokens:
        return read_stored_tokens(lm.model, cache, lengths, lengths + 1, range(lm.n_layers))
    return recompute_attention(lm.model, cache, lengths > 0, range(lm.n_layers))


def _check_layers(lm: LanguageModel, layers: Sequence[TransformersLayer], row_count: int) -> None:
    if not any(layer.column_count for layer in layers):
        raise MTIError("cache is empty; give one that the model has read tokens into")
    if len(layers) != lm.n_layers:
        raise MTIError(f"cache has {len(layers)} layers, but {lm.name} has {lm.n_layers}")
    if len(counts := {layer.column_count for layer in layers}) > 1:
        raise MTIError(f"the layers of cache hold {sorted(counts)} tokens; all must hold the same number")
    states = get_empty_states(lm.model)
    for index, (layer, config) in enumerate(zip(layers, lm.config.layers, strict=True)):
        shapes = {name: array.shape for name, array in layer.arrays.items()}
        entry_count = min(layer.column_count, layer.column_count - layer.first_column)
        expected = {
            name: (row_count, *(size or entry_count for size in array.shape[1:]))
            for name, array in get_layer_arrays(states[config]).items()
        }
        if shapes != expected:
            raise MTIError(
                f"layer {index} of cache has the shapes {shapes}, but {lm.name} needs {expected} for the "
                f"{row_count} rows of tokens"
            )


def _list_masks(lm: LanguageModel, rows: list[list[int]], column_count: int) -> list[Any]:
    """Return the attention masks that `rows` allow. Only rows of different lengths were padded."""
    lengths = np.array([len(row) for row in rows])
    if len(set(lengths)) > 1:
        right_padded = np.arange(column_count) < lengths[:, None] - (lengths.max() > column_count)
        return [right_padded[:, ::-1], right_padded]
    padding_ids = {*lm.eos_ids, getattr(lm.tokenizer, "pad_token_id", None)}
    if lengths[0] and any(len({row[end] in padding_ids for row in rows}) > 1 for end in (0, -1)):
        raise MTIError("some rows of tokens start or end with padding; give the batch's attention_mask=")
    return [None]


def _create_empty_cache(lm: LanguageModel, columns: TokenColumns) -> Cache:
    """Return a cache that has the tokens, and none of their entries yet."""
    rows = [row + columns.next_tokens[index : index + 1] for index, row in enumerate(columns.tokens)]
    lm.check_tokens(np.array([token for row in rows for token in row], np.int64), "tokens")
    if lm.config.vision and any(lm.config.vision.token in row for row in rows):
        raise MTIError("tokens has an image, whose vectors the cache lacks; use mti.prefill with images=")
    cached_length, length = max(map(len, columns.tokens)), max(map(len, rows))
    switch = lm.config.rope_switch or lm.config.context
    if length > (limit := switch if cached_length <= switch else lm.config.context):
        raise MTIError(f"tokens has a row of {length}, past the context or the longrope switch at {limit}")
    capacity = (-(-length // _CAPACITY_UNIT) + 1) * _CAPACITY_UNIT
    tokens = np.array([row + [0] * (capacity - len(row)) for row in rows], np.int32)
    # transformers selects the longrope frequencies for the whole batch.
    cache = create_cache(lm.model, np.full(len(rows), cached_length)).grow_capacity(capacity)
    return replace(cache, tokens=jax.device_put(tokens))


def _select_layout(
    lm: LanguageModel, empty: Cache, layers: Sequence[TransformersLayer], candidates: list[TokenColumns]
) -> _Layout:
    """Return the layout in which the first attention layer is closest to a fresh read of the tokens."""
    layouts = [_Layout(columns) for columns in candidates]
    shifted = [columns for columns in candidates if (np.diff(columns.mask.astype(int)) > 0).any()]
    if not shifted:
        return layouts[0]
    index = next(index for index, config in enumerate(lm.config.layers) if not config.is_recurrent)
    if not lm.config.learned_positions:
        layouts += [_Layout(columns, counts_padding=True) for columns in shifted]
    lengths, layer = candidates[0].mask.sum(1), layers[index]
    lower_layers = replace(empty, layers=empty.layers[: index + 1])
    fresh = read_stored_tokens(lm.model, lower_layers, np.zeros_like(lengths), lengths).layers[index]

    def compute_errors(layout: _Layout) -> np.ndarray:
        """Return an error for each padded row. One whose entries were all dropped gives no evidence."""
        mask, converted = layout.columns.mask, _fill_layer(fresh, layer, layout, empty.long_rope)
        expected, actual = (
            np.concatenate([x.keys, x.values], 3, dtype=np.float64) for x in (fresh, converted)
        )
        is_stored = _find_stored_slots(mask, layer.first_column, empty.capacity)[:, None, :, None]
        error, norm = (np.square(x).sum((1, 2, 3), where=is_stored) for x in (actual - expected, expected))
        errors = np.divide(error, norm, out=np.full_like(norm, _MAX_LAYOUT_ERROR), where=norm > 0)
        return np.nan_to_num(errors, nan=np.inf)[~mask.all(1)]

    errors, layout = min(((compute_errors(x), x) for x in layouts), key=lambda pair: pair[0].mean())
    if errors.max() > _MAX_LAYOUT_ERROR and (len(candidates) > 1 or lm.config.learned_positions):
        raise MTIError(
            f"the padded rows of cache don't match tokens in layer {index}; give attention_mask=, and with "
            "learned positions and left padding, fill the cache with generate or with position_ids"
        )
    return layout


def _find_stored_slots(mask: np.ndarray, first_column: int, capacity: int) -> Bool[np.ndarray, "batch slots"]:
    slots = np.arange(capacity)
    return (slots >= mask[:, :first_column].sum(1)[:, None]) & (slots < mask.sum(1)[:, None])


def _fill_layer(layer: Any, source: TransformersLayer, layout: _Layout, long_rope: jax.Array) -> Any:
    """Return `layer` with the arrays of `source`. It keeps its own entries where `source` has none."""
    if layer.config.is_recurrent:
        return replace_layer_arrays({name: np.array(x) for name, x in source.arrays.items()}, layer)
    mask, entries = layout.columns.mask, source.arrays
    if layout.counts_padding:
        shifts = np.cumsum(~mask, 1, np.int32)[:, source.first_column :]
        entries = _shift_positions(layer.config, entries, -shifts, long_rope)
    is_stored = _find_stored_slots(mask, source.first_column, layer.capacity)
    arrays = {name: np.array(array) for name, array in get_layer_arrays(layer).items()}
    for name, array in arrays.items():
        array.swapaxes(1, 2)[is_stored] = entries[name].swapaxes(1, 2)[mask[:, source.first_column :]]
    return replace_layer_arrays(arrays, layer)


def _shift_positions(config: LayerConfig, entries: dict, shifts: np.ndarray, long_rope: jax.Array) -> dict:
    if config.rope is None:
        return entries
    name, rope = "values" if config.is_latent else "keys", replace(config.rope, amplitude=1.0)
    (rotated,) = rope.apply(
        [jax.device_put(entries[name].astype(np.float32))], jax.device_put(shifts), long_rope
    )
    return entries | {name: np.asarray(rotated)}
