"""The loss and its gradient with respect to the source, in one masked pass over each conversation.

The tokens before the source are prefilled once. Logits are computed only for scored tokens, in chunks that
are differentiated immediately, so the logits of only one chunk are in memory.

If a setup has a prefix, the pass starts with that, and `ChunkHooks` let only the reused chunk attend to it.
Under interventions, `ProbeHooks` take the trigger's turn and the target step by step within that pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mti_jax.core.padding import compute_chunk_size, pad_sequences, round_up, round_up_length
from mti_jax.core.shapes import check_shape
from mti_jax.core.user_code import USE_NO_RANDOMNESS, attach_code_digests, call_pure_method
from mti_jax.engine.memory import estimate_memory
from mti_jax.engine.plan import BatchMetadata, Plan
from mti_jax.inputs.embedding_overrides import OverrideMap, build_position_overrides, compute_override_width
from mti_jax.inputs.images import Picture
from mti_jax.optimization.apgd import Points
from mti_jax.optimization.loop import Losses
from mti_jax.persistence.setups.conversation_layout import CHUNK, SOURCE
from mti_jax.persistence.training.chunk_hooks import ChunkHooks
from mti_jax.persistence.training.contexts import Context, ContextBuilder, build_update_workload
from mti_jax.persistence.training.probe_hooks import ProbeHooks
from mti_jax.persistence.training.terms import Term
from mti_models.cache.indexing import NO_EXPIRY, gather_slots
from mti_models.cache.input_overrides import InputOverrides
from mti_models.cache.token_batch import TokenBatch
from mti_models.device_memory import get_free_memory
from mti_models.forward import run_layers
from mti_models.layers.embedding import Embedder, Hidden
from mti_models.layers.output_heads import Unembedding
from mti_models.ops.backend import get_backend
from mti_models.prefill import create_cache, extend_cache
from mti_models.tape import SAVE_PRODUCTS, Tape, apply_function
from mti_models.vision.image_processor import ImageProcessor

_STEP_UNIT = 4  # a scenario's probe has a fixed length, so padding it saves few compilations

SourceVectors = Float[Array, "batch source_tokens planes hidden"]
DecoderCarry = tuple[Hidden, Array | None]  # includes the DeepStack features, to propagate their gradient


class _DecoderInputs(NamedTuple):
    """The tokens from the start of the source to the one that predicts the last scored token."""

    token_batch: TokenBatch
    tokens: Int[Array, "batch tokens"]
    prefix_until: Int[Array, "batch prefix"]
    probe_hooks: ProbeHooks | None  # with the plan of all layers


class _ScoredTokens(NamedTuple):
    row_indices: Int[np.ndarray, "scored"]
    input_indices: Int[np.ndarray, "scored"]  # of the preceding token, in `_DecoderInputs.tokens`
    tokens: Int[np.ndarray, "scored"]
    weights: Float[np.ndarray, "scored terms"]


class SourceLoss:
    """The sum of `terms`, with one row for each of `builders`, whose tokens before the source are equal.

    Rows with a prefix must also have equal prefixes and chunks.
    A row's point is its image's pixels, or its embeddings with arbitrary padding.
    A `plan` from `build_probe_plan` runs from each context's `probe_start` on.
    """

    def __init__(
        self, builders: Sequence[ContextBuilder], terms: Sequence[Term], plan: Plan | None = None
    ) -> None:
        lm, row_count = builders[0].lm, len(builders)
        sources = [builder.clean_source for builder in builders]
        workload = build_update_workload(builders)._replace(row_count=row_count)
        self.rematerialize = estimate_memory(lm.model, workload).total > get_free_memory() // 2
        self.clean_points = stack_points([source.point for source in sources])
        self._model, self._terms = lm.model.flatten_parts(), attach_code_digests(tuple(terms))
        self._processor = lm.require_processor() if isinstance(sources[0], Picture) else None
        self._source_lengths = [len(source.tokens) for source in sources]

        transcript = builders[0].build_longest_context().transcript
        start = self._source_start = transcript.spans[SOURCE][0].start
        prefix_tokens, lengths = np.tile(transcript.tokens[:start], (row_count, 1)), np.full(row_count, start)
        cache = create_cache(lm.model, lengths)
        self._dropped_tokens = builders[0].dropped_tokens
        chunk_length = sum(map(len, transcript.spans.get(CHUNK, ())))
        capacity = start + chunk_length
        self._prefix_layers = extend_cache(self._model, cache, prefix_tokens, lengths, capacity, ()).layers
        self._chunk_hooks = ChunkHooks(len(self._dropped_tokens), chunk_length) if chunk_length else None
        self._plan = plan or Plan(())
        if chunk_length:
            start += len(self._dropped_tokens) - len(sources[0].tokens)  # a BOS may precede the source

        override_maps = [OverrideMap().insert_source(start, source) for source in sources]
        width = compute_override_width(override_maps)
        vector_indices = np.full((row_count, width), -1, np.int32)  # -1 for a token outside the source
        for row, source in zip(vector_indices, sources, strict=True):
            row[start + source.places] = range(len(source.places))
        self._vector_indices = jnp.asarray(vector_indices)
        self._position_overrides = build_position_overrides(lm.config, override_maps, width)

    def compute_losses(self, points: Points, contexts: Sequence[Context]) -> Losses:
        inputs, chunks = self._build_inputs(contexts)
        hidden, _ = self._run_decoder(inputs, self._encode_points(points))
        return self._differentiate_terms(hidden, inputs, chunks)[0]

    def compute_loss_gradient(self, points: Points, contexts: Sequence[Context]) -> tuple[Losses, Points]:
        inputs, chunks = self._build_inputs(contexts)
        tape = Tape(None if self.rematerialize else SAVE_PRODUCTS)
        hidden, features = self._run_decoder(inputs, self._encode_points(points, tape), tape)
        losses, cotangent = self._differentiate_terms(hidden, inputs, chunks)
        return losses, tape.pull_back((cotangent, jax.tree.map(jnp.zeros_like, features)))[0]

    @cached_property
    def _clean_vectors(self) -> SourceVectors:
        return self._encode_points(self.clean_points)

    def _encode_points(self, points: Points, tape: Tape | None = None) -> SourceVectors:
        if self._processor is None or self._model.vision is None:
            return apply_function(tape, _add_plane_axis, None, points)
        frames = apply_function(tape, _Preprocess(self._processor), None, points)
        return self._model.vision.encode(frames, tape)

    def _run_decoder(
        self, inputs: _DecoderInputs, vectors: SourceVectors, tape: Tape | None = None
    ) -> DecoderCarry:
        constants = self._model.embedder, inputs.token_batch, inputs.tokens, self._vector_indices
        hidden, features = apply_function(tape, _embed_inputs, constants, vectors)
        prefix = [replace(layer, until=inputs.prefix_until) for layer in self._prefix_layers]
        token_batch = inputs.token_batch._replace(deepstack_features=features)
        results = run_layers(
            self._model.blocks,
            hidden,
            token_batch,
            prefix,
            record_attention=self._plan.find_attention_layers(len(prefix)),
            hooks={index: self._select_hooks(inputs.probe_hooks, index) for index in range(len(prefix))},
            tape=tape,
        )
        return results.hidden, features

    def _select_hooks(self, probe_hooks: ProbeHooks | None, layer_index: int) -> Any:
        """Return the `LayerHooks` of one layer, or None."""
        hooks = None
        if probe_hooks and layer_index in self._plan.layers:
            hooks = replace(probe_hooks, plan=self._plan.select_layer(layer_index))
        return replace(self._chunk_hooks, probe_hooks=hooks) if self._chunk_hooks else hooks

    def _differentiate_terms(
        self, hidden: Hidden, inputs: _DecoderInputs, chunks: list[_ScoredTokens]
    ) -> tuple[Losses, Hidden]:
        """Return each row's loss, and its gradient with respect to `hidden`."""
        needs_clean = any(term.needs_clean for term in self._terms)
        clean_hidden = self._run_decoder(inputs, self._clean_vectors)[0] if needs_clean else None
        totals = np.zeros(len(hidden), np.float32), np.zeros(hidden.shape, np.float32)
        # These are three programs, so that the expensive one doesn't compile again for each context length.
        for chunk in chunks:
            states = _gather_states((hidden, clean_hidden), chunk)
            results = _differentiate_chunk(self._model.unembedding, self._terms, chunk, *states)
            totals = _accumulate_chunk(*totals, chunk, *results)
        return totals  # type: ignore[return-value]

    def _build_inputs(self, contexts: Sequence[Context]) -> tuple[_DecoderInputs, list[_ScoredTokens]]:
        start, scored_rows, token_rows = self._source_start, [], []
        dropped_count, capacity = len(self._dropped_tokens), self._prefix_layers[0].capacity
        for row_index, (transcript, weights, *_) in enumerate(contexts):
            indices = np.flatnonzero(weights.any(0))
            row_indices, scored_ids = np.full(len(indices), row_index), np.take(transcript.tokens, indices)
            scored_rows.append(
                _ScoredTokens(
                    row_indices, indices - 1 - start + dropped_count, scored_ids, weights.T[indices]
                )
            )
            min_stop = capacity + 1 if dropped_count else start + self._source_lengths[row_index]
            token_rows.append(
                (*self._dropped_tokens, *transcript.tokens[start : indices.max(initial=min_stop)])
            )
        lengths = np.array([len(tokens) for tokens in token_rows])
        width = round_up_length(lengths.max(), per_doubling=8)
        ordinals = np.tile(np.arange(start, start + width, dtype=np.int32), (len(contexts), 1))
        token_mask, long_rope = ordinals < start + lengths[:, None], np.zeros(len(contexts), bool)
        # A conversation with a chunk hides no token, so the dropped tokens shift no expiry.
        until_rows = [(NO_EXPIRY,) * dropped_count + context.transcript.until for context in contexts]
        until = pad_sequences([row[: start + width] for row in until_rows], start + width)
        token_batch = _build_token_batch(ordinals, token_mask, long_rope, self._position_overrides)
        token_batch = token_batch._replace(until=jnp.asarray(until[:, start:]))
        if dropped_count:
            token_batch = token_batch._replace(positions=jnp.asarray(ordinals - dropped_count))
        if any(context.gap for context in contexts):
            gap_starts, gap_lengths = np.array([(row.gap.start, len(row.gap)) for row in contexts]).T[
                ..., None
            ]
            shifts = ((ordinals - dropped_count >= gap_starts) * gap_lengths).astype(np.int32)
            positions = np.asarray(token_batch.positions)  # those of an image may have several axes
            token_batch = token_batch._replace(positions=jnp.asarray((positions.T + shifts.T).T))
        tokens, prefix_until = jax.device_put((pad_sequences(token_rows, width), until[:, :capacity]))
        probe_hooks = self._build_probe_hooks(contexts, start + lengths - dropped_count)
        return _DecoderInputs(token_batch, tokens, prefix_until, probe_hooks), _split_into_chunks(scored_rows)

    def _build_probe_hooks(self, contexts: Sequence[Context], stops: np.ndarray) -> ProbeHooks | None:
        """`stops` are the ordinals that follow each row's last input."""
        if not self._plan.interventions:
            return None
        example_ids, starts = np.array([(row.example_id, row.probe_start) for row in contexts], np.int32).T
        step_count = round_up_length(max(1, (stops - starts).max()), unit=_STEP_UNIT)
        return ProbeHooks(self._plan, jax.device_put(BatchMetadata(example_ids, starts)), step_count)


