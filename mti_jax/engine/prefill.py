"""Prefill the part of a batch that precedes any intervention."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from mti_jax.core.padding import pad_sequences, round_up_length
from mti_jax.engine.batching import plan_batches
from mti_jax.engine.entrywise_pass import build_pass_hooks
from mti_jax.engine.given_cache import prefill_after_cache
from mti_jax.engine.memory import Workload
from mti_jax.engine.plan import BatchMetadata, Plan, find_attention_layers, find_query_counts
from mti_jax.engine.shared_prompts import group_prompts, select_cache_rows
from mti_jax.engine.teacher_forcing import ForcedBatch
from mti_jax.inputs.embedding_overrides import build_input_overrides
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.spans import build_span_indices
from mti_models.cache.input_overrides import InputOverrides
from mti_models.cache.model_cache import Cache, EncoderOutput
from mti_models.encoding import attach_source, encode_source
from mti_models.errors import MTIError
from mti_models.packing import plan_packing
from mti_models.prefill import create_cache, extend_cache
from mti_models.transformer import Transformer

_MAX_LABEL_TOKENS, _MAX_PHRASE_TOKENS, _MIN_PHRASE_ROWS = 4, 8, 16
_MIN_PREFIX_TOKENS = 32  # a shorter common prefix doesn't repay the compilation of packed blocks


def prefill_prompts(
    model: Transformer,
    examples: Examples,
    token_counts: np.ndarray,
    capacity: int,
    plans: Sequence[Plan] = (),
    packs_tokens: bool = False,
    entrywise_plan: Plan | None = None,
) -> Cache:
    """Return a cache of `capacity` slots with any sources, and each row's first `token_counts` tokens.

    It records the attention weights and the queries that any of `plans` reads. The tokens read each other
    through `entrywise_plan`, from `select_entrywise`.
    """
    if examples.cached_rows:
        return prefill_after_cache(model, examples, token_counts, capacity, plans)
    cache, width = create_cache(model, examples.lengths), round_up_length(token_counts.max())
    query_counts = find_query_counts(plans)
    layers = (
        layer.allocate_queries(query_counts[index]) if index in query_counts else layer
        for index, layer in enumerate(cache.layers)
    )
    cache = replace(cache, layers=tuple(layers))
    if examples.override_maps:
        cache = replace(cache, soft=build_input_overrides(model.config, examples.override_maps))
        _check_images_are_prefilled(cache.soft, token_counts)
    if examples.sources:
        cache = attach_source(model, cache, _encode_sources(model, examples))
    if width:
        prompts = [tokens[:count] for tokens, count in zip(examples.tokens, token_counts, strict=True)]
        cache = extend_cache(
            model,
            cache,
            pad_sequences(prompts, width),
            token_counts,
            capacity,
            find_attention_layers(plans, len(model.blocks)),
            packs_tokens,
            build_pass_hooks(entrywise_plan),
        )
    elif capacity:
        cache = cache.grow_capacity(capacity)
    return model.mesh.shard_batch(cache)


def count_image_tokens(examples: Examples) -> int:
    """Return the most vectors that replace token embeddings in any row."""
    return max((len(overrides.references) for overrides in examples.override_maps or ()), default=0)


def _check_images_are_prefilled(overrides: InputOverrides | None, token_counts: np.ndarray) -> None:
    if overrides and overrides.image_offsets is not None:
        is_unread = np.arange(overrides.image_offsets.shape[1]) >= token_counts[:, None]
        if np.asarray(overrides.image_offsets)[is_unread].any():
            raise MTIError(
                "this model's image tokens read each other both ways, so they can't be fed one at a time; "
                "leave out during_prompt=True"
            )


def _encode_sources(model: Transformer, examples: Examples) -> EncoderOutput:
    """Encode a few rows at a time, so that short sources aren't padded to the longest."""
    lengths = examples.source_lengths
    token_mask = np.arange(round_up_length(lengths.max())) < lengths[:, None]
    hidden = np.zeros((*token_mask.shape, model.config.hidden_size), np.float32)
    workload = Workload("encode", pass_tokens=token_mask.shape[1])
    for _, rows, _ in plan_batches(model, lengths, workload, None):
        width = round_up_length(lengths[rows].max())
        tokens = pad_sequences(examples[rows].sources or [], width)
        hidden[rows, :width] = encode_source(model, tokens, lengths[rows]).hidden
    return model.mesh.shard_batch(jax.device_put(EncoderOutput(hidden, token_mask)))  # type: ignore[arg-type]


