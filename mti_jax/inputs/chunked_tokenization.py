"""Tokenize a long text in chunks, with the same result as one call.

One call holds about 150 bytes for each character until it returns: 5 GB for IMDB's 33 MB.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from jaxtyping import Int32

Encode = Callable[[list[str]], list[list[int]]]  # the token ids of each text, with no special ones added

_CHUNK_LENGTH = 32_768  # characters
_CONTEXT_LENGTH = 256  # characters on each side of a cut
_CHUNKS_PER_CALL = 8  # which a tokenizer encodes in parallel
_CUT_CANDIDATE = re.compile(r"(?<=\S)\s|(?<=\n)\S")  # the end of a word, or the start of a line


def encode_in_chunks(encode: Encode, text: str) -> Int32[np.ndarray, "tokens"]:
    """Return `encode([text])[0]` as an array."""
    chunks, arrays = _split_text(encode, text), []
    while batch := list(islice(chunks, _CHUNKS_PER_CALL)):
        encoded = encode([chunk for chunk, _ in batch])
        arrays += [np.array(ids[skip:], np.int32) for ids, (_, skip) in zip(encoded, batch, strict=True)]
    return np.concatenate(arrays)


def _split_text(encode: Encode, text: str) -> Iterator[tuple[str, int]]:
    """Yield each chunk with the context before it, and the number of tokens in that context.

    The context absorbs what a tokenizer does at the start of a text, such as SentencePiece's added space.
    A cut is valid only if the text after it changes no token before it.
    """
    start, context_token_count, search_start = 0, 0, _CHUNK_LENGTH
    while candidate := _CUT_CANDIDATE.search(text, search_start):
        cut = candidate.start()
        context_start = cut - _CONTEXT_LENGTH
        before, around = encode([text[context_start:cut], text[context_start : cut + _CONTEXT_LENGTH]])
        if around[: len(before)] == before:
            yield text[start:cut], context_token_count
            start, context_token_count, search_start = context_start, len(before), cut + _CHUNK_LENGTH
        else:
            search_start = cut + 1
    yield text[start:], context_token_count
