"""Build the decode request for a reply, and append its result to the transcripts."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mti_jax.conversations.cache_updates import Rows
from mti_jax.conversations.transcript import Transcript
from mti_jax.core.padding import pad_sequences
from mti_jax.inputs.detokenization import decode_continuation
from mti_jax.inputs.spans import GENERATED, build_span_indices
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel


class Reply(NamedTuple):
    """One row's reply. `tokens` and `text` exclude a final special token, which `step_count` includes."""

    transcript: Transcript
    text: str
    tokens: list[int]
    stop_reason: Any
    step_count: int


@lru_cache(16)
def get_stop_ids(tokenizer: Any, eos_ids: tuple[int, ...], characters: str) -> np.ndarray:
    """Return the ids of the tokens that contain one of `characters`, and of all special tokens.

    Every special token stops a reply, so that the model can't start a turn for another role.
    """
    added_tokens = tokenizer.added_tokens_decoder
    token_ids = {*eos_ids, *(token_id for token_id, token in added_tokens.items() if token.special)}
    if characters:
        texts = tokenizer.batch_decode([[token_id] for token_id in range(len(tokenizer))])
        token_ids |= {token_id for token_id, text in enumerate(texts) if not set(characters).isdisjoint(text)}
    return np.array(sorted(token_ids), np.int32)


def get_first_ordinal(row: Transcript, stepwise: bool) -> int:
    """Return the ordinal of the token that a reply's first step feeds."""
    if not stepwise:
        return row.stored_length
    if len(row.turns) < 2:
        raise MTIError("stepwise=True needs a turn to answer; add one with tell")
    return row.turns[-2].start


def build_decode_inputs(
    rows: Rows, span_names: Collection[str], capacity: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the padded tokens, and the span indices, in which all free slots belong to the new reply."""
    spans = [
        {**row.spans, GENERATED: [*row.spans.get(GENERATED, ()), range(len(row), capacity)]} for row in rows
    ]
    tokens = pad_sequences([row.tokens for row in rows], capacity + 1)
    return tokens, build_span_indices(spans, span_names, capacity)


def append_reply(
    lm: LanguageModel, row: Transcript, tokens: np.ndarray, end: int, stop_reason: Any, name: str | None
) -> Reply:
    """Append the generated part of `tokens`. The decode loop's `end` excludes the token that stopped it."""
    new_tokens = tokens[len(row) : end + (stop_reason == "eos")].tolist()
    if stop_reason == "eos" and new_tokens[-1] not in get_stop_ids(lm.tokenizer, lm.eos_ids, ""):
        stop_reason = "stop"
    reply_tokens = new_tokens[:-1] if stop_reason == "eos" else new_tokens
    text = decode_continuation(lm, row.tokens, reply_tokens)
    row = replace(row, ends_with_eos=False).append_content(lm, new_tokens, GENERATED)
    row = row.add_span(name, row.spans[GENERATED][-1])
    row = replace(row, ends_with_eos=stop_reason == "eos" and bool(row.turns))
    return Reply(row, text, reply_tokens, stop_reason, len(new_tokens))
