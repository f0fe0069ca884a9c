"""Read our `Cache`, which stores more than keys and values.

Each additional array is encoded so that its default is zero, and is left out of a digest where it is all
zero. So a plain cache has the digests of its transformers counterpart. `LayerCache.attention` isn't sealed:
it records the last pass, and the model never reads it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mti_jax.integrity.digests import Arrays
from mti_jax.integrity.stored_layers import TOKEN_DIFFERENCE, StoredLayer, count_rows, drop_zeros, select_row
from mti_models.cache.indexing import NO_EXPIRY
from mti_models.cache.model_cache import Cache, get_layer_arrays


class _NativeLayer(NamedTuple):
    """All rows of one layer of our `Cache`."""

    config: Any
    arrays: Arrays
    masks: Arrays  # of the shape (batch, heads, slots): the expiries XOR `NO_EXPIRY`


def read_native_rows(cache: Cache, tokens: Sequence[np.ndarray]) -> list[list[StoredLayer]]:
    layers, lengths = list(map(_read_native_layer, cache.layers)), np.asarray(cache.length).tolist()
    row_count = count_rows(layer.arrays for layer in layers)
    rows = [
        [_select_native_row(layer, row, max(0, length)) for layer in layers]
        for row, length in enumerate((lengths + [0] * row_count)[:row_count])
    ]
    for row, stored_layers in enumerate(rows):
        _add_inputs(stored_layers[0], cache, row, tokens[row] if row < len(tokens) else np.zeros(0, np.int64))
    return rows


def _read_native_layer(layer: Any) -> _NativeLayer:
    layer = layer if layer.shared_prefix is None else layer.unshare_prefix()
    arrays: dict[str, Any] = get_layer_arrays(layer)
    if layer.queries is not None:
        arrays |= {f"query_{name}": getattr(layer.queries, name) for name in ("vectors", "ordinals", "sinks")}
    if layer.cross is not None:
        arrays |= {f"cross_{name}": mask for name, mask in _read_masks(layer.cross).items()}
    return _NativeLayer(layer.config, _convert_arrays(arrays), _read_masks(layer))


def _read_masks(layer: Any) -> Arrays:
    masks = {}
    for name, mask in (("until", layer.until), ("head_until", layer.head_until)):
        if mask is not None and np.count_nonzero(bits := np.asarray(mask) ^ NO_EXPIRY):
            masks[name] = bits if bits.ndim == 3 else bits[:, None]
    return masks


def _select_native_row(layer: _NativeLayer, row: int, length: int) -> StoredLayer:
    stored = StoredLayer.from_arrays(select_row(layer.arrays, row), length, layer.config.window)
    if not layer.config.is_recurrent:
        stored.entries = stored.slice_entries(0, length)
        stored.discard_inconsistent_entries()
    if layer.masks:
        _annotate_layer(stored, select_row(layer.masks, row))
    return stored


def _add_inputs(first_layer: StoredLayer, cache: Cache, row: int, tokens: np.ndarray) -> None:
    """Add what entries are recomputed from. It belongs to no layer, so it is sealed with the first."""
    recorded = np.asarray(cache.tokens)[row : row + 1, : min(first_layer.length, len(tokens))]
    tables = {TOKEN_DIFFERENCE: recorded ^ tokens[: recorded.shape[1]]}
    if cache.soft is not None:
        for name, table in select_row(_convert_arrays(cache.soft._asdict()), row).items():
            # Positions beyond the table repeat its last item.
            positions = np.arange(max(len(table), first_layer.length + 1))
            tables[f"soft_{name}"] = table.take(positions, axis=0, mode="clip")[None]
    _annotate_layer(first_layer, tables)
    long_rope = drop_zeros({"long_rope": np.asarray(cache.long_rope)[row : row + 1]})
    first_layer.state = {**first_layer.state, **long_rope}
    if cache.source is not None:
        source = {f"source_{name}": array for name, array in cache.source._asdict().items()}
        first_layer.cross = {**first_layer.cross, **select_row(_convert_arrays(source), row)}


def _annotate_layer(stored: StoredLayer, tables: Arrays) -> None:
    """Add tables by position. Their items beyond `stored.length` act on later tokens, so they are state."""
    if tables := drop_zeros(tables):
        stored.annotations = {**stored.annotations, **tables}
        pending = drop_zeros({name: table[:, stored.length :] for name, table in tables.items()})
        stored.state = {**stored.state, **pending}


def _convert_arrays(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}
