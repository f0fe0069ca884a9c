"""The prompts or the cache that `Patch` and `ForeignBlocks` read, and their entries as one table."""

import json
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mti_jax.attacks.selection import Selection
from mti_jax.core.errors import translate_errors
from mti_jax.core.numerics import Vectors
from mti_jax.core.padding import compute_chunk_size, pad_sequences, round_up_length
from mti_jax.inputs.examples import get_lengths
from mti_jax.inputs.tokenization import encode_prompt, normalize_examples
from mti_jax.interventions.base import LayerKind, find_layers
from mti_models.cache.indexing import NO_EXPIRY, pad_axis
from mti_models.cache.model_cache import Cache
from mti_models.device_memory import require_memory
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.backend import get_backend
from mti_models.ops.control_flow import contains_tracer
from mti_models.prefill import create_cache, extend_cache, get_empty_states

_TABLE_COPIES = 3  # the table, a stack of plans, and the setting that is selected from it


class DonorTable(NamedTuple):
    """The donors' vectors in all layers of one kind. Every axis is padded, so that donors share programs."""

    vectors: dict[str, Float[Array, "layers donors kv_heads slots dim"]]  # by target
    entry_mask: Bool[Array, "layers donors slots"]  # false for padding, and for hidden or evicted entries
    lengths: Int[Array, "donors"]
    donor_count: Int[Array, ""]  # without padding
    layer_indices: Int[Array, "model_layers"]  # into the first axis of `vectors`

    def get_lengths(self) -> Int[np.ndarray, "donors"]:
        """Return the token counts without padding. The table must not be traced."""
        return np.asarray(self.lengths)[: int(self.donor_count)]

    def check_examples(self, owner: str, name: str, example_ids: Any) -> None:
        """Raise `MTIError` unless the argument `name` of the class `owner` has a row for each example."""
        if 1 < (donor_count := int(self.donor_count)) <= np.max(example_ids):
            raise MTIError(
                f"example {np.max(example_ids)} has no {name}: {owner} has {donor_count}; give one "
                f"{name} for all examples, or one for each"
            )

    def gather(
        self, selection: Selection, ordinals: Int[Array, "batch selected"], wraps: bool = False
    ) -> tuple[Vectors, Bool[Array, "batch 1 selected 1"]]:
        """Return each example's donor vectors in float32, and which exist.

        A negative ordinal counts from the end. With `wraps`, ordinals are taken modulo the donor's length.
        """
        assert selection.examples is not None
        vectors = jnp.asarray(self.vectors[selection.target])
        layer_index = jnp.asarray(self.layer_indices)[selection.layer]
        donors = jnp.where(self.donor_count == 1, 0, selection.examples)[:, None]
        lengths = jnp.asarray(self.lengths)[donors]
        ordinals = ordinals % lengths if wraps else jnp.where(ordinals < 0, ordinals + lengths, ordinals)
        is_in_range = (donors < self.donor_count) & (ordinals >= 0) & (ordinals < vectors.shape[3])
        mask = (is_in_range & jnp.asarray(self.entry_mask)[layer_index, donors, ordinals])[:, None, :, None]
        _, head_count, _, dim = selection.stored.shape
        heads = jnp.arange(head_count)[None, :, None]
        gathered = vectors[layer_index, donors[:, None], heads, ordinals[:, None]][..., :dim]
        # An unused slot may hold NaN, which would reach the gradient of a factor such as `Patch.scale`.
        return jnp.where(mask, gathered.astype(jnp.float32), 0), mask


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Donors:
    """A user's `Cache`, or prompts. These are JSON, since a static field must be hashable."""

    cache: Cache | None
    prompts_json: str = field(metadata={"static": True})

    @classmethod
    def from_argument(cls, name: str, value: Any) -> Self | DonorTable:
        if isinstance(value, cls | DonorTable):
            return value
        if isinstance(value, Cache):
            return cls(value, "")
        description = f"{name}={value!r:.60} is not allowed; use prompts, as in generate, or a Cache"
        with translate_errors(description, TypeError, AttributeError):
            return cls(
                None, json.dumps(normalize_examples(value, name), default=lambda array: array.tolist())
            )

    def __repr__(self) -> str:
        if self.cache is not None:
            return repr(self.cache)
        prompts = json.loads(self.prompts_json)
        return repr(prompts[0] if len(prompts) == 1 else prompts)

    def get_table(self, name: str, lm: LanguageModel, layer_kind: LayerKind, chat: bool) -> DonorTable:
        """Return the table for `lm`. The last one is kept, since every setting of a sweep requests it."""
        weight_ids = tuple(map(id, jax.tree.leaves(lm.model)))  # a module's weights can be reassigned
        key = weakref.ref(lm.model), weight_ids, lm.template_variables_json, layer_kind, chat
        if self in _last_tables and _last_tables[self][0] == key:
            return _last_tables[self][1]
        _last_tables.pop(self, None)
        if self.cache is None:
            prompts = json.loads(self.prompts_json)
            caches, donor_count = _prefill_prompts(name, lm, prompts, layer_kind, chat), len(prompts)
        else:
            _check_cache(name, lm, self.cache)
            _check_memory(name, lm, len(self.cache.length), self.cache.capacity, _TABLE_COPIES)
            caches, donor_count = [self.cache], len(self.cache.length)
        table = _build_table(caches, donor_count, tuple(find_layers(lm.config, layer_kind)))
        if not contains_tracer(table):
            _last_tables[self] = key, table
        return table


