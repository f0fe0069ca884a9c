"""Convert a `Cache` to a transformers `DynamicCache`, which has one length and no mask of its own."""

from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from mti_models.errors import MTIError

if TYPE_CHECKING:
    from mti_models.cache.model_cache import Cache


def convert_to_transformers(cache: "Cache") -> Any:
    """See `Cache.to_transformers`."""
    _check_representable(cache)
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise MTIError("to_transformers needs PyTorch; run pip install torch") from error
    from transformers import DynamicCache

    converted, lengths = DynamicCache(), np.asarray(cache.length)
    converted.layers = [
        (_convert_state if layer.config.is_recurrent else _convert_entries)(layer, lengths)
        for layer in cache.layers
    ]
    return converted


def _check_representable(cache: "Cache") -> None:
    def refuse(reason: str) -> None:
        raise MTIError(f"a transformers cache can't represent this cache: {reason}")

    lengths = np.asarray(cache.length)[:, None]
    if cache.source is not None:
        refuse("it is an encoder-decoder's; convert only a decoder's")
    if cache.soft and cache.soft.position_shifts is not None and np.any(cache.soft.position_shifts):
        refuse("its images shift the positions of later tokens; convert a cache of text")
    if len(set(np.asarray(cache.long_rope))) > 1:
        refuse("its rows differ in their longrope frequencies; convert them separately")
    if lengths.max() > cache.capacity:
        refuse(f"row {lengths.argmax()} has overflowed the capacity of {cache.capacity}")
    slots = np.arange(cache.capacity)
    for index, layer in enumerate(cache.layers):
        until = np.asarray(layer.until)
        if layer.head_until is not None:
            until = np.minimum(until, np.asarray(layer.head_until).min(1))
        is_in_window = (slots < lengths) & (lengths - slots < (layer.config.window or np.inf))
        if (is_hidden := is_in_window & (until <= lengths)).any():
            row, ordinal = np.argwhere(is_hidden)[0]
            refuse(
                f"ordinal {ordinal} of row {row} is hidden or evicted in layer {index}; prefill the tokens "
                "that remain instead"
            )


def _convert_entries(layer: Any, lengths: np.ndarray) -> Any:
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    width, window = lengths.max(), layer.config.window

    def pad_left(stored: Any) -> Any:
        stored = np.asarray(stored)
        padded = np.zeros_like(stored[:, :, :width])
        for row, length in enumerate(lengths):
            padded[row, :, width - length :] = stored[row, :, :length]
        return _convert_array(padded)

    converted = DynamicSlidingWindowLayer(window) if window else DynamicLayer()
    if width:
        converted.update(pad_left(layer.keys), pad_left(layer.values))
    return converted


def _convert_state(layer: Any, lengths: np.ndarray) -> Any:
    from transformers.cache_utils import LinearAttentionLayer

    converted = LinearAttentionLayer()
    if lengths.max():
        state, tail = np.array(layer.state), np.array(layer.convolution_tail)
        state[lengths == 0], tail[lengths == 0] = 0, 0
        # transformers stores (channels, taps), with one older tap that is never read.
        converted.update_conv_state(_convert_array(np.pad(tail.swapaxes(1, 2), [(0, 0), (0, 0), (1, 0)])))
        converted.update_recurrent_state(_convert_array(state))
        converted.cumulative_length_linear.fill_(int(lengths.max()))
    return converted


def _convert_array(array: np.ndarray) -> Any:
    import torch

    if array.dtype == ml_dtypes.bfloat16:  # which `from_numpy` rejects
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
