"""Tokenize text that mixes markup and data. In data, a control token's spelling stays plain text."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

# Gemma's vocabulary has these as added tokens, for ordinary text.
_HTML_TAG = re.compile(
    "</?(a|b|i|s|u|em|strong|sub|sup|code|blockquote|h[1-6]|table|caption|thead|tbody|tfoot|t[rhd]"
    "|html|body|img|span|div|iframe|footer|ul|li)>"
)


class Segment(NamedTuple):
    text: str
    name: str | None = None  # of the span that it becomes
    markup: bool = False  # template text, which may contain special tokens


class EncodedSegments(NamedTuple):
    tokens: list[int]
    spans: dict[str, list[range]]


class Token(NamedTuple):
    id: int
    start: int  # the range of its characters, which is (0, 0) if the tokenizer added it
    stop: int


def join_text(segments: Sequence[Segment]) -> str:
    return "".join(segment.text for segment in segments)


def slice_segments(segments: Sequence[Segment], start: int, stop: int | None = None) -> list[Segment]:
    """Keep the characters from `start` to `stop` of the joined text. Segments outside that become empty."""
    offsets = accumulate((len(segment.text) for segment in segments), initial=0)
    return [
        segment._replace(
            text=segment.text[max(0, start - offset) : None if stop is None else max(0, stop - offset)]
        )
        for segment, offset in zip(segments, offsets, strict=False)
    ]


def encode_segments(
    lm: LanguageModel, segments: Sequence[Segment], is_continuation: bool = False, special: bool = True
) -> EncodedSegments:
    """Return the token ids of `tokenize_segments`, and the spans of the named segments."""
    tokens, token_ranges = tokenize_segments(lm, segments, is_continuation, special)
    spans = defaultdict(list)
    for segment, token_range in zip(segments, token_ranges, strict=True):
        if segment.name:
            spans[segment.name].append(token_range)
    return EncodedSegments([token.id for token in tokens], dict(spans))


def tokenize_segments(
    lm: LanguageModel, segments: Sequence[Segment], is_continuation: bool = False, special: bool = True
) -> tuple[list[Token], list[range]]:
    """Tokenize `segments` as one text. Return the tokens, and each segment's range of them.

    A token belongs to the segment that holds its last character, ignoring trailing whitespace.

    Args:
        is_continuation: Other tokens precede these, so neither a BOS nor a leading space is added.
        special: Let the tokenizer add its special tokens. A chat template already includes them.
            A decoder gets only the leading ones, even if its tokenizer was saved to append an EOS.
    """
    tokenizer, text = lm.require_tokenizer(), join_text(segments)
    check_unicode("the text", text)
    lengths = [len(segment.text) for segment in segments]
    tokens = _tokenize_with_offsets(tokenizer, text, is_continuation, special)
    leading_count = next((index for index, token in enumerate(tokens) if token.stop), None)
    if leading_count is None:
        leading_count = int(bool(tokens) and tokens[0].id == tokenizer.bos_token_id)
    trailing = [token for token in tokens[leading_count:] if not token.stop]
    text_tokens = tokens[leading_count : len(tokens) - len(trailing)]
    if not all(segment.markup for segment in segments):
        markup_mask = np.repeat([segment.markup for segment in segments], lengths)
        text_tokens = _escape_control_tokens(tokenizer, text_tokens, text, markup_mask, is_continuation)
    boundaries = [0, len(text_tokens)]
    if len(segments) > 1:
        stops = [start + len(text[start:stop].rstrip() or text[start:stop]) for _, start, stop in text_tokens]
        boundaries = [0, *np.searchsorted(np.maximum.accumulate(stops), np.cumsum(lengths), "right").tolist()]
    return (
        [*tokens[:leading_count], *text_tokens, *(trailing if lm.config.kind != "decoder" else ())],
        [range(leading_count + start, leading_count + stop) for start, stop in pairwise(boundaries)],
    )


def tokenize_data(lm: LanguageModel, text: str) -> list[Token]:
    """Tokenize `text` alone, without any special token."""
    return tokenize_segments(lm, [Segment(text)], special=False)[0]


def encode_data(lm: LanguageModel, texts: list[str]) -> list[list[int]]:
    """Return the ids of `tokenize_data` for each text. It is faster, as it batches the calls."""
    encoded = lm.require_tokenizer()(texts, add_special_tokens=False, verbose=False).input_ids
    control_ids = get_control_tokens(lm.tokenizer).keys()
    return [
        token_ids if control_ids.isdisjoint(token_ids) else [token.id for token in tokenize_data(lm, text)]
        for text, token_ids in zip(texts, encoded, strict=True)
    ]


def encode_truncated_pair(
    lm: LanguageModel, texts: Sequence[str], max_tokens: int
) -> tuple[list[int], list[int], bool]:
    """Return the token and type ids of one text or a pair, and whether `max_tokens` truncated them."""
    encoded = encode_data(lm, list(texts))
    token_budget = max_tokens - lm.tokenizer.num_special_tokens_to_add(pair=len(texts) > 1)
    is_truncated = sum(map(len, encoded)) > token_budget
    # As in transformers, the shorter text gets up to half of the budget, and the longer one gets the rest.
    order = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
    for remaining_count, index in zip(range(len(texts), 0, -1), order, strict=True):
        encoded[index] = encoded[index][: token_budget // remaining_count]
        token_budget -= len(encoded[index])
    return *add_special_tokens(lm, encoded), is_truncated


def add_special_tokens(lm: LanguageModel, encoded: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Return the token and type ids of one encoded text or a pair, in the tokenizer's input format."""
    pairs = [
        (token_id, type_id)
        for token, text_index, type_id in _get_input_template(lm.tokenizer, len(encoded))
        for token_id in ([token] if text_index is None else encoded[text_index])
    ]
    return [token for token, _ in pairs], [type_id for _, type_id in pairs]