_last_tables: weakref.WeakKeyDictionary[Donors, tuple[tuple, DonorTable]] = weakref.WeakKeyDictionary()


def _prefill_prompts(
    name: str, lm: LanguageModel, prompts: list[Any], layer_kind: LayerKind, chat: bool
) -> list[Cache]:
    """Return a cache for each batch of `prompts`. A recurrent state is the one that step 0 would read."""
    rows = [encode_prompt(lm, prompt, chat, f"{name} {index}").tokens for index, prompt in enumerate(prompts)]
    if (lengths := get_lengths(rows)).max() > lm.config.context:
        raise MTIError(
            f"{name} {lengths.argmax()} takes {lengths.max()} tokens, but the model's context is "
            f"{lm.config.context}"
        )
    capacity, caches = round_up_length(lengths.max()), []
    _check_memory(name, lm, len(rows), capacity, _TABLE_COPIES + 1)
    has_weights = not isinstance(jax.tree.leaves(lm.model)[0], jax.ShapeDtypeStruct)
    batch_size = compute_chunk_size(len(rows), max(1, get_backend().max_pass_tokens // capacity))
    row_count = lm.model.mesh.round_up_rows(_round_up_donors(batch_size))
    for start in range(0, len(rows), row_count):
        indices = np.minimum(np.arange(start, start + row_count), len(rows) - 1)
        cache, token_counts = create_cache(lm.model, lengths[indices]), lengths[indices]
        token_counts = token_counts - (layer_kind == "recurrent")
        if has_weights:
            tokens = pad_sequences([rows[index] for index in indices], capacity)
            cache = extend_cache(lm.model, cache, tokens, token_counts, capacity, record_attention=())
        else:  # a dry run needs only the shapes and the lengths
            cache = replace(cache.grow_capacity(capacity), length=token_counts)
        caches.append(cache)
    return caches


def _round_up_donors(donor_count: int) -> int:
    return round_up_length(donor_count, unit=1, per_doubling=2)


def _check_cache(name: str, lm: LanguageModel, cache: Cache) -> None:
    if tuple(layer.config for layer in cache.layers) != tuple(lm.config.layers):
        raise MTIError(f"{name}={cache!r} has other layers than {lm.name}; prefill it with that model")
    if any(layer.head_until is not None for layer in cache.layers):
        raise MTIError(
            f"{name}={cache!r} evicts per KV head, but a patch takes the same positions from all heads; "
            "use a cache from before Evict(ratio=...) ran"
        )


def _check_memory(name: str, lm: LanguageModel, donor_count: int, capacity: int, copy_count: int) -> None:
    states, slot_count = get_empty_states(lm.model), round_up_length(capacity)
    row_bytes = sum(states[layer].count_row_bytes(slot_count) for layer in lm.config.layers)
    require_memory(
        copy_count * _round_up_donors(donor_count) * row_bytes,
        f"{name}, with {donor_count:,} rows of {capacity:,} slots,",
        f"use fewer or shorter {name}s in one call",
    )


@jax.jit(static_argnums=2)
def _build_table(caches: list[Cache], donor_count: int, layers: tuple[int, ...]) -> DonorTable:
    cache = jax.tree.map(lambda *batches: jnp.concatenate(batches), *caches)
    states: list[Any] = [cache.layers[index] for index in layers]
    row_count = _round_up_donors(len(cache.length))
    if states[0].config.is_recurrent:
        masks = [state.visible(cache.length[:, None])[:, 0] for state in states]
    else:
        masks = [(state.slots < cache.length[:, None]) & (state.until == NO_EXPIRY) for state in states]
    slot_count = round_up_length(max(mask.shape[1] for mask in masks))

    def stack_padded(arrays: list[Array], slot_axis: int) -> Array:
        """Layers may differ in their head counts and vector sizes."""
        shape = np.max([array.shape for array in arrays], axis=0)
        shape[[0, slot_axis]] = row_count, slot_count
        return jnp.stack([jnp.pad(array, [(0, size) for size in shape - array.shape]) for array in arrays])

    return DonorTable(
        {
            target: stack_padded([getattr(state, target) for state in states], slot_axis=2)
            for target in states[0].attackable_arrays
        },
        stack_padded(masks, slot_axis=1),
        pad_axis(cache.length, 0, row_count),
        jnp.asarray(donor_count, jnp.int32),
        jnp.cumsum(np.isin(range(len(cache.layers)), layers)) - 1,
    )
