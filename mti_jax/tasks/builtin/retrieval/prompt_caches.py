"""Build a prompt's cache, from its tokens or from separately prefilled passages, and time its first token."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mti_jax.core.padding import round_up_length
from mti_jax.engine.generation import decode_examples
from mti_jax.engine.plan import Plan
from mti_jax.engine.prefill import prefill_prompts
from mti_jax.engine.release import count_programs, release_excess_programs, retain_programs
from mti_jax.inputs.cached_prompts import attach_cache
from mti_jax.inputs.examples import Examples
from mti_jax.reuse.chunks import Chunk, prefill_chunks
from mti_jax.reuse.encoding import get_bos_tokens
from mti_jax.reuse.joining import join_rows
from mti_jax.reuse.policies import RepairPolicy
from mti_models import device_memory
from mti_models.cache.model_cache import Cache
from mti_models.language_model import LanguageModel

_MAX_MEMORY_FRACTION = 0.25  # of what is free when the first passage is read


class Repair(NamedTuple):
    policy: RepairPolicy
    seed: int


class PromptCache(NamedTuple):
    cache: Cache  # of one row, up to the token that step 0 feeds
    recomputed_share: float
    first_token_ms: float


class PassageStore:
    """One model's chunks by their tokens. Beyond `max_bytes`, the least recently used are dropped."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm, self.max_bytes = lm, _MAX_MEMORY_FRACTION * device_memory.get_free_memory()
        self._chunks: OrderedDict[tuple[int, ...], Chunk] = OrderedDict()
        self._byte_count = 0

    def load_chunks(self, passages: Sequence[tuple[int, ...]]) -> list[Chunk]:
        """Return each passage's chunk. A new one is read after the tokenizer's BOS, if it adds one."""
        chunks = []
        for tokens in passages:
            if tokens not in self._chunks:
                prefix = list(get_bos_tokens(self.lm)) or None
                (self._chunks[tokens],) = prefill_chunks(self.lm, [list(tokens)], prefix)
                jax.block_until_ready(vars(self._chunks[tokens]))  # or the next timing would include it
                self._byte_count += self._chunks[tokens].nbytes
            self._chunks.move_to_end(tokens)
            chunks.append(self._chunks[tokens])
        while self._byte_count > self.max_bytes:
            self._byte_count -= self._chunks.popitem(last=False)[1].nbytes
        return chunks


def build_prompt_cache(store: PassageStore, prompt: Examples, repair: Repair | None) -> PromptCache:
    """Read the one row of `prompt`, whole if `repair` is None. The time includes decoding one token."""
    lm, parts = store.lm, _split_prompt(store, prompt) if repair else []

    def run_timed() -> PromptCache:
        start, recomputed_share = time.perf_counter(), 1.0
        if repair:
            cache, reused, repaired, _ = join_rows(lm, [parts], *repair, ids=prompt.ids)
            recomputed_share = float(repaired.sum() / reused.sum()) if reused.any() else 1.0
        else:
            capacity = round_up_length(prompt.prompt_ends[0])
            cache = prefill_prompts(lm.model.flatten_parts(), prompt, prompt.prompt_ends, capacity)
        list(decode_examples(lm, attach_cache(lm, prompt, cache), [Plan(())], 1, np.zeros(0), 1))
        return PromptCache(cache, recomputed_share, 1000 * (time.perf_counter() - start))

    release_excess_programs()
    with retain_programs():
        program_count, result = count_programs(), run_timed()
        return result if count_programs() == program_count else run_timed()  # the first included compilation


def concatenate_caches(caches: Sequence[Cache]) -> Cache:
    """Return one cache with the rows of all `caches`."""
    capacity = max(cache.capacity for cache in caches)
    layers = tuple(
        _concatenate_rows([layer.grow_capacity(capacity) for layer in row_layers])
        for row_layers in zip(*(cache.layers for cache in caches), strict=True)
    )
    rest = _concatenate_rows([cache.drop_layers().grow_capacity(capacity) for cache in caches])
    return replace(rest, layers=layers)


@jax.jit
def _concatenate_rows(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *trees)


def _split_prompt(store: PassageStore, prompt: Examples) -> list[Chunk | list[int]]:
    """Return the tokens before step 0, with a chunk for each passage."""
    assert prompt.spans is not None
    tokens, parts, start = prompt.tokens[0][: prompt.prompt_ends[0]], list[Chunk | list[int]](), 0
    spans = [
        slice(span.start, span.stop) for span in prompt.spans[0]["passage"] if tokens[span.start : span.stop]
    ]
    for span, chunk in zip(spans, store.load_chunks([tuple(tokens[span]) for span in spans]), strict=True):
        parts += [tokens[start : span.start], chunk]
        start = span.stop
    return [*parts, tokens[start:]]
