"""Attention for a pass that computes a tainted chunk, and the conversation that reuses it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from mti_jax.persistence.training.probe_hooks import ProbeHooks
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.token_batch import TokenBatch
from mti_models.layers.token_mixer import LayerOptions, MixResult


class ChunkHooks(struct.PyTreeNode):
    """`LayerHooks` for the tokens [prefix] [chunk] [rest], where the state precedes the chunk.

        prefix, chunk    attend to each other, and not to the state, as in `prefill_chunks`
        rest             attends to the state, the chunk and itself, as after `join_chunks`

    The token batch has the conversation's positions, so those of the prefix may be negative. RoPE scores
    depend only on differences of positions, so the chunk's keys equal those that `move_chunk` rotates. The
    ordinals include the prefix. The state needs slots for the chunk.
    """

    prefix_length: int = struct.field(pytree_node=False)
    chunk_length: int = struct.field(pytree_node=False)
    probe_hooks: ProbeHooks | None = None  # for the rest

    @property
    def is_rowwise(self) -> bool:
        return self.probe_hooks is None

    def __call__(
        self,
        mixer: Any,
        projections: Any,
        token_batch: TokenBatch,
        state: LayerCache,
        options: LayerOptions,
        hook_state: None,
    ) -> MixResult:
        def select_tokens(tokens: slice, ordinal_shift: int) -> tuple[Any, TokenBatch]:
            selected = token_batch.select_tokens(tokens)
            selected = selected._replace(ordinals=selected.ordinals + ordinal_shift)
            return jax.tree.map(lambda heads: heads[:, :, tokens], projections), selected

        start, stop = self.prefix_length, self.prefix_length + self.chunk_length
        masked_state = replace(state, until=jnp.zeros_like(state.until))
        cached = mixer.mix(*select_tokens(slice(stop), 0), masked_state, options)
        chunk_projections, chunk_batch = select_tokens(slice(start, stop), -start)
        joined_state = state.write_entries(chunk_batch, chunk_projections.entries)
        inputs = *select_tokens(slice(stop, None), -start), joined_state, options
        reusing = self.probe_hooks(mixer, *inputs, None) if self.probe_hooks else mixer.mix(*inputs)
        return MixResult(jnp.concatenate([cached.output, reusing.output], axis=2), state, {})
