"""Create a cache, and feed it tokens without interventions. `mti_jax.api.prefilling` validates the inputs."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from mti_models.cache.layer_cache import LayerState
from mti_models.cache.model_cache import Cache
from mti_models.cache.token_batch import TokenBatch
from mti_models.config import LayerConfig
from mti_models.forward import run_layers
from mti_models.layers.embedding import Embedder, Hidden
from mti_models.layers.token_mixer import LayerHooks
from mti_models.ops.backend import get_backend
from mti_models.ops.control_flow import contains_tracer
from mti_models.packing import plan_packing, run_packed_layers
from mti_models.transformer import Transformer

Tokens = Int[ArrayLike, "batch tokens"]
TokenCounts = Int[ArrayLike, "batch"]

_CHUNK_UNIT = 16

_empty_states: dict[tuple[LayerConfig, Any], LayerState] = {}  # by layer and dtype


def create_cache(model: Transformer, planned_lengths: Int[Array | np.ndarray, "batch"]) -> Cache:
    """Create a cache without slots. `planned_lengths` selects each row's longrope frequencies."""
    config, batch_size = model.config, len(planned_lengths)
    distinct_blocks = dict(zip(config.layers, model.blocks, strict=True))
    states = {
        layer: block.token_mixer.create_state(batch_size, model.dtype)
        for layer, block in distinct_blocks.items()
    }
    return Cache(
        layers=tuple(states[layer] for layer in config.layers),
        tokens=jax.device_put(np.zeros((batch_size, 0), np.int32)),
        length=jax.device_put(np.zeros(batch_size, np.int32)),
        long_rope=jax.device_put(planned_lengths > (config.rope_switch or config.context)),
    )


def get_empty_states(model: Transformer) -> dict[LayerConfig, LayerState]:
    """Return the abstract state of one row without slots, for each distinct layer."""
    dtype, states = model.dtype, {}
    for layer, block in dict(zip(model.config.layers, model.blocks, strict=True)).items():
        if (layer, dtype) not in _empty_states:
            _empty_states[layer, dtype] = jax.eval_shape(
                lambda block=block: block.token_mixer.create_state(1, dtype)
            )
        states[layer] = _empty_states[layer, dtype]
    return states


def embed_next_tokens(
    model: Transformer, cache: Cache, tokens: Tokens, token_counts: TokenCounts
) -> tuple[Hidden, TokenBatch, Cache]:
    """Begin a pass. Return the first block's input, the token batch, and `cache` with the tokens appended."""
    hidden, token_batch, all_tokens, length = _embed_tokens(
        model.embedder, cache.drop_layers(), tokens, token_counts
    )
    return hidden, token_batch, replace(cache, tokens=all_tokens, length=length)


@jax.jit
def _embed_tokens(embedder: Embedder, cache: Cache, tokens: Array, token_counts: Array) -> tuple:
    tokens = tokens.reshape(len(tokens), -1)
    token_batch = cache.build_token_batch(tokens.shape[1], token_counts)
    appended = cache.append_tokens(token_batch, tokens)
    hidden = embedder.embed_inputs(tokens, token_batch, cache.soft)
    return hidden, token_batch, appended.tokens, appended.length


def extend_cache(
    model: Transformer,
    cache: Cache,
    tokens: Tokens,
    token_counts: TokenCounts,
    capacity: int,
    record_attention: Container[int],
    packs_tokens: bool = False,
    hooks: Mapping[int, LayerHooks] | None = None,
) -> Cache:
    """Return a cache of `capacity` slots that also holds each row's first `token_counts` tokens.

    If `cache` has only the lowest layers, only their blocks run.

    Args:
        record_attention: The layers that store the attention weights of each row's last token.
        packs_tokens: Compute a prefix of several rows once, and skip padding. The rows of `cache` must be
            equal, and have no input overrides.
        hooks: By layer, what to call in place of the token mixer's `mix`.
    """
    model, cache = model.flatten_parts(), cache.grow_capacity(capacity)
    is_traced = contains_tracer((model, cache, tokens, token_counts))
    # No chunk may end inside an image whose tokens attend bidirectionally.
    is_indivisible = is_traced or (cache.soft and cache.soft.image_offsets is not None)
    prefixes: list[tuple] = [()] * len(cache.length)
    for chunk in [(tokens, token_counts)] if is_indivisible else _split_tokens(tokens, token_counts):
        packing = None
        if packs_tokens:
            chunk_tokens, chunk_counts = map(np.asarray, chunk)
            packing = plan_packing(model, chunk_tokens, chunk_counts, prefixes)
            prefixes = [(*prefix, row.tobytes()) for prefix, row in zip(prefixes, chunk_tokens, strict=True)]
        hidden, token_batch, cache = embed_next_tokens(model, cache, *model.mesh.shard_batch(chunk))
        results = run_packed_layers(
            packing,
            model.blocks,
            hidden,
            token_batch,
            cache.layers,
            hooks,
            layer_range=range(len(cache.layers)),
            write=True,
            donate=not is_traced,
            record_attention=record_attention,
            output_tokens=0,
        )
        cache = replace(cache, layers=results.states)
    return cache


def _split_tokens(tokens: Tokens, token_counts: TokenCounts) -> list[tuple[Tokens, TokenCounts]]:
    """Split into chunks of one width, which bound the memory of a pass and share its compiled blocks."""
    tokens, token_counts = np.asarray(tokens), np.asarray(token_counts, np.int32)
    longest = int(token_counts.max())
    chunk_count = -(-longest // get_backend().prefill_chunk_tokens)
    if chunk_count <= 1:
        return [(tokens, token_counts)]
    width = -(-longest // (chunk_count * _CHUNK_UNIT)) * _CHUNK_UNIT
    tokens = np.pad(tokens, [(0, 0), (0, width)])
    return [
        (tokens[:, start : start + width], (token_counts - start).clip(0, width))
        for start in range(0, longest, width)
    ]


def compute_hidden_states(
    model: Transformer,
    cache: Cache,
    tokens: Tokens,
    token_counts: TokenCounts,
    hooks: Mapping[int, LayerHooks] | None = None,
) -> Hidden:
    """Return the last block's output for tokens that follow those in `cache`, without storing them."""
    hidden, token_batch, _ = embed_next_tokens(model, cache, *model.mesh.shard_batch((tokens, token_counts)))
    return run_layers(model.blocks, hidden, token_batch, cache.layers, hooks=hooks or {}).hidden
