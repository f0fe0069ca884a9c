"""Validate the array arguments of the functional API, whose values may be traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from mti_jax.core.spec import validate_number
from mti_models.cache.model_cache import Cache
from mti_models.encoding import attach_source, encode_source
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.prefill import create_cache

Tokens = Int[ArrayLike, "batch tokens"]
PerRow = Int[ArrayLike, "batch"]


def create_initial_cache(
    lm: LanguageModel, planned_lengths: Array, source: Any, source_lengths: Any
) -> Cache:
    lm.require("a cache", "decoder", "encoder-decoder")
    cache = create_cache(lm.model, planned_lengths)
    if source is None and lm.config.encoder:
        raise MTIError(f"{lm.name} is an encoder-decoder; give its encoder's tokens as source=")
    if source is None:
        return cache
    lm.require("source=", "encoder-decoder")
    source, source_lengths = validate_tokens(lm, source, source_lengths)
    if len(source) != len(planned_lengths):
        raise MTIError(f"source has {len(source)} rows, but tokens have {len(planned_lengths)}")
    return attach_source(lm.model, cache, encode_source(lm.model, source, source_lengths))


def validate_tokens(lm: LanguageModel, tokens: Any, lengths: Any) -> tuple[Array, Array]:
    try:
        tokens = jnp.asarray(tokens)
    except (TypeError, ValueError) as error:
        raise MTIError(
            "tokens must be a rectangle of ids; pad the rows on the right, and give lengths"
        ) from error
    if tokens.ndim != 2 or tokens.shape[1] > lm.config.context:
        raise MTIError(f"tokens have the shape {tokens.shape}; use (batch, at most {lm.config.context})")
    batch_size, width = tokens.shape
    lengths = validate_row_counts("lengths", width if lengths is None else lengths, batch_size, 0, width)
    if not any(isinstance(x, jax.core.Tracer) for x in (tokens, lengths)) and tokens.size:
        lm.check_tokens(np.asarray(tokens)[np.arange(width) < np.asarray(lengths)[:, None]], "tokens")
    return tokens.astype(jnp.int32), lengths


def validate_row_counts(parameter_name: str, counts: Any, batch_size: int, low: int, high: int) -> Array:
    if (counts := jnp.asarray(counts)).shape not in ((), (batch_size,)):
        raise MTIError(f"{parameter_name} has the shape {counts.shape}; use a scalar or ({batch_size},)")
    if not isinstance(counts, jax.core.Tracer):
        for count in np.ravel(counts):
            validate_number(parameter_name, count, int, low, high)
    return jnp.broadcast_to(counts.astype(jnp.int32), batch_size)


def find_overflowing_rows(
    lm: LanguageModel, cache: Cache, new_lengths: Array, capacity: int
) -> Bool[Array, "batch"]:
    """Return which rows of `cache` can't grow to `new_lengths`. Unless that is traced, raise if any can't."""
    config = lm.config
    limit = jnp.minimum(
        capacity, jnp.where(cache.long_rope, config.context, config.rope_switch or config.context)
    )
    overflow_mask = new_lengths > limit
    if not isinstance(overflow_mask, jax.core.Tracer) and overflow_mask.any():
        row = overflow_mask.argmax()
        raise MTIError(
            f"row {row} is full at {limit[row]} tokens; the limits are the cache's capacity ({capacity}), "
            f"the context ({config.context}) and any longrope switch"
        )
    return overflow_mask
