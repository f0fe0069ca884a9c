"""Inputs that follow the tokens of a cache that the user gives."""

from dataclasses import replace
from itertools import dropwhile
from typing import Any

import numpy as np

from mti_jax.inputs.examples import CachedRow, Examples, TokenLists, count_common_prefix
from mti_jax.inputs.segments import Segment, encode_segments
from mti_jax.inputs.tokenization import Texts, encode_prompts, encode_scored_texts, normalize_examples
from mti_models.cache.model_cache import Cache
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON, has_recurrent_layers
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel


def read_cached_tokens(lm: LanguageModel, cache: Any) -> TokenLists:
    """Validate a call's `cache=`, and return each row's tokens."""
    lm.require("cache=", "decoder")
    lm.check_cache(cache)
    lengths = np.asarray(cache.length)
    if lengths.max() > cache.capacity:
        raise MTIError(f"row {lengths.argmax()} of cache has overflowed its capacity of {cache.capacity}")
    rows = [row[:length] for row, length in zip(np.asarray(cache.tokens), lengths, strict=True)]
    lm.check_tokens(np.concatenate(rows), "cache")
    return [row.tolist() for row in rows]


def encode_cached_prompts(lm: LanguageModel, cache: Any, prompts: Texts, chat: bool, images: Any) -> Examples:
    """`encode_prompts`, after the tokens of `cache`."""
    rows = _pair_with_cache(lm, cache, images, _list_inputs(prompts, "prompt"))
    whole_prompts = []
    for index, (cached, prompt) in enumerate(rows):
        if _is_continuation(prompt, chat):
            tokens = _encode_continuation(lm, cached, prompt)
            _check_not_repeated(lm, cached, tokens, f"prompt {index}")
            prompt = cached + tokens
        whole_prompts.append(prompt)
    return attach_cache(lm, encode_prompts(lm, whole_prompts, chat), cache)


def encode_cached_texts(
    lm: LanguageModel, cache: Any, texts: Texts, prompts: Texts | None, chat: bool, images: Any
) -> Examples:
    """`encode_scored_texts`, after the tokens of `cache`. Without `prompts`, those tokens are the prompt."""
    inputs = _list_inputs("" if prompts is None else prompts, "prompt"), normalize_examples(texts, "text")
    whole_prompts, scored_texts = [], []
    for index, (cached, prompt, text) in enumerate(_pair_with_cache(lm, cache, images, *inputs)):
        if _is_continuation(prompt, chat):
            if not _is_continuation(text, chat=False):
                raise MTIError(f"text {index} is {text!r:.60}; with cache=, use a string or token ids")
            context = _encode_continuation(lm, cached, prompt)
            if isinstance(prompt, str) and isinstance(text, str):  # these are tokenized together
                tokens = _encode_continuation(lm, cached, prompt + text)
                context = context[: count_common_prefix(context, tokens)]
            else:
                tokens = context + _encode_continuation(lm, cached + context, text)
            _check_not_repeated(lm, cached, tokens, f"{'text' if prompts is None else 'prompt'} {index}")
            prompt, text = cached + context, tokens[len(context) :]
        whole_prompts.append(prompt)
        scored_texts.append(text)
    return attach_cache(lm, encode_scored_texts(lm, scored_texts, whole_prompts, chat), cache)


def attach_cache(lm: LanguageModel, examples: Examples, cache: Cache) -> Examples:
    """Make `examples` start from `cache`, whose one row or corresponding row has their first tokens."""
    cached_tokens, long_rope = read_cached_tokens(lm, cache), np.asarray(cache.long_rope)
    if len(cached_tokens) not in (1, len(examples)):
        raise MTIError(f"cache has {len(cached_tokens)} rows; give one, or one for each of {len(examples)}")
    cached_rows, switch = [], lm.config.rope_switch
    for index, tokens in enumerate(examples.tokens):
        cached = cached_tokens[row := index % len(cached_tokens)]
        if (common_length := count_common_prefix(cached, tokens)) < len(cached):
            raise MTIError(
                f"prompt {index} differs from the cached tokens at ordinal {common_length}; with cache=, a "
                "chat prompt must be the whole conversation, so give all its messages, or use Conversation"
            )
        if has_recurrent_layers(lm.config) and 0 < examples.prompt_ends[index] < len(cached):
            raise MTIError(
                f"prompt {index} has no token after the cached ones, and the last of those can't be fed "
                f"again: {NO_ENTRIES_REASON}; cache one token fewer, and give that token as the prompt"
            )
        if switch and cached and long_rope[row] != (len(tokens) > switch):
            raise MTIError(
                f"prompt {index} has {len(tokens)} tokens with the cached ones, whose keys have the RoPE "
                f"frequencies for the other side of {switch} tokens; load the model with long_rope=True"
            )
        cached_rows.append(CachedRow(cache, row, len(cached)))
    return replace(examples, cached_rows=cached_rows)


def _list_inputs(inputs: Texts, input_name: str) -> list[Any]:
    """As `normalize_examples`, but an empty list is one input without tokens."""
    is_empty = isinstance(inputs, list | tuple) and not inputs
    return [[]] if is_empty else normalize_examples(inputs, input_name)


def _pair_with_cache(lm: LanguageModel, cache: Any, images: Any, *inputs: list[Any]) -> list[tuple]:
    """Return each example's cached tokens and inputs. A list of one item serves all examples."""
    if images is not None:
        raise MTIError("images and cache were both passed; put the images in the cache, with mti.prefill")
    columns = [read_cached_tokens(lm, cache), *inputs]
    if len(counts := {len(column) for column in columns} - {1}) > 1:
        raise MTIError(
            f"cache has {len(columns[0])} rows, and the inputs have {[len(items) for items in inputs]}; give "
            "each of them one row, or the same number"
        )
    count = max(counts, default=1)
    return list(zip(*(column * (count // len(column)) for column in columns), strict=True))


def _is_continuation(item: Any, chat: bool) -> bool:
    """Return whether `item` follows the cached tokens. A chat template instead writes from ordinal 0."""
    if isinstance(item, str):
        return not chat
    return hasattr(item, "tolist") or (
        isinstance(item, list | tuple) and all(np.isscalar(token) for token in item)
    )


def _encode_continuation(lm: LanguageModel, previous_tokens: list[int], item: Any) -> list[int]:
    if not isinstance(item, str):
        return np.ravel(item).tolist()
    return encode_segments(lm, [Segment(item, markup=True)], bool(previous_tokens)).tokens if item else []


def _check_not_repeated(lm: LanguageModel, cached: list[int], tokens: list[int], input_name: str) -> None:
    """Refuse `tokens` that start as `cached` does: they could be a whole prompt, or repeat it on purpose."""
    if tokens:
        lm.check_tokens(tokens, input_name)
    special_ids = set(lm.tokenizer.all_special_ids if lm.tokenizer else ())  # a BOS, or padding
    cached, tokens = (list(dropwhile(special_ids.__contains__, row)) for row in (cached, tokens))
    is_repeated = bool(cached) and tokens[: len(cached)] == cached
    if lm.tokenizer and cached and 2 * len(tokens) >= len(cached):  # the text may be tokenized differently
        cached_text, text = (lm.tokenizer.decode(row).strip() for row in (cached, tokens))
        is_repeated |= bool(cached_text) and text.startswith(cached_text)
    if is_repeated:
        raise MTIError(
            f"{input_name} starts with the cached tokens; give only what follows them, or append them with "
            "mti.extend if they are meant to repeat"
        )