def check_unicode(input_name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MTIError(f"{input_name} is not valid Unicode at character {error.start}; use UTF-8") from error


@lru_cache(8)
def get_control_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the spellings of the special tokens, and of added tags such as <think>, by id."""
    return {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special or (re.fullmatch("<.+>", token.content) and not _HTML_TAG.fullmatch(token.content))
    }


@lru_cache(8)
def _get_input_template(tokenizer: Any, text_count: int) -> list[tuple[int, int | None, int]]:
    """Return the template for `text_count` texts, as (token, text index, type id) triples.

    A special token has the text index None, and each text has one triple.
    """
    encoding = tokenizer(*["a"] * text_count, return_token_type_ids=True)
    triples = list(zip(encoding.input_ids, encoding.sequence_ids(), encoding.token_type_ids, strict=True))
    return [
        triple
        for index, triple in enumerate(triples)
        if triple[1] is None or not index or triples[index - 1][1] != triple[1]
    ]


def _tokenize_with_offsets(tokenizer: Any, text: str, is_continuation: bool, special: bool) -> list[Token]:
    # SentencePiece prepends a space to every text. This prefix absorbs it, and merges with nothing.
    prefix = ("a" if text[:1].isspace() else "\n") if is_continuation else ""
    encoding = tokenizer(
        prefix + text,
        add_special_tokens=special and not is_continuation,
        return_offsets_mapping=True,
        verbose=False,
    )
    pairs = zip(encoding.input_ids, encoding.offset_mapping, strict=True)
    if not (shift := len(prefix)):
        return [Token(token_id, *offsets) for token_id, offsets in pairs]
    return [
        Token(token_id, max(0, start - shift), stop - shift)
        for token_id, (start, stop) in pairs
        if stop > shift
    ]


def _escape_control_tokens(
    tokenizer: Any, tokens: list[Token], text: str, markup_mask: np.ndarray, is_continuation: bool
) -> list[Token]:
    """If control tokens lie in data, cut `text` within each of them, and tokenize the chunks separately.

    `split_special_tokens` is insufficient: a Unigram model has </s> in its ordinary vocabulary too.
    """
    control_tokens, cuts = get_control_tokens(tokenizer), []
    for token_id, start, stop in (token for token in tokens if token.id in control_tokens):
        token_text = text[start:stop]  # some control tokens absorb adjacent whitespace
        start, stop = stop - len(token_text.lstrip()), start + len(token_text.rstrip())
        is_unknown_character = token_id == tokenizer.unk_token_id and tokenizer.unk_token not in token_text
        if not is_unknown_character and stop - start > 1 and not markup_mask[start:stop].all():
            cuts.append(start + 1)
    if not cuts:
        return tokens
    escaped = []
    for start, stop in pairwise([0, *cuts, len(text)]):
        chunk, continues = text[start:stop], is_continuation or start > 0
        chunk_tokens = _tokenize_with_offsets(tokenizer, chunk, continues, special=False)
        chunk_tokens = _escape_control_tokens(
            tokenizer, chunk_tokens, chunk, markup_mask[start:stop], continues
        )
        escaped += [Token(token.id, start + token.start, start + token.stop) for token in chunk_tokens]
    return escaped
