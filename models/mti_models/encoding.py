"""The inputs and outputs of an encoder's pass, and the cross-attention entries that a decoder derives."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from mti_models.cache.model_cache import Cache, EncoderOutput
from mti_models.cache.token_batch import TokenBatch
from mti_models.forward import run_layers
from mti_models.layers.attention import CrossAttention
from mti_models.layers.embedding import Embedder, Hidden
from mti_models.layers.output_heads import Unembedding
from mti_models.transformer import Transformer

_PADDING_LOGIT = -1e9  # finite, since -inf would make a divergence NaN

_normalize = jax.jit(Unembedding.normalize)
build_cross_cache = jax.jit(CrossAttention.build_cache)


@jax.jit
def embed_sequences(
    embedder: Embedder, tokens: Array, token_counts: Array, token_types: Array | None = None
) -> tuple[Hidden, TokenBatch]:
    ordinals = jnp.broadcast_to(jnp.arange(tokens.shape[1], dtype=jnp.int32), tokens.shape)
    token_batch = TokenBatch.build(
        ordinals, ordinals < token_counts[:, None], jnp.zeros_like(token_counts, bool)
    )
    return embedder.embed_inputs(tokens, token_batch, token_types=token_types), token_batch


def count_output_tokens(model: Transformer) -> int | None:
    """Return `output_tokens` for a pass to the head's logits: a classifier reads only the first token."""
    return 1 if model.config.head == "classes" else None


@jax.jit(static_argnames="pooled")
def compute_head_outputs(
    unembedding: Unembedding, hidden: Hidden, token_batch: TokenBatch, pooled: bool = False
) -> Array:
    """Return the mean hidden state, (batch, classes) logits, or (batch, 2, tokens) logits of a span."""
    if pooled:
        return unembedding.normalize(hidden).mean(1, where=token_batch.token_mask[..., None])
    if unembedding.head.kind == "classes":
        return unembedding.compute_logits(hidden[:, 0])
    return jnp.where(token_batch.token_mask[:, None], unembedding.compute_logits(hidden).mT, _PADDING_LOGIT)


def encode_source(
    model: Transformer, tokens: Int[ArrayLike, "batch tokens"], token_counts: Int[ArrayLike, "batch"]
) -> EncoderOutput:
    """Run the encoder of an encoder-decoder."""
    encoder = model.encoder
    assert encoder is not None
    hidden, token_batch = embed_sequences(encoder.embedder, *model.mesh.shard_batch((tokens, token_counts)))
    hidden = run_layers(encoder.blocks, hidden, token_batch).hidden
    return EncoderOutput(_normalize(encoder.unembedding, hidden), token_batch.token_mask)


def attach_source(model: Transformer, cache: Cache, source: EncoderOutput) -> Cache:
    """Give each of the decoder's layers its cross-attention entries."""
    layers = tuple(
        replace(layer, cross=build_cross_cache(block.cross_attention, source))
        for block, layer in zip(model.blocks, cache.layers, strict=True)
    )
    return replace(cache, layers=layers, source=source)
