"""Prefill texts separately from each other, and move their entries to other positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from mti_jax.core.identity_schema import ModelIdentity, identify_model
from mti_jax.core.model_identity import find_different_key
from mti_jax.core.padding import round_up_length
from mti_jax.core.spec import validate_number
from mti_jax.engine.batching import plan_batches
from mti_jax.engine.memory import Workload
from mti_jax.engine.prefill import prefill_prompts
from mti_jax.engine.release import guard_memory
from mti_jax.inputs.cached_prompts import attach_cache
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.tokenization import Texts, check_model, normalize_examples
from mti_jax.reuse.encoding import encode_chunk_prefix, encode_continuation, get_bos_tokens
from mti_jax.reuse.pages import (
    PAGE_TOKENS,
    PagePlacement,
    StackedEntries,
    read_pages,
    stack_entries,
    write_pages,
)
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache, LayerArrays
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON, has_recurrent_layers
from mti_models.config import LayerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

REDUCE_CHUNK_COUNT = "use fewer or shorter chunks"


class ChunkOrigin(NamedTuple):
    """How a chunk's stored entries were computed."""

    model: ModelIdentity
    layers: tuple[LayerConfig, ...]
    start: int  # the position of the first token
    long_rope: bool
    bos_tokens: tuple[int, ...]  # what the tokenizer adds before a text; empty if the chunk was given as ids


@dataclass(frozen=True, eq=False, repr=False)
class Chunk:
    """The entries of one text in all layers, from `prefill_chunks`. `len(chunk)` is its token count.

    Attributes:
        tokens: The token ids, without the BOS or the prefix that they were read after.
        start: The position of the first token.
    """

    tokens: tuple[int, ...]
    start: int
    _pages: tuple[StackedEntries, ...]  # as computed, so that any number of moves rounds them only once
    _origin: ChunkOrigin

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Chunk({len(self)} tokens, start={self.start}, model={self._origin.model.name!r})"

    @property
    def nbytes(self) -> int:
        """The size of the stored entries, which are padded to a multiple of 64 tokens."""
        return sum(array.nbytes for array in jax.tree.leaves(self._pages))

    def get_arrays(self) -> list[LayerArrays]:
        """Return each layer's "keys" and "values" at `start`, of shape (1, kv_heads, tokens, dim)."""
        dtype, origin = self._pages[0][0].keys.dtype, self._origin
        layers = tuple(LayerCache.create_empty(config, 1, dtype) for config in origin.layers)
        cache = Cache(layers, *jax.device_put((np.zeros((1, 0)), np.zeros(1), np.array([origin.long_rope]))))
        layers = write_pages(
            cache, round_up_length(len(self)), list(iterate_page_placements(self, 0, 0, self.start))
        )
        return jax.tree.map(
            lambda array: array[:, :, : len(self)], replace(cache, layers=layers).get_arrays()
        )


@guard_memory(REDUCE_CHUNK_COUNT)
def prefill_chunks(lm: LanguageModel, texts: Texts, prefix: Any = None) -> list[Chunk]:
    """Read each text on its own, as a server does that caches documents for later prompts.

    Args:
        lm: A decoder without learned positions or recurrent layers.
        texts: Strings, or lists of token ids. A string is read after the tokenizer's BOS, if it adds one, and
            a control token's spelling in it stays text. Ids are read as they are.
        prefix: A string, token ids, a `Cache` of one row, a `SoftPrompt`, or input embeddings of shape
            (tokens, hidden). Each text is read after it. Its entries are dropped, as the BOS's is, but its
            influence remains.

    Returns:
        A `Chunk` for each text.

    Raises:
        MTIError: If the model's entries can't be moved, or a text is empty or exceeds the context.

    Examples:
        >>> mti.prefill_chunks(chat_lm, ["The ferry leaves at noon.", "The pier is closed."])
        [Chunk(6 tokens, start=0, model='HuggingFaceTB/SmolLM2-135M-Instruct'), Chunk(5 tokens, ...)]
    """
    check_reusable(lm, "prefill_chunks")
    items = normalize_examples(texts, "text")
    chunk_tokens = [encode_continuation(lm, item, f"text {index}") for index, item in enumerate(items)]
    bos_tokens = [get_bos_tokens(lm) if isinstance(item, str) else () for item in items]
    prefixes = {bos: encode_chunk_prefix(lm, prefix, bos) for bos in set(bos_tokens)}
    override_maps = [prefixes[bos][1] for bos in bos_tokens]
    examples = Examples.from_tokens(
        [prefixes[bos][0] + tokens for bos, tokens in zip(bos_tokens, chunk_tokens, strict=True)],
        override_maps=override_maps if override_maps[0].references else None,
    )
    if isinstance(prefix, Cache):
        examples = attach_cache(lm, examples, prefix)
    check_context(lm, f"text {examples.lengths.argmax()}, with any prefix,", examples.lengths.max())
    width, chunks = round_up_length(examples.lengths.max()), {}
    workload = Workload("encode", capacity=width, pass_tokens=width, prompt_tokens=width, cache_copies=1)
    for indices, padded_indices, _ in plan_batches(lm.model, examples.lengths, workload, None):
        batch = examples[padded_indices]
        cache = prefill_prompts(lm.model, batch, batch.lengths, round_up_length(batch.lengths.max()))
        stacked, position_offsets = stack_entries(cache.layers), get_position_offsets(cache)
        for row, (index, length) in enumerate(zip(indices, batch.lengths.tolist(), strict=False)):
            slots = range(length - len(chunk_tokens[index]), length)
            start, long_rope = slots.start + position_offsets[row], uses_long_rope(lm, length)
            origin = ChunkOrigin(identify_model(lm), lm.config.layers, start, long_rope, bos_tokens[index])
            chunks[index] = Chunk(tuple(chunk_tokens[index]), start, read_pages(stacked, row, slots), origin)
    return [chunks[index] for index in range(len(items))]


