"""Start a batch from a cache that the user gives. That cache is only read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mti_jax.core.padding import pad_sequences
from mti_jax.engine.plan import Plan, find_attention_layers, find_query_counts
from mti_jax.engine.shared_prompts import select_cache_rows
from mti_jax.inputs.examples import Examples
from mti_models.cache.indexing import NO_EXPIRY, pad_axis
from mti_models.cache.model_cache import Cache
from mti_models.cache.visibility import Visibility
from mti_models.errors import MTIError
from mti_models.rebuild import recompute_queries
from mti_models.stored_tokens import read_stored_tokens, recompute_attention
from mti_models.transformer import Transformer

PerRow = Int[np.ndarray, "batch"]


def prefill_after_cache(
    model: Transformer, examples: Examples, token_counts: PerRow, capacity: int, plans: Sequence[Plan]
) -> Cache:
    """Do what `prefill_prompts` does, with the entries of `examples.cached_rows` for the first tokens."""
    assert examples.cached_rows is not None
    if any(bound.intervention.during_prompt for plan in plans for bound in plan.interventions):
        raise MTIError(
            "during_prompt=True, which Quantize.serving has too, is not allowed with a given cache, whose "
            "tokens have been read already; leave it out, or give the whole prompt and no cache"
        )
    caches, rows, cached_lengths = zip(*examples.cached_rows, strict=True)
    starts = np.minimum(cached_lengths, token_counts).astype(np.int32)
    cache = model.mesh.shard_batch(copy_cache_rows(caches[0], np.array(rows), starts, capacity))
    tokens = pad_sequences(
        [row[:count] for row, count in zip(examples.tokens, token_counts, strict=True)], capacity
    )
    cache = replace(cache, tokens=model.mesh.shard_batch(jax.device_put(tokens)))
    attention_layers = find_attention_layers(plans, len(model.blocks))
    cache = read_stored_tokens(model, cache, starts, token_counts, attention_layers)
    cache = recompute_attention(model, cache, (starts == token_counts) & (starts > 0), attention_layers)
    return model.mesh.shard_batch(recompute_queries(model, cache, find_query_counts(plans)))


def copy_cache_rows(cache: Cache, rows: PerRow, lengths: PerRow, capacity: int) -> Cache:
    """Copy the first `lengths` tokens of `rows` in `capacity` slots, without recorded queries or weights."""
    rest = select_cache_rows(cache.drop_layers(), rows)
    layers = tuple(_copy_layer_rows(layer, rows, rest.length, lengths, capacity) for layer in cache.layers)
    tokens = pad_sequences(list(np.asarray(rest.tokens)[:, :capacity]), capacity)
    return replace(rest, layers=layers, tokens=jax.device_put(tokens), length=jax.device_put(lengths))


@jax.jit(static_argnames="capacity")
def _copy_layer_rows(layer: Any, rows: Array, old_lengths: Array, lengths: Array, capacity: int) -> Any:
    def limit_until(until: Array) -> Array:
        """What is hidden from the next token stays so, if that token now has a lower ordinal."""
        old, new = (jnp.expand_dims(x, range(1, until.ndim)) for x in (old_lengths, lengths))
        until = jnp.where(until <= old, jnp.minimum(until, new), until)
        return pad_axis(until[..., :capacity], until.ndim - 1, capacity, NO_EXPIRY)

    layer = jax.tree.map(lambda array: array[rows], layer)
    layer = jax.tree.map(limit_until, Visibility.from_layer(layer)).apply_to(layer)
    if layer.config.is_recurrent:
        return layer
    keys, values = (pad_axis(array[:, :, :capacity], 2, capacity) for array in (layer.keys, layer.values))
    attention = jnp.zeros((len(rows), capacity), layer.attention.dtype)
    return replace(layer, keys=keys, values=values, attention=attention, queries=None)
