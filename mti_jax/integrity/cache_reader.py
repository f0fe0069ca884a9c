"""Read either kind of cache by row and layer. Only our `Cache` imports JAX."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from mti_jax.core.errors import translate_errors
from mti_jax.integrity.stored_layers import StoredLayer, count_rows, select_row
from mti_models.cache.transformers_reader import TransformersLayer, read_transformers_layers
from mti_models.errors import MTIError


def read_stored_rows(
    cache: Any, tokens: Sequence[np.ndarray], lengths: Sequence[int]
) -> list[list[StoredLayer]]:
    """Return each row's layers. In a transformers cache, rows of `lengths` are left-padded to the longest."""
    # A cache's class is imported already, so looking it up here imports neither JAX nor PyTorch.
    if _is_instance(cache, "mti_models.cache.model_cache"):
        from mti_jax.integrity.native_cache import read_native_rows

        with translate_errors("can't read cache; it must not be traced or deleted", TypeError, RuntimeError):
            return read_native_rows(cache, tokens)
    if not _is_instance(cache, "transformers.cache_utils"):
        raise MTIError(f"cache is a {type(cache).__name__}; give an mti.Cache or a transformers cache")
    with translate_errors("can't read the tensors of cache", TypeError, AttributeError):
        layers = read_transformers_layers(cache)
    row_count = count_rows(layer.arrays for layer in layers)
    padding_counts = max(lengths, default=0) - np.array(lengths, int)
    return [
        [_read_transformers_layer(layer, row, padding_count) for layer in layers]
        for row, padding_count in enumerate((padding_counts.tolist() + [0] * row_count)[:row_count])
    ]


def _is_instance(cache: Any, module_name: str) -> bool:
    return isinstance(cache, getattr(sys.modules.get(module_name), "Cache", ()))


def _read_transformers_layer(layer: TransformersLayer, row: int, padding_count: int) -> StoredLayer:
    arrays = select_row(layer.arrays, row)
    length = max(0, layer.column_count - padding_count) if arrays else 0
    stored = StoredLayer.from_arrays(arrays, length, layer.window)
    if "keys" in layer.arrays:
        stored.start = layer.first_column - padding_count
        if layer.first_column < 0:  # more entries than tokens
            stored.start, stored.entries = length, {}
        stored.discard_inconsistent_entries()
    return stored
