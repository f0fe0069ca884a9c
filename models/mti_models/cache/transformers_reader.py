"""Read a transformers cache as NumPy arrays in our layout, without a model.

A transformers cache has one column for each input position of a padded batch, whether or not it is padding.
"""

from itertools import compress
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Bool, Float

from mti_models.errors import MTIError


class TransformersLayer(NamedTuple):
    """One layer of a transformers cache."""

    # Named as in `Cache.get_arrays`, in the stored dtype; empty before the first token. They may be views.
    arrays: dict[str, Float[np.ndarray, "batch ..."]]
    column_count: int  # of all tokens so far, including padding and dropped entries
    window: int | None = None  # of a sliding layer

    @property
    def first_column(self) -> int:
        """The column of the first entry in "keys" and "values". A sliding layer has dropped earlier ones."""
        return self.column_count - self.arrays["keys"].shape[2] if "keys" in self.arrays else 0


class TokenColumns(NamedTuple):
    """Which columns of a transformers cache hold which tokens."""

    tokens: list[list[int]]  # each row's cached tokens, without padding
    mask: Bool[np.ndarray, "batch columns"]  # false for padding
    next_tokens: list[int]  # each row's last token if that isn't cached, or else empty


def read_transformers_layers(cache: Any) -> list[TransformersLayer]:
    """Return the layers of a dynamic, static or encoder-decoder cache. CPU tensors aren't copied."""
    from transformers import Cache, EncoderDecoderCache

    if not isinstance(cache, Cache):
        raise MTIError(f"cache is a {type(cache).__name__}; give a transformers cache, such as DynamicCache")
    if not isinstance(cache, EncoderDecoderCache):
        return [_read_layer(index, layer) for index, layer in enumerate(cache.layers)]
    layers = read_transformers_layers(cache.self_attention_cache)
    for layer, cross in zip(layers, read_transformers_layers(cache.cross_attention_cache), strict=False):
        layer.arrays.update({f"cross_{name}": array for name, array in cross.arrays.items()})
    return layers


def locate_tensors(layer: Any) -> dict[str, tuple[dict, Any]]:
    """Return the dictionary and the key of each tensor of a transformers layer, by our name for it."""
    if hasattr(layer, "recurrent_states"):
        return {"state": (layer.recurrent_states, 0), "convolution_tail": (layer.conv_states, 0)}
    return {name: (vars(layer), name) for name in ("keys", "values")}  # also in a latent layer


def _read_layer(index: int, layer: Any) -> TransformersLayer:
    from transformers import cache_utils

    sliding_types = cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer
    other_types = cache_utils.DynamicLayer, cache_utils.StaticLayer, cache_utils.LinearAttentionLayer
    # A subclass, such as a quantized layer, keeps its entries in other attributes.
    if type(layer) not in (*sliding_types, *other_types) or getattr(layer, "number_of_states", 1) != 1:
        raise MTIError(
            f"layer {index} of cache is a {type(layer).__name__}; use the full, sliding or linear attention "
            "layers of DynamicCache or StaticCache"
        )
    window = layer.get_max_length() if type(layer) in sliding_types else None
    column_count = int(layer.get_seq_length())
    if not (layer.has_previous_state[0] if hasattr(layer, "recurrent_states") else column_count):
        return TransformersLayer({}, 0, window)
    arrays = {name: _convert_tensor(owner[key]) for name, (owner, key) in locate_tensors(layer).items()}
    if "state" in arrays:
        # transformers stores (channels, taps), with one older tap that is never read.
        tail = arrays["convolution_tail"][:, :, 1 - layer.conv_kernel_size[0] :].swapaxes(1, 2)
        return TransformersLayer(arrays | {"convolution_tail": tail}, column_count)
    if isinstance(layer, cache_utils.StaticLayer):
        arrays = {name: array[:, :, :column_count] for name, array in arrays.items()}
    return TransformersLayer(arrays, column_count, window)


def _convert_tensor(tensor: Any) -> np.ndarray:
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # which `numpy()` rejects
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def read_integer_rows(parameter_name: str, rows: Any) -> list[list[int]]:
    """Return a tensor, an array or nested lists as a list for each row. A flat sequence is one row."""
    try:
        items = [item.tolist() if hasattr(item, "tolist") else item for item in rows]
        lists = [list(row) for row in items] if items and np.ndim(items[0]) else [items]
        if all(np.ndim(row) == 1 and (not row or np.asarray(row).dtype.kind in "iub") for row in lists):
            return [list(map(int, row)) for row in lists]
    except (TypeError, ValueError):
        pass
    raise MTIError(f"{parameter_name}={rows!r:.80} is not allowed; give a list of integers for each row")


def locate_tokens(tokens: Any, column_count: int, attention_mask: Any = None) -> TokenColumns:
    """Match `tokens` to the columns of a cache.

    Args:
        tokens: A row of ids for each row of the cache, all with their padding or all without. Each may end
            with one token that isn't cached, as the sequences that `generate` returns do.
        column_count: That of the cache's layers.
        attention_mask: Zero for padding. Columns beyond its width are tokens, as in `generate`.
    """
    rows = read_integer_rows("tokens", tokens)
    mask = np.ones((len(rows), column_count), bool)
    if attention_mask is not None:
        mask_rows = read_integer_rows("attention_mask", attention_mask)
        widths = sorted(set(map(len, mask_rows)))
        if len(mask_rows) != len(rows) or len(widths) != 1 or widths[0] > column_count + 1:
            raise MTIError(
                f"attention_mask has {len(mask_rows)} rows of the widths {widths}; give {len(rows)} rows, as "
                f"in tokens, of one width up to {column_count + 1}"
            )
        mask[:, : widths[0]] = np.array(mask_rows, bool)[:, :column_count]
    lengths, counts = np.array([len(row) for row in rows]), mask.sum(1)
    if set(lengths - column_count) in ({0}, {1}):
        cached = [list(compress(row, is_token)) for row, is_token in zip(rows, mask, strict=True)]
        return TokenColumns(cached, mask, [token for row in rows for token in row[column_count:]])
    if set(lengths - counts) in ({0}, {1}):
        pairs = list(zip(rows, counts, strict=True))
        next_tokens = [token for row, count in pairs for token in row[count:]]
        return TokenColumns([row[:count] for row, count in pairs], mask, next_tokens)
    raise MTIError(
        f"tokens have the lengths {lengths.tolist()!r:.80}, but the cache holds {counts.tolist()!r:.80}; "
        "give each row's cached tokens, or one more as generate returns them, and attention_mask= for a "
        "padded batch"
    )
