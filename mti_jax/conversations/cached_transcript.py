"""Recover a transcript from the tokens of a given cache, so that a cached chat can be continued."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from mti_jax.conversations.transcript import Transcript, Turn
from mti_jax.inputs.cached_prompts import read_cached_tokens
from mti_jax.inputs.chat_turns import TEMPLATE, get_next_role, render_turn_markup
from mti_jax.inputs.detokenization import decode_token_texts
from mti_jax.inputs.segments import Segment, encode_segments, join_text
from mti_models.cache.indexing import NO_EXPIRY
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

CACHED = "cached"  # the span name of a given cache's tokens


def read_transcripts(lm: LanguageModel, cache: Any) -> list[Transcript]:
    """Validate `cache`, and return a transcript for each of its rows."""
    rows = read_cached_tokens(lm, cache)
    if cache.soft is not None:
        raise MTIError("cache has images or embeddings; give a cache of text, and add those with append")
    if np.any(cache.long_rope):
        raise MTIError("cache has longrope's long frequencies; load the model with long_rope=True")
    untils = np.max([layer.until for layer in cache.layers], axis=0)  # finite if no layer reads the token
    transcripts = []
    for tokens, until in zip(rows, untils, strict=True):
        until = np.where(until <= len(tokens), until, NO_EXPIRY)[: len(tokens)]
        row = Transcript(tuple(tokens), tuple(until.tolist())).add_span(CACHED, range(len(tokens)))
        transcripts.append(_find_turns(lm, row) if tokens and lm.tokenizer.chat_template else row)
    return transcripts


def _find_turns(lm: LanguageModel, row: Transcript) -> Transcript:
    """Split `row` at the template's user and assistant headers. Any text before them is a system turn."""
    token_texts = decode_token_texts(lm, row.tokens)
    text, token_stops = "".join(token_texts), np.cumsum(list(map(len, token_texts)))
    matches = []
    for role, history in (("user", ("user", "assistant")), ("assistant", ("user",))):
        footer, header, _ = render_turn_markup(lm, history, role)
        if marker := join_text(header).strip() or join_text(footer).strip():
            matches += [(*match.span(), role) for match in re.finditer(re.escape(marker) + r"\s*", text)]
    chat = row
    for start, stop, role in sorted(matches):
        first, last = np.searchsorted(token_stops, [start, stop - 1], "right").tolist()
        chat = replace(
            chat.add_span(TEMPLATE, range(first, last + 1)), turns=(*chat.turns, Turn(role, first))
        )
    bos_count = int(row.tokens[0] == lm.tokenizer.bos_token_id)
    if not chat.turns or chat.turns[0].start > bos_count:
        chat = replace(chat, turns=(Turn("system", bos_count), *chat.turns))
    footer_text = _render_footer(lm, chat.roles[-1])
    if not footer_text.strip() or not text.rstrip().endswith(footer_text.strip()):
        return chat if matches else row
    # A reply ends with its EOS, without any whitespace that the template writes after that.
    whitespace = footer_text[len(footer_text.rstrip()) :].removeprefix(text[len(text.rstrip()) :])
    tokens = encode_segments(lm, [Segment(whitespace)], is_continuation=True).tokens if whitespace else []
    return replace(chat.append_content(lm, tokens), closed=True)


def _render_footer(lm: LanguageModel, role: str) -> str:
    """Return the end marker of a turn, or nothing if the template has no such role."""
    roles = ("user", role) if role == "assistant" else (role,)
    try:
        return join_text(render_turn_markup(lm, roles, get_next_role(roles)).footer)
    except MTIError:
        return ""