class PromptPrefiller:
    """Prefills each distinct prompt of a batch once. A prompt that fills several batches is kept for them."""

    def __init__(
        self,
        model: Transformer,
        examples: Examples,
        plans: Sequence[Plan],
        entrywise_plan: Plan | None = None,
    ) -> None:
        self.model, self.examples, self.plans, self.entrywise_plan = model, examples, plans, entrywise_plan
        self.groups = group_prompts(model.config, examples)
        self._is_shared = np.bincount(self.groups)[self.groups] > 1
        self._starts = np.zeros_like(examples.prompt_ends) if plans[0].steps_prompt else examples.prompt_ends
        self._kept: dict[int, Cache] = {}  # by group; at most one

    def build_batch(self, rows: np.ndarray) -> ForcedBatch:
        """Prefill each prompt, unless the plans step through it, and pad the remaining tokens to be fed."""
        examples, starts = self.examples[rows], self._starts[rows]
        token_counts = examples.lengths - 1 - starts
        width = _choose_width(token_counts, has_prompt=bool(starts.any()))
        tokens = pad_sequences(
            [row[start:-1] for row, start in zip(examples.tokens, starts, strict=True)], width
        )
        if self._is_shared[rows].any():
            cache = self._prefill_groups(self.groups[rows])
            # Rows with equal ids have equal random draws, and so equal states under an attack too.
            contexts = list(zip(self.groups[rows].tolist(), examples.ids.tolist(), strict=True))
            packing = plan_packing(self.model, tokens, token_counts, contexts)
        else:
            cache, packing = (
                self._prefill_rows(rows, _has_long_prefix(examples[np.unique(rows, return_index=True)[1]])),
                None,
            )
        span_names = {name for plan in self.plans for name in plan.span_names}
        spans = examples.spans and build_span_indices(examples.spans, span_names, cache.capacity + width)
        metadata = BatchMetadata(examples.ids, examples.prompt_ends, spans or None)
        return ForcedBatch(cache, *self.model.mesh.shard_batch((tokens, token_counts, metadata)), packing)

    def _prefill_groups(self, groups: np.ndarray) -> Cache:
        first_rows, indices = np.unique(groups, return_inverse=True)
        group, is_single = int(first_rows[0]), len(first_rows) == 1
        cache, self._kept = self._kept.get(group) if is_single else None, {}
        if cache is None:
            row_count = self.model.mesh.round_up_rows(
                round_up_length(len(first_rows), unit=1, per_doubling=2)
            )
            cache = self._prefill_rows(np.resize(first_rows, row_count), packs_tokens=True)
        if is_single:
            self._kept[group] = cache
        return self.model.mesh.shard_batch(select_cache_rows(cache, indices))

    def _prefill_rows(self, rows: np.ndarray, packs_tokens: bool) -> Cache:
        starts = self._starts[rows]
        capacity = round_up_length(starts.max())
        return prefill_prompts(
            self.model, self.examples[rows], starts, capacity, self.plans, packs_tokens, self.entrywise_plan
        )


def build_forced_batch(model: Transformer, examples: Examples, plans: Sequence[Plan]) -> ForcedBatch:
    """Return all of `examples` as one batch."""
    return PromptPrefiller(model, examples, plans).build_batch(np.arange(len(examples)))


def _has_long_prefix(examples: Examples) -> bool:
    """Return whether several prompts start with the same long text, such as few-shot examples."""
    if len(examples) < 2 or examples.override_maps or examples.prompt_ends.min() < _MIN_PREFIX_TOKENS:
        return False
    return len({tuple(tokens[:_MIN_PREFIX_TOKENS]) for tokens in examples.tokens}) == 1


def _choose_width(token_counts: np.ndarray, has_prompt: bool) -> int:
    """Use a bucket, unless its padding would multiply the work: for labels, and for many short phrases."""
    longest = int(token_counts.max())
    if longest <= _MAX_LABEL_TOKENS and has_prompt:
        return longest
    if longest <= _MAX_PHRASE_TOKENS and len(token_counts) >= _MIN_PHRASE_ROWS:
        return _MAX_PHRASE_TOKENS
    return round_up_length(longest)