def move_chunk(lm: LanguageModel, chunk: Chunk, start: int) -> Chunk:
    """Move a chunk to another position, which rotates its keys. `join_chunks` does this by itself.

    The rotation is applied when the entries are used, in float32 and from the position where they were
    computed. So repeated moves accumulate no rounding error.

    Args:
        lm: The model that built `chunk`.
        chunk: From `prefill_chunks`.
        start: The new position of its first token.

    Returns:
        A chunk whose entries equal those of the same text, read at `start`.

    Raises:
        MTIError: If `chunk` is from another model, or would exceed the context or cross a longrope switch.

    Examples:
        >>> (chunk,) = mti.prefill_chunks(chat_lm, "The pier is closed.")
        >>> mti.move_chunk(chat_lm, chunk, 100).start
        100
    """
    check_reusable(lm, "move_chunk")
    start = validate_number("start", start, int)
    if not isinstance(chunk, Chunk):
        raise MTIError(f"chunk is a {type(chunk).__name__}; use an item of what prefill_chunks returns")
    check_chunk(lm, chunk, "chunk", start + len(chunk))
    check_context(lm, f"the sequence that ends with the chunk at start={start}", start + len(chunk))
    return replace(chunk, start=start)


def iterate_page_placements(
    chunk: Chunk, row: int, first_slot: int, start: int
) -> Iterator[tuple[StackedEntries, PagePlacement]]:
    """Yield the `pages` of `write_pages` that store `chunk` from `first_slot` on, at the position `start`."""
    for page, offset in zip(chunk._pages, range(0, len(chunk), PAGE_TOKENS), strict=True):
        token_count = min(PAGE_TOKENS, len(chunk) - offset)
        yield page, PagePlacement(row, first_slot + offset, token_count, start - chunk._origin.start)


def get_chunk_bos(chunk: Chunk) -> tuple[int, ...]:
    """Return the tokens that must precede `chunk` at the start of a prompt."""
    return chunk._origin.bos_tokens


def get_position_offsets(cache: Cache) -> list[int]:
    """Return each row's position minus ordinal for the text that follows. Only images make it nonzero."""
    shifts = cache.soft and cache.soft.position_shifts
    return [0] * len(cache.length) if shifts is None else np.asarray(shifts)[:, -1, 0].tolist()


def uses_long_rope(lm: LanguageModel, length: int) -> bool:
    return bool(length > (lm.config.rope_switch or lm.config.context))


def check_reusable(lm: LanguageModel, operation: str) -> None:
    """Raise `MTIError` unless the model's entries can be moved to other positions."""
    check_model(lm, operation, "decoder", "encoder-decoder", "encoder", head=None)
    if lm.config.kind != "decoder":
        reason = "its encoder is bidirectional, so each entry depends on the whole input"
    elif lm.config.learned_positions:
        reason = "its learned positions are added to the embeddings, so no rotation moves an entry"
    elif has_recurrent_layers(lm.config):
        reason = NO_ENTRIES_REASON
    else:
        return
    raise MTIError(f"{operation} can't use {lm.name}: {reason}; use a decoder with RoPE and only attention")


def check_context(lm: LanguageModel, input_name: str, length: int) -> None:
    if length > lm.config.context:
        raise MTIError(f"{input_name} takes {length} tokens, but the model's context is {lm.config.context}")


def check_chunk(lm: LanguageModel, chunk: Chunk, input_name: str, length: int) -> None:
    """Raise `MTIError` unless `lm` can use `chunk` in a sequence of `length` tokens."""
    stored, current = chunk._origin.model, identify_model(lm)
    if stored is not current:
        different_key = find_different_key(stored.identity, current.identity)
        if difference := different_key or (
            stored.weights != current.weights and "the weights or their dtype"
        ):
            raise MTIError(
                f"{input_name} is from another model: {stored.name} and {lm.name} differ in {difference}; "
                "call prefill_chunks with this model"
            )
    check_rope_switch(lm, input_name, chunk._origin.long_rope, length)


def check_rope_switch(lm: LanguageModel, input_name: str, long_rope: bool, length: int) -> None:
    if (
        (switch := lm.config.rope_switch)
        and long_rope != uses_long_rope(lm, length)
        and length <= lm.config.context
    ):
        raise MTIError(
            f"{input_name} was read with longrope's {'long' if long_rope else 'short'} frequencies, but a "
            f"sequence of {length} tokens uses the others, which change every layer's entries; keep both "
            f"lengths on one side of the switch at {switch} tokens, or load the model with long_rope=True"
        )
