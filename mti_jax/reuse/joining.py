"""Join chunks and text into one cache, and repair it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mti_jax.core.padding import round_up_length
from mti_jax.core.prng import split_seed, validate_seed
from mti_jax.engine.release import guard_memory
from mti_jax.engine.shared_prompts import select_cache_rows
from mti_jax.inputs.cached_prompts import read_cached_tokens
from mti_jax.reuse.chunks import (
    REDUCE_CHUNK_COUNT,
    Chunk,
    check_chunk,
    check_context,
    check_reusable,
    check_rope_switch,
    get_chunk_bos,
    get_position_offsets,
    iterate_page_placements,
)
from mti_jax.reuse.encoding import encode_continuation, encode_prefix
from mti_jax.reuse.pages import PagePlacement, StackedEntries, write_pages
from mti_jax.reuse.policies import NoRepair, RepairPolicy, ReusedTokens, TokenMask, validate_policy
from mti_jax.reuse.recomputation import compute_key_deviations, recompute_entries
from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.prefill import create_cache

if TYPE_CHECKING:
    import pandas as pd

Part = Chunk | Sequence[int]  # token ids are computed, after all that precedes them

_NO_REPAIR = NoRepair()


class JoinedRows(NamedTuple):
    cache: Cache
    reused: Bool[np.ndarray, "batch slots"]  # the tokens that came from a chunk
    repaired: Bool[np.ndarray, "batch slots"]  # those of them that the policy selected
    reused_tokens: list[ReusedTokens]  # what the policy saw of each row


class _Layout(NamedTuple):
    """What each slot of the joined cache holds."""

    tokens: Int[np.ndarray, "batch slots"]
    chunk_indices: Int[np.ndarray, "batch slots"]  # -1 outside the chunks
    offsets: Int[np.ndarray, "batch slots"]  # within the chunk
    is_text: Bool[np.ndarray, "batch slots"]  # the tokens that have no entries yet


@guard_memory(REDUCE_CHUNK_COUNT)
def join_chunks(
    lm: LanguageModel, prefix: Any, chunks: Sequence[Any], repair: RepairPolicy = _NO_REPAIR, seed: int = 0
) -> Cache:
    """Move chunks to consecutive positions after a prefix, and recompute the tokens that `repair` selects.

    Args:
        lm: The model that built the chunks.
        prefix: A string, token ids, a `Cache` of one row, or None. With None, the result starts with the
            tokenizer's BOS if it adds one, unless the first chunk was given as ids.
        chunks: From `prefill_chunks`, in order. Strings or lists of ids among them, such as separators, are
            always computed.
        repair: A `RepairPolicy`.
        seed: The seed of a random policy.

    Returns:
        A `Cache` of one row, with a free slot. `generate`, `score` and `Conversation` take it as `cache=`.

    Raises:
        MTIError: If a chunk is from another model, `prefix` doesn't match `lm`, or the result would exceed
            the context or cross a longrope switch.

    Examples:
        >>> chunks = mti.prefill_chunks(chat_lm, ["The ferry leaves at noon.", "The pier is closed."])
        >>> mti.join_chunks(chat_lm, "Notes:", chunks, mti.EPIC(tokens=2)).length.tolist()
        [13]
    """
    return _join_one_row(lm, "join_chunks", prefix, chunks, repair, seed).cache


@guard_memory(REDUCE_CHUNK_COUNT)
def trace_repair(
    lm: LanguageModel, prefix: Any, chunks: Sequence[Any], repair: RepairPolicy, seed: int = 0
) -> "pd.DataFrame":
    """Show which tokens `join_chunks` recomputes, given the same arguments.

    Args:
        lm: The model that built the chunks.
        prefix: As in `join_chunks`.
        chunks: As in `join_chunks`.
        repair: A `RepairPolicy`.
        seed: The seed of a random policy.

    Returns:
        A row for each token of each chunk: its `ordinal` in the cache, its `chunk`, its `offset` in that
        chunk, the `token` id, its `text`, whether it was `repaired`, and its key's `deviation` (NaN unless
        the policy has a `check_layer`).

    Raises:
        MTIError: As `join_chunks` does.

    Examples:
        >>> chunks = mti.prefill_chunks(chat_lm, ["The ferry leaves at noon.", "The pier is closed."])
        >>> mti.trace_repair(chat_lm, "Notes:", chunks, mti.EPIC(tokens=2)).query("repaired").text.tolist()
        ['The', ' ferry', 'The', ' pier']
    """
    import pandas as pd

    joined = _join_one_row(lm, "trace_repair", prefix, chunks, repair, seed)
    (tokens,) = joined.reused_tokens
    columns = {
        "ordinal": tokens.ordinals,
        "chunk": tokens.chunk_indices,
        "offset": tokens.offsets,
        "token": tokens.ids,
        "text": lm.tokenizer and [lm.tokenizer.decode([token]) for token in tokens.ids.tolist()],
        "repaired": joined.repaired[0, tokens.ordinals],
        "deviation": np.nan if tokens.deviations is None else tokens.deviations,
    }
    return pd.DataFrame(columns)


def _join_one_row(
    lm: LanguageModel, operation: str, prefix: Any, chunks: Any, repair: RepairPolicy, seed: int
) -> JoinedRows:
    check_reusable(lm, operation)
    items = [chunks] if isinstance(chunks, Chunk) else chunks
    if not isinstance(items, list | tuple) or not any(isinstance(item, Chunk) for item in items):
        raise MTIError(f"chunks={chunks!r:.80} holds no Chunk; use a list with what prefill_chunks returns")
    parts = [
        item
        if isinstance(item, Chunk)
        else encode_continuation(lm, item, f"chunks[{index}]", markup=True, allow_empty=True)
        for index, item in enumerate(items)
    ]
    if isinstance(prefix, Cache):
        return join_rows(lm, [parts], repair, seed, prefix=prefix)
    bos_tokens = get_chunk_bos(next(item for item in items if isinstance(item, Chunk)))
    return join_rows(lm, [[encode_prefix(lm, prefix, bos_tokens), *parts]], repair, seed)


def join_rows(
    lm: LanguageModel,
    rows: Sequence[Sequence[Part]],
    repair: RepairPolicy = _NO_REPAIR,
    seed: int = 0,
    *,
    ids: Sequence[int] | np.ndarray | None = None,
    prefix: Cache | None = None,
    capacity: int | None = None,
) -> JoinedRows:
    """Join each row's parts into one batch. It adds no BOS and no rows of padding.

    Args:
        ids: The index of each row's random stream. By default, the row index.
        prefix: The entries that precede the parts: one row for all, or one for each.
        capacity: The minimum capacity of the result.
    """
    check_reusable(lm, "join_chunks")
    check_layer, seed = validate_policy(lm, repair), validate_seed(seed)
    cache, layout = _concatenate_parts(lm, rows, prefix, capacity or 0)
    model, reused = lm.model.flatten_parts(), layout.chunk_indices >= 0
    inputs, deviations = None, [None] * len(rows)
    if check_layer is not None:
        cache, inputs = recompute_entries(model, cache, reused | layout.is_text, range(check_layer))
        operands = model.blocks[check_layer], cache.layers[check_layer], cache.drop_layers(), inputs
        deviations = list(np.asarray(compute_key_deviations(*operands)))
    repaired, reused_tokens = np.zeros_like(reused), []
    for row, example_id in enumerate(range(len(rows)) if ids is None else ids):
        rng = np.random.RandomState([example_id, *split_seed(seed)])
        reused_tokens.append(tokens := _describe_reused_tokens(layout, row, deviations[row], rng))
        if len(tokens):
            repaired[row, tokens.ordinals] = _select_tokens(repair, tokens)
    layer_range = range(check_layer or 0, lm.n_layers)
    cache, _ = recompute_entries(model, cache, repaired | layout.is_text, layer_range, inputs)
    return JoinedRows(cache, reused, repaired, reused_tokens)


def _concatenate_parts(
    lm: LanguageModel, rows: Sequence[Sequence[Part]], prefix: Cache | None, min_capacity: int
) -> tuple[Cache, _Layout]:
    """Return a new cache with all tokens, and with the entries of `prefix` and of the moved chunks."""
    lengths = np.array([sum(map(len, parts)) for parts in rows], np.int32)
    cache = create_cache(lm.model, lengths) if prefix is None else _validate_prefix(lm, prefix, len(rows))
    starts = np.asarray(cache.length)
    lengths += starts
    check_context(lm, "the joined cache", int(lengths.max()))
    shape = len(rows), max(min_capacity, cache.capacity, round_up_length(lengths.max() + 1))
    layout = _Layout(
        np.zeros(shape, np.int32), np.full(shape, -1), np.zeros(shape, int), np.zeros(shape, bool)
    )
    layout.tokens[:, : cache.capacity] = cache.tokens
    pages: list[tuple[StackedEntries, PagePlacement]] = []
    position_offsets, long_rope = get_position_offsets(cache), np.asarray(cache.long_rope)
    for row, (parts, slot, length) in enumerate(zip(rows, starts.tolist(), lengths.tolist(), strict=True)):
        check_rope_switch(lm, "prefix", long_rope[row], length)
        chunk_index = 0
        for part in parts:
            slots = row, slice(slot, slot + len(part))
            if isinstance(part, Chunk):
                check_chunk(lm, part, f"chunk {chunk_index}", length)
                layout.tokens[slots], layout.offsets[slots] = part.tokens, range(len(part))
                layout.chunk_indices[slots], chunk_index = chunk_index, chunk_index + 1
                pages += iterate_page_placements(part, row, slot, slot + position_offsets[row])
            else:
                layout.tokens[slots], layout.is_text[slots] = part, True
            slot += len(part)
    layers = write_pages(cache, shape[1], pages) if pages else cache.grow_capacity(shape[1]).layers
    tokens, length = jax.device_put((layout.tokens, lengths))
    return lm.model.mesh.shard_batch(replace(cache, layers=layers, tokens=tokens, length=length)), layout


def _validate_prefix(lm: LanguageModel, prefix: Cache, row_count: int) -> Cache:
    """Return `prefix` with `row_count` rows."""
    if len(read_cached_tokens(lm, prefix)) == row_count:
        return prefix
    if len(prefix.length) != 1:
        raise MTIError(f"prefix is a cache of {len(prefix.length)} rows; use a cache of {row_count}")
    return select_cache_rows(prefix, np.zeros(row_count, np.int32))


def _describe_reused_tokens(
    layout: _Layout, row: int, deviations: Float[np.ndarray, " slots"] | None, rng: np.random.RandomState
) -> ReusedTokens:
    ordinals = np.flatnonzero(layout.chunk_indices[row] >= 0)
    return ReusedTokens(
        ids=layout.tokens[row, ordinals],
        ordinals=ordinals,
        chunk_indices=layout.chunk_indices[row, ordinals],
        offsets=layout.offsets[row, ordinals],
        deviations=None if deviations is None else deviations[ordinals],
        rng=rng,
    )


def _select_tokens(repair: RepairPolicy, tokens: ReusedTokens) -> TokenMask:
    mask = np.asarray(repair.select_tokens(tokens))
    if (mask.dtype, mask.shape) != (bool, (len(tokens),)):
        raise MTIError(
            f"{type(repair).__name__}.select_tokens returned {mask.dtype} values of shape {mask.shape}; "
            f"return one bool for each of the {len(tokens)} tokens"
        )
    return mask