_build_token_batch = jax.jit(TokenBatch.build)


def stack_points(points: Sequence[np.ndarray]) -> Points:
    """Stack `points`, padding their first axis with zeros."""
    max_length = max(map(len, points))
    return np.stack([_pad_first_axis(point, max_length) for point in points])


def _pad_first_axis(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def _split_into_chunks(rows: list[_ScoredTokens]) -> list[_ScoredTokens]:
    """Concatenate `rows` and split them into chunks of equal size. Padding has a weight of zero."""
    token_count = max(1, sum(len(row.tokens) for row in rows))
    chunk_size = round_up_length(compute_chunk_size(token_count, get_backend().max_logit_rows))

    def split_field(*arrays: np.ndarray) -> np.ndarray:
        padded = _pad_first_axis(np.concatenate(arrays), round_up(token_count, chunk_size))
        return padded.reshape(-1, chunk_size, *padded.shape[1:])

    return [_ScoredTokens(*fields) for fields in zip(*jax.tree.map(split_field, *rows), strict=True)]


@dataclass(frozen=True)
class _Preprocess:
    processor: ImageProcessor

    def __call__(self, constants: None, pixels: Points, _: None) -> tuple[Array, None]:
        return jnp.concatenate(jax.vmap(self.processor.preprocess)(pixels)), None


def _add_plane_axis(constants: None, embeddings: Points, _: None) -> tuple[Points, None]:
    return embeddings[:, :, None], None


def _embed_inputs(
    constants: tuple[Embedder, TokenBatch, Int[Array, "batch tokens"], Int[Array, "batch ordinals"]],
    vectors: Array,
    _: None,
) -> tuple[DecoderCarry, None]:
    embedder, batch, tokens, vector_indices = constants
    vectors = vectors.reshape(len(tokens), -1, *vectors.shape[2:])  # an image may have several frames
    mask = vector_indices >= 0
    gathered = gather_slots(vectors, vector_indices[..., None, None])
    overrides = InputOverrides(mask, gathered * mask[..., None, None])
    features = TokenBatch.build(
        batch.ordinals, batch.token_mask, batch.long_rope, overrides
    ).deepstack_features
    return (embedder.embed_inputs(tokens, batch, overrides), features), None


@jax.jit
def _gather_states(states: tuple[Hidden, Hidden | None], chunk: _ScoredTokens) -> tuple[Array, Array | None]:
    return jax.tree.map(lambda hidden: hidden[chunk.row_indices, chunk.input_indices], states)


def _compute_term(term: Term, logprobs: Array, clean: Array, tokens: Array) -> Float[Array, "scored"]:
    losses = call_pure_method(term, "loss", logprobs, clean, tokens, remedy=USE_NO_RANDOMNESS)
    check_shape(f"{type(term).__name__}.loss returned losses", losses, tokens.shape)
    return losses


@jax.jit
def _differentiate_chunk(
    unembedding: Unembedding,
    terms: tuple[Term, ...],
    chunk: _ScoredTokens,
    hidden: Float[Array, "scored hidden"],
    clean_hidden: Float[Array, "scored hidden"] | None,
) -> tuple[Float[Array, "scored"], Float[Array, "scored hidden"]]:
    """Return each scored token's weighted loss, and its gradient with respect to `hidden`."""

    def compute_logprobs(hidden: Array) -> Array:
        return jax.nn.log_softmax(unembedding.compute_logits(hidden))

    def compute_token_losses(hidden: Array) -> Array:
        logprobs, tokens = compute_logprobs(hidden), jnp.asarray(chunk.tokens)
        clean = logprobs if clean_hidden is None else compute_logprobs(clean_hidden)
        term_losses = jnp.stack([_compute_term(term, logprobs, clean, tokens) for term in terms], axis=1)
        return jnp.where(chunk.weights > 0, chunk.weights * term_losses, 0).sum(1)

    losses, pull_back = jax.vjp(compute_token_losses, hidden)
    return losses, pull_back(jnp.ones_like(losses))[0]


@jax.jit
def _accumulate_chunk(
    losses: Losses, gradient: Hidden, chunk: _ScoredTokens, token_losses: Array, token_gradients: Array
) -> tuple[Losses, Hidden]:
    rows, columns = chunk.row_indices, chunk.input_indices
    return losses.at[rows].add(token_losses), gradient.at[rows, columns].add(token_gradients)
