"""The arrays of our cache and of transformers', in one order and layout, and the gradients to them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mti_jax.api import functional
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache, LayerArrays
from mti_models.cache.recurrent_state import has_recurrent_layers
from mti_models.cache.transformers_reader import locate_tensors, read_transformers_layers
from mti_models.language_model import LanguageModel


def create_reference_cache(lm: LanguageModel, model: Any) -> Any:
    """Return an empty transformers cache. Without a config, it keeps the entries past a window."""
    from transformers import DynamicCache

    has_state = has_recurrent_layers(lm.config)
    return DynamicCache(config=model.config if has_state else None)


def list_arrays(layers: Sequence[Any], token_count: int) -> list[np.ndarray]:
    """Return the first row's arrays in each of our `layers`, after `token_count` tokens."""
    return [np.asarray(array) for layer in layers for array in _select_arrays(layer, token_count)]


def list_reference_arrays(cache: Any) -> list[np.ndarray]:
    """Return what `list_arrays` should, from a transformers cache."""
    return [array[0] for layer in read_transformers_layers(cache) for array in layer.arrays.values()]


def compute_gradients(lm: LanguageModel, cache: Cache, token: int) -> list[np.ndarray]:
    """Differentiate the log-probability that `token` repeats, with respect to the arrays of `cache`."""

    def compute_logprob(arrays: list[LayerArrays]) -> jax.Array:
        logits, _ = functional.step(lm, np.array([token]), cache.replace_arrays(arrays))
        return jax.nn.log_softmax(logits)[0, token]

    gradients = jax.grad(compute_logprob)(cache.get_arrays())
    return list_arrays(cache.replace_arrays(gradients).layers, int(cache.length[0]))


def compute_reference_gradients(lm: LanguageModel, model: Any, row: list[int]) -> list[np.ndarray]:
    """Return what `compute_gradients` should for the last token of `row`, after the others."""
    import torch

    cache, leaves = create_reference_cache(lm, model), []
    model.requires_grad_(False)(torch.tensor([row[:-1]]), cache=cache, logits_to_keep=1)
    locations = [location for layer in cache.layers for location in locate_tensors(layer).values()]
    for owner, key in locations:
        leaves.append(owner[key].requires_grad_())
        owner[key] = leaves[-1].clone()  # a convolution's inputs are updated in place, which a leaf can't be
    cache.update_recurrent_state = lambda state, *_: state  # it would overwrite what the backward pass reads
    logits = model(torch.tensor([row[-1:]]), cache=cache).logits
    gradients = torch.autograd.grad(logits.log_softmax(-1)[0, 0, row[-1]], leaves)
    for (owner, key), gradient in zip(locations, gradients, strict=True):
        owner[key] = gradient
    return list_reference_arrays(cache)


def _select_arrays(layer: Any, token_count: int) -> list[Any]:
    if not isinstance(layer, LayerCache):
        return [layer.state[0], layer.convolution_tail[0]]
    return [layer.keys[0, :, :token_count], layer.values[0, :, :token_count]]
