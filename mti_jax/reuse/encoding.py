"""Tokenize chunks, their prefixes, and the text between them."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from mti_jax.inputs.cached_prompts import read_cached_tokens
from mti_jax.inputs.embedding_overrides import OverrideMap
from mti_jax.inputs.segments import Segment, encode_segments
from mti_jax.inputs.tokenization import encode_prompt
from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel


@dataclass(frozen=True, eq=False)
class _Embeddings:
    """An `EmbeddingSource` whose vectors may be traced."""

    tokens: tuple[int, ...]
    places: np.ndarray
    vectors: Float[ArrayLike, "tokens 1 hidden"]
    cells: None = None


def get_bos_tokens(lm: LanguageModel) -> tuple[int, ...]:
    """Return the tokens that the tokenizer adds before a text."""
    return tuple(encode_segments(lm, [Segment("")]).tokens)


def encode_continuation(
    lm: LanguageModel, text: Any, input_name: str, markup: bool = False, allow_empty: bool = False
) -> list[int]:
    """Return the ids of a string or a list of ids that follows other tokens, and so gets no BOS."""
    if isinstance(text, str):
        tokens = encode_segments(lm, [Segment(text, markup=markup)], is_continuation=True).tokens
    elif isinstance(text, np.ndarray | jax.Array) and text.ndim == 1:
        tokens = text.tolist()
    elif isinstance(text, list | tuple) and all(np.isscalar(token) for token in text):
        tokens = list(text)
    else:
        raise MTIError(f"{input_name} is {text!r:.80}; use a string or a list of token ids")
    if tokens:
        lm.check_tokens(tokens, input_name)
    elif not allow_empty:
        raise MTIError(f"{input_name} is empty; it needs at least one token")
    return tokens


def encode_prefix(lm: LanguageModel, prefix: Any, bos_tokens: tuple[int, ...]) -> list[int]:
    """Tokenize a string as a prompt, and keep ids as they are. None and "" give `bos_tokens`."""
    if prefix is None or isinstance(prefix, str):
        return encode_prompt(lm, prefix, False, "prefix").tokens if prefix else list(bos_tokens)
    return encode_continuation(lm, prefix, "prefix", allow_empty=True)


def encode_chunk_prefix(
    lm: LanguageModel, prefix: Any, bos_tokens: tuple[int, ...]
) -> tuple[list[int], OverrideMap]:
    """As `encode_prefix`, but also for a cache, and for embeddings, which follow `bos_tokens`."""
    if isinstance(prefix, Cache):
        if len(rows := read_cached_tokens(lm, prefix)) != 1:
            raise MTIError(f"prefix is a cache of {len(rows)} rows; use a cache of 1")
        return rows[0], OverrideMap()
    if isinstance(prefix, np.ndarray | jax.Array) and prefix.dtype.kind not in "iu":
        if prefix.ndim != 2 or not len(prefix):
            raise MTIError(f"prefix has the shape {prefix.shape}; use (tokens, {lm.config.hidden_size})")
        prefix = _Embeddings((0,) * len(prefix), np.arange(len(prefix)), prefix[:, None].astype(np.float32))
    if not hasattr(prefix, "vectors"):
        return encode_prefix(lm, prefix, bos_tokens), OverrideMap()
    if (size := prefix.vectors.shape[-1]) != lm.config.hidden_size:
        raise MTIError(f"prefix has embeddings of size {size}, but {lm.name} needs {lm.config.hidden_size}")
    return [*bos_tokens, *prefix.tokens], OverrideMap().insert_source(len(bos_tokens), prefix)
