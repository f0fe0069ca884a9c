"""KVzip: score entries by the attention that they get while the model repeats its context."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from mti_jax.compression.attention_reduction import reduce_attention
from mti_jax.compression.eviction_policy import EntryMask, EvictionContext, EvictionPolicy, Scores
from mti_jax.compression.ranking import COUNT_TOLERANCE, compute_priorities, select_highest_across_heads
from mti_jax.compression.replay import (
    Chunk,
    ReplayFormat,
    build_replay_format,
    embed_replay,
    find_first_chunk,
    find_next_chunk,
)
from mti_jax.core.spec import number, static
from mti_jax.interventions.lookahead import Lookahead
from mti_models.cache.indexing import NO_EXPIRY, gather_vectors
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.token_batch import TokenBatch
from mti_models.config import TransformerConfig
from mti_models.errors import MTIError
from mti_models.forward import run_layers
from mti_models.language_model import LanguageModel
from mti_models.layers.attention import Projections, SelfAttention
from mti_models.layers.token_mixer import LayerOptions, MixResult
from mti_models.ops.control_flow import reduce_any_unbatched, run_while, stop_gradients

ScoresByLayer = dict[int, Scores]


class KVzip(EvictionPolicy):
    """Keep what the model reads when it is asked to repeat its context (Kim et al., 2025).

    Each chunk of the context is fed as the answer to that request. An entry's score is the greatest weight
    that it gets in that pass. One threshold spans all layers and heads, so their entry counts differ.

    The context and one chunk must fit in the model's context length. Soft prompts and images are repeated at
    the positions of text, and hidden tokens are skipped. As in kvpress, the total budget is rounded up, and
    the chat template's default prefix isn't repeated, so it is evicted first, except for the sinks.

    Args:
        chunk_size: How many tokens of the context each pass repeats.
        sink_count: How many of the first tokens stay, and enter the softmax of every pass.
    """

    chunk_size: int = number(default=2048, low=1, high=2**30, traced=False)
    sink_count: int = number(default=4, traced=False)
    _replay: ReplayFormat | None = static(default=None, kw_only=True, repr=False)  # set by `bind`

    local = False

    def bind(self, lm: LanguageModel, layers: tuple[int, ...]) -> Self:
        lm.require("KVzip, which asks the model to repeat its context,", "decoder")
        if lm.tokenizer is None:
            raise MTIError(
                f"KVzip tokenizes a request to repeat the context, but {lm.name} has no tokenizer; add its "
                "tokenizer.json, or use another policy"
            )
        return replace(super().bind(lm, layers), _replay=build_replay_format(lm, self.chunk_size))

    def check_length(self, config: TransformerConfig, length: int) -> None:
        assert self._replay is not None
        if length + (replay_count := self._replay.count_tokens(length)) > config.context:
            max_chunk_size = config.context - length - len(self._replay.later_header)
            remedy = f"set chunk_size to at most {max_chunk_size}, or " * (max_chunk_size > 0)
            raise MTIError(
                f"KVzip(chunk_size={self.chunk_size}) feeds {replay_count} tokens after the {length} stored "
                f"ones, but the model's context is {config.context} tokens; {remedy}shorten the prompt"
            )

    def compute_keep_masks(
        self, contexts: Mapping[int, EvictionContext], lookahead: Lookahead, row_mask: Bool[Array, "batch"]
    ) -> dict[int, EntryMask]:
        replay, (model, cache) = self._replay, stop_gradients((lookahead.model, lookahead.cache))
        assert replay is not None
        hidden_mask = _find_hidden_tokens([context.until for context in contexts.values()], cache.length)

        def score_chunk(carry: tuple[Chunk, ScoresByLayer]) -> tuple[Chunk, ScoresByLayer]:
            chunk, scores = carry
            hooks = _ScoringHooks(chunk.starts, chunk.stops, self.chunk_size, self.sink_count)
            hidden, token_batch = embed_replay(
                replay, model.embedder, cache.drop_layers(), chunk, hidden_mask
            )
            results = run_layers(
                model.blocks,
                hidden,
                token_batch,
                cache.layers,
                layer_range=range(max(scores) + 1),
                hooks=dict.fromkeys(scores, hooks),
                hook_states=scores,
            )
            scores = {index: results.hook_states[index] for index in scores}
            return find_next_chunk(replay, chunk, cache.length), scores

        zeros = {index: np.zeros(context.mask.shape, np.float32) for index, context in contexts.items()}
        carry = find_first_chunk(replay, cache.drop_layers(), row_mask), jax.device_put(zeros)
        _, scores = run_while(lambda carry: _has_tokens(carry[0]), score_chunk, carry)
        return _select_across_layers(dict(contexts), scores, self.sink_count)


class _ScoringHooks(struct.PyTreeNode):
    """Attends as usual, and writes the scores of the chunk [starts, stops) into its state."""

    starts: Int[Array, "batch"]
    stops: Int[Array, "batch"]
    chunk_size: int = struct.field(pytree_node=False)
    sink_count: int = struct.field(pytree_node=False)

    def __call__(
        self,
        mixer: SelfAttention,
        projections: Projections,
        token_batch: TokenBatch,
        state: LayerCache,
        options: LayerOptions,
        hook_state: Any,
    ) -> MixResult:
        # The softmax spans the sinks before the chunk, the chunk and the replay.
        sink_slots = state.slots[:, : self.sink_count]
        chunk_slots = self.starts[:, None] + state.slots[:, : self.chunk_size]
        sink_slots = jnp.where(sink_slots < self.starts[:, None], sink_slots, NO_EXPIRY)
        chunk_slots = jnp.where(chunk_slots < self.stops[:, None], chunk_slots, NO_EXPIRY)
        slots = jnp.concatenate([sink_slots, chunk_slots], axis=1)
        clipped_slots = jnp.minimum(slots, state.capacity - 1)

        (stored,), new = (
            state.get_stored_sources(token_batch),
            state.get_new_source(token_batch, projections.entries),
        )
        stops = jnp.repeat(stored.stop[:, None], state.config.kv_heads, axis=1)
        stops = stops if stored.head_stop is None else jnp.minimum(stops, stored.head_stop)
        stops = jnp.where(
            slots[:, None] < NO_EXPIRY, jnp.take_along_axis(stops, clipped_slots[:, None], 2), 0
        )
        weights = reduce_attention(
            projections.query.astype(jnp.float32),
            jnp.where(token_batch.token_mask & (token_batch.until != 0), token_batch.ordinals, -1),
            jnp.concatenate([gather_vectors(stored.keys, clipped_slots), new.keys], 2, jnp.float32),
            jnp.concatenate([jnp.zeros_like(slots), new.start], axis=1),
            jnp.concatenate([stops, jnp.repeat(new.stop[:, None], stops.shape[1], axis=1)], axis=2),
            mixer.score_parameters.sinks,
            state.config,
            "max",
        )
        weights = weights[..., sink_slots.shape[1] : slots.shape[1]]
        chunk_scores = weights.reshape(*stops.shape[:2], -1, weights.shape[2]).max(2)
        scores = jax.vmap(lambda old, index, new: old.at[:, index].set(new, mode="drop"))(
            hook_state, chunk_slots, chunk_scores
        )
        return mixer.mix(projections, token_batch, state, options)._replace(hook_state=scores)


@jax.jit
def _find_hidden_tokens(
    until_by_layer: list[Array], length: Int[Array, "batch"]
) -> Bool[Array, "batch slots"]:
    """Return the tokens that every head has dropped, such as a conversation's hidden or removed spans."""
    return jnp.concatenate(until_by_layer, axis=1).max(1) <= length[:, None]


@jax.jit
def _has_tokens(chunk: Chunk) -> Bool[Array, ""]:
    return reduce_any_unbatched(chunk.starts < chunk.stops)


@jax.jit
def _select_across_layers(
    contexts: dict[int, EvictionContext], scores: ScoresByLayer, sink_count: int
) -> dict[int, EntryMask]:
    """Keep the sum of all heads' budgets, rounded up."""
    priorities = [
        compute_priorities(
            jnp.where(context.ordinals < sink_count, jnp.inf, scores[index]),
            context.mask,
            context.protected_mask,
        )
        for index, context in contexts.items()
    ]
    head_counts = [context.config.kv_heads for context in contexts.values()]
    budgets = [
        context.config.kv_heads * jnp.maximum(context.budget - context.length * COUNT_TOLERANCE, 1)
        for context in contexts.values()
    ]
    total = jnp.ceil(jnp.stack(budgets).sum(0)).astype(jnp.int32)
    keep_mask = select_highest_across_heads(jnp.concatenate(priorities, axis=1), total)
    return dict(zip(contexts, jnp.split(keep_mask, np.cumsum(head_counts)[:-1], axis=1), strict=True))
