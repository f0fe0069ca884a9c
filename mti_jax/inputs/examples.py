"""A call's inputs as token ids, and the range of ordinals that each covers."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from mti_jax.core.spec import validate_number
from mti_jax.inputs.embedding_overrides import OverrideMap
from mti_jax.interventions.context import SequenceBounds, Spans
from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError

TokenLists = list[list[int]]


class CachedRow(NamedTuple):
    """The row of a given cache that holds an example's first tokens."""

    cache: Cache  # the same for all examples
    row: int
    length: int


@dataclasses.dataclass(frozen=True)
class Examples:
    tokens: TokenLists  # in an encoder-decoder, the decoder's
    prompt_ends: np.ndarray  # the ordinal of the token that step 0 feeds
    ids: np.ndarray  # folded into PRNG keys; rows that derive from one input share an id
    sources: TokenLists | None = None  # the input of an encoder-decoder's encoder
    types: TokenLists | None = None  # an encoder's token type ids, which distinguish a pair's texts
    spans: list[Spans] | None = None  # of the tokens or of the source; no name is in both
    override_maps: list[OverrideMap] | None = None  # set if any row has images
    cached_rows: list[CachedRow] | None = None  # from `attach_cache`

    @classmethod
    def from_tokens(cls, tokens: TokenLists, prompt_ends: Any = 0, *, ids: Any = None, **fields: Any) -> Self:
        example_ids = np.arange(len(tokens)) if ids is None else np.asarray(ids)
        ends = np.broadcast_to(prompt_ends, len(tokens))
        return cls(tokens, ends.astype(np.int32), example_ids.astype(np.int32), **fields)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Sequence[int] | np.ndarray) -> "Examples":
        def select_rows(values: np.ndarray | list | None) -> Any:
            if isinstance(values, np.ndarray):
                return values[np.asarray(rows, int)]
            return values and [values[row] for row in rows]

        return Examples(*(select_rows(getattr(self, field.name)) for field in dataclasses.fields(self)))

    def with_ids(self, example_ids: Any) -> Self:
        """Apply a call's `examples=`: None, one id for all rows, or one for each."""
        if example_ids is None:
            return self
        values = np.asarray(example_ids, object)
        if values.shape not in ((), (len(self),)):
            raise MTIError(
                f"examples has the shape {values.shape}; give one id, or one for each of {len(self)} rows"
            )
        ids = [validate_number("examples", value, int) for value in np.broadcast_to(values, len(self))]
        return dataclasses.replace(self, ids=np.array(ids, np.int32))

    @cached_property
    def lengths(self) -> np.ndarray:
        return get_lengths(self.tokens)

    @cached_property
    def source_lengths(self) -> np.ndarray:
        return get_lengths(self.sources) if self.sources else np.zeros_like(self.lengths)

    def get_bounds(self, new_tokens: int = 0) -> SequenceBounds:
        """Return the bounds for a decoder that is fed `tokens` and `new_tokens` more, except the last."""
        bounds = SequenceBounds(
            self.prompt_ends, self.lengths + new_tokens - 2, self.source_lengths, self.ids
        )
        if not self.spans:
            return bounds
        named_spans = [item for row_spans in self.spans for item in row_spans.items()]
        widest = dict(sorted(named_spans, key=lambda item: (len(item[1]), sum(map(len, item[1])))))
        return bounds._replace(spans={"cross" if self.sources else "self": widest})

    def get_encoder_bounds(self) -> SequenceBounds:
        return SequenceBounds(self.prompt_ends, self.prompt_ends, self.lengths, self.ids)


def get_lengths(row_lists: TokenLists) -> np.ndarray:
    return np.array([len(tokens) for tokens in row_lists], np.int32)


def count_common_prefix(first: Sequence, second: Sequence) -> int:
    """Return the length of the common prefix of two sequences."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
