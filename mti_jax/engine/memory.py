"""The memory model: what one batch allocates on each device, besides the weights. It reads only shapes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from mti_jax.core.padding import round_up_length
from mti_jax.engine.edits import create_layer_states
from mti_jax.engine.plan import Plan
from mti_models.cache.layer_cache import LayerCache
from mti_models.config import LayerConfig, TransformerConfig
from mti_models.device_memory import require_memory, suggest_smaller_weights
from mti_models.ops.attention_types import AttentionSource
from mti_models.ops.backend import get_backend
from mti_models.prefill import get_empty_states
from mti_models.sharding import DeviceMesh
from mti_models.transformer import Transformer

_FLOAT_BYTES = 4  # activations are float32, whatever the dtype of the weights
_LOGIT_COPIES = 3  # such as the logits, their exponentials, and the clean run's or a cotangent
_RECURRENT_COPIES = 2  # that interventions may hold of a recurrent state: as written, and as edited
_PATCH_SCORE_COPIES = 4  # per slot: scores and weights, of the stored entry and of the donor's
_HOOK_REFERENCE_CAPACITY = 256  # `init` is traced at this capacity only, and its size is scaled


class Workload(NamedTuple):
    """The shapes of one batch. Token counts are per row.

    Attributes:
        kind: "encode" makes no logits. "score" feeds known tokens in layer-major order, and "score_steps"
            feeds them step by step. "generate" samples. "train" records a pass on a tape.
            "patch" takes one step, in which all settings read one cache. "differentiate" takes one on a tape,
            in which each setting has a cache and that cache's gradient.
        capacity: The cache's slots, including those of cross-attention.
        pass_tokens: Those that go through a block at once, without being stored.
        prompt_tokens: Those that are prefilled, in chunks.
        source_tokens: Those that an encoder-decoder's encoder reads.
        image_tokens: The placeholders of a row's images.
        setting_count: How many stacked settings run at once.
        cache_copies: How many more caches a row has than one for each setting that steps: a shared prefill,
            the copy that a reply updates, or forks.
        rows_per_prompt: The mean number of rows that copy their cache from one prefilled prompt.
        hook_bytes: From `count_hook_bytes`.
        query_counts: From `find_query_counts`.
        rematerialize: Whether a tape saves only the input of each block.
    """

    kind: Literal["encode", "score", "score_steps", "generate", "train", "patch", "differentiate"]
    capacity: int = 0
    pass_tokens: int = 1
    prompt_tokens: int = 0
    source_tokens: int = 0
    image_tokens: int = 0
    row_count: int = 1
    setting_count: int = 1
    cache_copies: int = 0
    hook_bytes: float = 0
    rematerialize: bool = False
    rows_per_prompt: float = 1
    query_counts: Mapping[int, int | None] = MappingProxyType({})

    @property
    def is_stepwise(self) -> bool:
        return self.kind in ("score_steps", "generate")

    @property
    def uses_tape(self) -> bool:
        return self.kind in ("train", "differentiate")

    def clip_tokens(self, max_tokens: int) -> Self:
        """Return the workload of rows that have at most `max_tokens` tokens."""
        names = ("capacity", "pass_tokens", "prompt_tokens", "source_tokens", "image_tokens")
        clipped: dict[str, Any] = {name: int(min(getattr(self, name), max_tokens)) for name in names}
        return self._replace(**clipped)

    def minimize(self) -> Self:
        """Return the form that the engine falls back to by itself when memory is short."""
        return self._replace(setting_count=1, rematerialize=True)


class MemoryEstimate(NamedTuple):
    """Bytes on each device."""

    cache: int
    hook_states: int
    image_vectors: int
    hidden_states: int  # that outlive a block
    residuals: int  # on a tape
    # Intermediate arrays. Blocks and the output head never run at the same time.
    block: int
    logits: int

    @property
    def total(self) -> int:
        return sum(self) - min(self.block, self.logits)


def estimate_memory(model: Transformer, workload: Workload) -> MemoryEstimate:
    """Estimate the peak of the arrays that `workload` allocates. `model` needn't have weights."""
    config, mesh = model.config, model.mesh
    row_count = -(-workload.row_count // mesh.replica_count)
    run_count = row_count * workload.setting_count
    cache_count = (run_count if workload.is_stepwise else row_count) + row_count * workload.cache_copies
    if workload.kind == "differentiate":
        cache_count += 2 * run_count
    states = get_empty_states(model)
    layer_bytes = {layer: state.count_row_bytes(workload.capacity) for layer, state in states.items()}
    prompt_count = row_count / workload.rows_per_prompt if workload.rows_per_prompt > 1 else 0
    row_bytes = sum(map(layer_bytes.__getitem__, config.layers)) + _count_query_bytes(model, workload)
    cache_bytes = (cache_count + prompt_count) * row_bytes
    hook_bytes = run_count * workload.capacity * workload.hook_bytes
    if workload.is_stepwise:
        fixed_bytes = sum(states[layer].count_row_bytes(0) for layer in config.layers)
        hook_bytes += run_count * _RECURRENT_COPIES * fixed_bytes

    token_bytes = _FLOAT_BYTES * config.hidden_size
    held_passes = 2 + workload.setting_count  # with the clean run's output, and the input of a plan's layer
    hidden_bytes = token_bytes * (
        row_count * held_passes * workload.pass_tokens + cache_count * workload.source_tokens
    )
    # An image's table is built on the host and then copied.
    planes = 1 + len(config.vision.deepstack_layers) if config.vision else 1
    image_bytes = 2 * row_count * planes * token_bytes * round_up_length(workload.image_tokens, unit=64)

    block_bytes = _count_peak_block_bytes(model, workload, row_count, max(layer_bytes.values()))
    residual_bytes = run_count * _count_residual_bytes(config, workload) if workload.uses_tape else 0
    return MemoryEstimate(
        cache=int(cache_bytes // mesh.shard_count),
        hook_states=int(hook_bytes // mesh.shard_count),
        image_vectors=int(image_bytes),
        hidden_states=int(hidden_bytes),
        residuals=int(residual_bytes // mesh.shard_count),
        block=int(block_bytes // mesh.shard_count),
        logits=int(_count_logit_bytes(config, workload, run_count)),
    )


def check_memory(
    model: Transformer, workload: Workload, remedy: str = "lower batch_size", row_count: int | None = None
) -> None:
    """Raise `MTIError` if `workload` can't fit. `row_count`, for the message, excludes rows of padding."""
    row_count, token_count = row_count or workload.row_count, workload.capacity + workload.pass_tokens - 1
    if row_count <= model.mesh.replica_count:
        remedy = f"use fewer tokens, or {suggest_smaller_weights(model.dtype)}"
    rows = f"{row_count:,} rows" if row_count > 1 else "a row"
    require_memory(
        estimate_memory(model, workload.minimize()).total, f"{rows} of {token_count:,} tokens", remedy
    )


def count_hook_bytes(model: Transformer, plans: Iterable[Plan], recording: bool) -> float:
    """Return the most bytes per row and slot that the interventions of any one plan add to a cache."""
    states, totals = get_empty_states(model), [0]
    for plan in plans:
        total = 0
        # Transient and non-local edits are made in a copy, and an attack's search also needs its cotangent.
        has_search = any(not (bound.is_defense or bound.intervention.local) for bound in plan.interventions)
        copy_count = has_search + (plan.has_edit_kind("transient") or not plan.is_local)
        similar_layers = defaultdict(list)  # by configuration and interventions
        for index in plan.layers:
            is_edited = tuple(index in bound.layers for bound in plan.interventions)
            if not model.config.layers[index].is_recurrent:  # its size doesn't depend on the slots
                similar_layers[model.config.layers[index], is_edited].append(index)
        for (layer, _), indices in similar_layers.items():
            state, layer_plan = states[layer], plan.select_layer(indices[0])
            resized = _grow_state.eval_shape(layer_plan, state)
            arrays = create_layer_states.eval_shape(layer_plan, resized, recording), resized.head_until
            state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))
            copy_bytes = copy_count * state.count_row_bytes(_HOOK_REFERENCE_CAPACITY)
            total += len(indices) * (state_bytes + copy_bytes)
        totals.append(total)
    return max(totals) / _HOOK_REFERENCE_CAPACITY


@jax.jit
def _grow_state(layer_plan: Plan, state: LayerCache) -> LayerCache:
    return layer_plan.allocate_layer_fields(0, state).grow_capacity(_HOOK_REFERENCE_CAPACITY)


def _count_query_bytes(model: Transformer, workload: Workload) -> int:
    """Return the size of one row's recorded queries."""
    states, total = get_empty_states(model), 0
    for (layer, count), layer_count in Counter(
        (model.config.layers[index], count) for index, count in workload.query_counts.items()
    ).items():
        queries = _allocate_queries.eval_shape(states[layer], count).queries
        total += layer_count * queries.count_row_bytes(workload.capacity)
    return total


_allocate_queries = jax.jit(LayerCache.allocate_queries, static_argnums=1)


def _count_logit_bytes(config: TransformerConfig, workload: Workload, run_count: int) -> int:
    backend, token_count = get_backend(), run_count * workload.pass_tokens
    if workload.kind == "encode" or config.head != "tokens":
        return 0
    if workload.kind not in ("score", "score_steps"):
        row_count = min(token_count, backend.max_logit_rows) if workload.kind == "train" else run_count
        return _FLOAT_BYTES * _LOGIT_COPIES * row_count * config.vocab_size
    # Scoring may take the vocabulary in chunks, for each of which it gathers the head's weights.
    chunk_size = min(config.vocab_size, backend.vocab_chunk_size or config.vocab_size)
    row_count = min(token_count, backend.max_comparison_rows)
    vector_count = (1 + workload.setting_count) * row_count + chunk_size * (chunk_size < config.vocab_size)
    return _FLOAT_BYTES * (_LOGIT_COPIES * row_count * chunk_size + vector_count * config.hidden_size)


def _count_peak_block_bytes(model: Transformer, workload: Workload, row_count: int, layer_bytes: int) -> int:
    """Return the largest need of any block in the workload. `layer_bytes` is one row of one layer's state."""
    config, backend, capacity = model.config, get_backend(), workload.capacity
    run_count, width = row_count * workload.setting_count, workload.pass_tokens
    if workload.is_stepwise:
        # Attention that isn't fused copies the masked values, and a hook may copy the keys.
        peaks = [_count_block_bytes(model, config, run_count, 1, capacity) + run_count * layer_bytes]
        peaks.append(_count_block_bytes(model, config, row_count, width, capacity))
    elif workload.kind == "patch":
        # Attention reads the donor's entries too, and isn't fused. Each setting copies a recurrent state.
        state_bytes = max(state.count_row_bytes(0) for state in get_empty_states(model).values())
        score_bytes = (
            _FLOAT_BYTES * max(layer.heads for layer in config.layers) * _PATCH_SCORE_COPIES * capacity
        )
        peaks = [_count_block_bytes(model, config, run_count, 1, 0) + 2 * row_count * layer_bytes]
        peaks[0] += run_count * (score_bytes + _RECURRENT_COPIES * state_bytes)
    else:
        # A pass concatenates the stored entries with the new ones.
        entry_count = capacity + width
        peaks = [_count_block_bytes(model, config, run_count, width, entry_count) + run_count * layer_bytes]
    if prompt_width := min(workload.prompt_tokens, backend.prefill_chunk_tokens):
        chunk_rows = row_count
        if backend.row_chunk_tokens:
            # Shared prompts are packed, and a packed pass isn't split into chunks of rows.
            chunk_tokens = (
                backend.max_pass_tokens if workload.rows_per_prompt > 1 else backend.row_chunk_tokens
            )
            chunk_rows = min(row_count, max(1, chunk_tokens // prompt_width))
        stream_bytes = 2 * row_count * prompt_width * _FLOAT_BYTES * config.hidden_size
        state_bytes = row_count * layer_bytes  # chunks of rows are stacked into a new state
        peaks.append(
            _count_block_bytes(model, config, chunk_rows, prompt_width, capacity) + stream_bytes + state_bytes
        )
    if config.encoder and (source_width := workload.source_tokens):
        source_rows = min(row_count, max(1, backend.max_pass_tokens // source_width))
        peaks.append(_count_block_bytes(model, config.encoder, source_rows, source_width, source_width))
    for vision_config, patch_count in _list_passes(config, workload)[1:]:
        image_count = row_count if workload.kind == "train" else 1
        peaks.append(_count_block_bytes(model, vision_config, image_count, patch_count, patch_count))
    return max(peaks) * (2 if workload.uses_tape else 1)  # each array has a cotangent


def _count_block_bytes(
    model: Transformer, config: TransformerConfig, row_count: int, width: int, entry_count: int
) -> int:
    """Return the intermediate arrays of one block of `config`, in which each query reads `entry_count`."""
    return max(
        _count_layer_bytes(model, config, layer, row_count, width, entry_count)
        for layer in set(config.layers)
    )


def _count_layer_bytes(
    model: Transformer,
    config: TransformerConfig,
    layer: LayerConfig,
    row_count: int,
    width: int,
    entry_count: int,
) -> int:
    token_floats = config.hidden_size + (layer.mixer.count_token_floats(config, layer) if layer.mixer else 0)
    if layer.feed_forward:
        token_floats += layer.feed_forward.count_token_floats(config, layer)
    else:
        token_floats += (2 + config.gated_mlp) * config.mlp_size
    score_floats = 0
    if not layer.is_recurrent and not _has_fused_attention(model, layer, row_count, width, entry_count):
        score_floats = 2 * layer.heads * min(width, get_backend().query_chunk_size) * entry_count
    bias_floats = layer.heads * width * entry_count if layer.buckets else 0
    return _FLOAT_BYTES * row_count * (width * token_floats + score_floats + bias_floats)


def _has_fused_attention(
    model: Transformer, layer: LayerConfig, row_count: int, width: int, entry_count: int
) -> bool:
    if layer.buckets or model.mesh != DeviceMesh() or not (row_count and width and entry_count):
        return False
    query: Any = jax.ShapeDtypeStruct((row_count, layer.heads, width, layer.head_dim), np.float32)
    entries: Any = jax.ShapeDtypeStruct((row_count, layer.kv_heads, entry_count, layer.head_dim), model.dtype)
    intervals: Any = jax.ShapeDtypeStruct((row_count, entry_count), np.int32)
    source = AttentionSource(entries, entries, intervals, intervals)
    return get_backend().select_attention_kernel(query, source) is not None


def _list_passes(config: TransformerConfig, workload: Workload) -> list[tuple[TransformerConfig, int]]:
    """Return the transformers that a row goes through, with its token count in each."""
    passes = [(config, workload.pass_tokens)]
    if workload.image_tokens and config.vision and config.vision.transformer:
        passes.append((config.vision.transformer, workload.image_tokens * config.vision.merge**2))
    return passes


def count_widest_pass(config: TransformerConfig, workload: Workload) -> int:
    """Return the most tokens of a row, or patches of its images, that a block processes at once."""
    return max(width for _, width in _list_passes(config, workload))


def _count_residual_bytes(config: TransformerConfig, workload: Workload) -> int:
    """Return what a tape holds for one row: each block's input, and the outputs of its products."""
    total = 0
    for pass_config, width in _list_passes(config, workload):
        mlp_floats = (1 + pass_config.gated_mlp) * pass_config.mlp_size
        product_floats = [
            2 * (layer.heads + layer.kv_heads) * layer.head_dim
            + pass_config.hidden_size
            + (
                layer.feed_forward.count_token_floats(pass_config, layer)
                if layer.feed_forward
                else mlp_floats
            )
            for layer in pass_config.layers
        ]
        saved_floats = 0 if workload.rematerialize else sum(product_floats)
        total += width * (saved_floats + len(pass_config.layers) * pass_config.hidden_size)
    return _FLOAT_BYTES * total
