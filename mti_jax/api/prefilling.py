"""The functional calls that read many tokens into a cache in one pass."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float

from mti_jax.api.token_arrays import (
    PerRow,
    Tokens,
    create_initial_cache,
    find_overflowing_rows,
    validate_tokens,
)
from mti_jax.core.padding import round_up_length
from mti_jax.core.spec import validate_number
from mti_jax.engine.release import REDUCE_ROW_COUNT, guard_memory
from mti_jax.inputs.embedding_overrides import build_input_overrides
from mti_jax.inputs.image_tokens import insert_image_tokens, resolve_pictures
from mti_models.cache.indexing import select_rows
from mti_models.cache.input_overrides import InputOverrides
from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.control_flow import contains_tracer
from mti_models.prefill import extend_cache


@guard_memory(REDUCE_ROW_COUNT)
def prefill(
    lm: LanguageModel,
    tokens: Tokens,
    lengths: PerRow | None = None,
    *,
    capacity: int,
    embeddings: Float[ArrayLike, "batch tokens hidden"] | None = None,
    images: Any = None,
    source: Tokens | None = None,
    source_lengths: PerRow | None = None,
) -> Cache:
    """Run prompts into a new cache. Omit each prompt's last token, which `step` or `advance` feeds.

    Args:
        lm: A decoder or an encoder-decoder.
        tokens: Token ids, padded on the right.
        lengths: Each row's token count, without padding. By default, the width of `tokens`.
        capacity: The number of slots in the cache, at least the width of `tokens`.
        embeddings: Input vectors that replace the embeddings of `tokens`.
        images: As in `generate`; float arrays are differentiable. `tokens` must not be traced, and must
            contain each image's `Picture.tokens`.
        source: The encoder's token ids, padded on the right. `tokens` are then the decoder's.
        source_lengths: Each row's token count in `source`.

    Returns:
        A `Cache` with one entry per token in each layer.

    Raises:
        MTIError: If a shape, length or token id is invalid, `capacity` is too small, both `embeddings` and
            `images` are passed, or `source` doesn't match the kind of model.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450, 1364], [464, 20013, 0]], [3, 2], capacity=8)
        >>> cache.length.tolist()
        [3, 2]
        >>> cache.layers[0].keys.shape
        (2, 12, 8, 64)
    """
    if images is not None and embeddings is not None:
        raise MTIError("embeddings and images were both passed; pass at most one")
    overrides = None if images is None else _build_image_overrides(lm, tokens, lengths, images)
    tokens, lengths = validate_tokens(lm, tokens, lengths)
    capacity = validate_number("capacity", capacity, int, low=max(1, tokens.shape[1]))
    if embeddings is not None:
        if (shape := jnp.shape(embeddings)) != (expected := (*tokens.shape, lm.config.hidden_size)):
            raise MTIError(f"embeddings have the shape {shape}, but these tokens need {expected}")
        token_mask = jnp.arange(tokens.shape[1] + 1)[None] < lengths[:, None]
        vectors = jnp.pad(jnp.asarray(embeddings, jnp.float32), [(0, 0), (0, 1), (0, 0)])
        overrides = InputOverrides(token_mask, vectors[:, :, None])
    cache = replace(create_initial_cache(lm, lengths + 1, source, source_lengths), soft=overrides)
    if not tokens.shape[1]:
        return cache.grow_capacity(capacity)
    return extend_cache(lm.model, cache, tokens, lengths, capacity, record_attention=range(lm.n_layers))


@guard_memory(REDUCE_ROW_COUNT)
def extend(
    lm: LanguageModel,
    cache: Cache,
    tokens: Tokens,
    lengths: PerRow | None = None,
    *,
    capacity: int | None = None,
) -> Cache:
    """Run more tokens into a copy of a cache, in one pass without attacks or defenses.

    Args:
        lm: The model that built `cache`.
        cache: The cache to extend. It isn't modified.
        tokens: Token ids for each row of `cache`, padded on the right.
        lengths: Each row's token count, without padding; 0 skips the row. By default, the width of `tokens`.
        capacity: The number of slots in the result, at least that of `cache`. By default it grows if the
            tokens don't fit, except under `jit`.

    Returns:
        A `Cache` with the entries of `tokens` appended.

    Raises:
        MTIError: If `cache` is another model's, a shape, length or token id is invalid, or a row would pass
            `capacity`, the context length or a longrope switch. Under `jit`, such a row gets NaN instead.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450, 1364], [464, 20013, 0]], [3, 2], capacity=8)
        >>> mti.extend(lm, cache, [[262, 2493, 379], [2067, 0, 0]], [3, 1]).length.tolist()
        [6, 3]
    """
    lm.check_cache(cache)
    tokens, lengths = validate_tokens(lm, tokens, lengths)
    if len(tokens) != len(cache.length):
        raise MTIError(f"tokens have {len(tokens)} rows, but cache has {len(cache.length)}")
    new_lengths = cache.length + lengths
    if capacity is None:
        required = 0 if contains_tracer(new_lengths) else int(new_lengths.max())
        capacity = cache.capacity if required <= cache.capacity else round_up_length(required + 1)
    capacity = validate_number("capacity", capacity, int, low=cache.capacity)
    overflow_mask = find_overflowing_rows(lm, cache, new_lengths, capacity)
    if not tokens.shape[1]:
        return cache.grow_capacity(capacity)
    cache = extend_cache(lm.model, cache, tokens, lengths, capacity, record_attention=range(lm.n_layers))
    if not contains_tracer(overflow_mask):
        return cache
    arrays = cache.get_arrays()
    return cache.replace_arrays(
        select_rows(overflow_mask, jax.tree.map(lambda array: jnp.full_like(array, jnp.nan), arrays), arrays)
    )


def _build_image_overrides(
    lm: LanguageModel, tokens: Any, lengths: Any, images: Any
) -> InputOverrides | None:
    if any(isinstance(value, jax.core.Tracer) for value in (tokens, lengths)):
        raise MTIError("with images=, tokens and lengths can't be traced; close over them")
    with jax.ensure_compile_time_eval():
        tokens, lengths = jax.device_get(validate_tokens(lm, tokens, lengths))
    rows = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    if len(pictures := resolve_pictures(lm, images, len(rows))) != len(rows):
        raise MTIError(
            f"there are {len(pictures)} images for one row; list a row's images as [[first, second]]"
        )
    row_inputs = [
        insert_image_tokens(lm, row, row_pictures, f"row {index}")
        for index, (row, row_pictures) in enumerate(zip(rows, pictures, strict=True))
    ]
    if [inputs.tokens for inputs in row_inputs] != rows:
        raise MTIError(
            "each row must hold its images' tokens in full, as Picture.of(lm, image).tokens has them"
        )
    return build_input_overrides(lm.config, [inputs.override_map for inputs in row_inputs])
