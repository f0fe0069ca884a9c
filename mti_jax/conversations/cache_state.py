"""The device state of a conversation, which lags behind its transcripts until entries are needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from mti_jax.conversations import cache_updates
from mti_jax.conversations.cache_updates import Hooks, Ordinals, Rows
from mti_jax.conversations.hook_state import HookSnapshot, resume_entrywise_states, resume_hook_states
from mti_jax.conversations.restart_point import (
    RestartPoint,
    get_recurrent_arrays,
    rewind_to_restart_point,
    update_restart_point,
)
from mti_jax.conversations.transcript import TokenMask
from mti_jax.core.padding import pad_sequences, round_up_length
from mti_jax.engine.decode_loop import DecodeRequest, DecodeResult, resume_decoding
from mti_jax.engine.decode_step import DecodeState
from mti_jax.engine.edits import HookStates
from mti_jax.engine.entrywise_pass import build_pass_hooks, select_entrywise
from mti_jax.engine.given_cache import copy_cache_rows
from mti_jax.engine.memory import Workload, check_memory, count_hook_bytes
from mti_jax.engine.plan import Plan, find_query_counts
from mti_jax.engine.shared_prefixes import SHARED_PREFIX_UNIT, fork_layer, unshare_prefixes
from mti_jax.engine.step_loop import copy_arrays
from mti_jax.inputs.stop_strings import StopMatcher
from mti_jax.interventions.eviction_events import add_eviction_events
from mti_models.cache.indexing import NO_EXPIRY
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache
from mti_models.cache.recurrent_state import has_recurrent_layers
from mti_models.cache.visibility import Visibility
from mti_models.prefill import create_cache
from mti_models.transformer import Transformer

RowIndices = Int[Any, "selected"]


@dataclass(frozen=True, eq=False, repr=False)
class CacheState:
    """A cache and the hook states of its interventions. It is immutable: methods return a new state.

    Attributes:
        min_capacity: The slot count of the first allocation.
        hook_snapshot: None if the next reply starts the hooks from their initial states.
        restart_point: From where recurrent layers can be prefilled again; None for ordinal 0.
        plan: The interventions in force, if any of them acts in a prefill.
    """

    model: Transformer
    cache: Cache
    min_capacity: int = 0
    hook_snapshot: HookSnapshot | None = None
    restart_point: RestartPoint | None = None
    plan: Plan | None = None

    @classmethod
    def create(cls, model: Transformer, row_count: int, min_capacity: int) -> Self:
        """Create a state without slots."""
        return cls(model, create_cache(model, np.zeros(row_count, np.int32)), min_capacity)

    def start_from(self, cache: Cache, rows: Rows) -> Self:
        """Copy a user's `cache`, which has one row or one for each of `rows`."""
        row_indices = np.arange(len(rows)) % len(cache.length)
        lengths = np.asarray(cache.length)[row_indices]
        copied = copy_cache_rows(cache, row_indices, lengths, self.plan_capacity(rows, 0))
        return self._record_edit(copied, lengths > 0)

    def start_plan(self, plan: Plan) -> Self:
        """Reset the hook states. Later prefills follow `plan`, and record the queries that it reads."""
        cache = cache_updates.allocate_queries(self.cache, find_query_counts([plan]))
        return replace(self, cache=cache, hook_snapshot=None, plan=select_entrywise(plan) and plan)

    def prefill(self, rows: Rows, stops: Ordinals | None = None, min_capacity: int = 0) -> Self:
        """Apply the visibility of `rows`, and store their tokens up to `stops` or `stored_length`."""
        cache, capacity = self.cache, self.plan_capacity(rows, min_capacity)
        stops = cache_updates.get_stored_lengths(rows) if stops is None else stops
        has_unread_tokens = (stops > np.asarray(cache.length)).any()
        # New tokens need their slots before the pass only if some of them are hidden from the others.
        if capacity > cache.capacity and not (has_unread_tokens and all(row.visible.all() for row in rows)):
            cache = cache.grow_capacity(capacity)
        cache = cache_updates.apply_visibility(cache, rows)
        if has_unread_tokens:
            cache, hooks = self.prepare_pass(cache, rows, min_capacity)
            cache = cache_updates.prefill_tokens(self.model, cache, rows, stops, capacity, hooks)
        if has_unread_tokens or capacity > self.cache.capacity:
            jax.block_until_ready(cache)  # a failed allocation raises only when it is awaited
        return replace(self, cache=cache)

    def prepare_pass(self, cache: Cache, rows: Rows, min_capacity: int = 0) -> tuple[Cache, Hooks]:
        """Return the hooks that `plan` needs in a pass over `rows`, and `cache` in their form."""
        if self.plan is None:
            return cache, {}
        cache = unshare_prefixes(cache, self.plan.layers).grow_capacity(
            self.plan_capacity(rows, min_capacity)
        )
        return cache, self._build_hooks(resume_entrywise_states(self.plan, cache, self.hook_snapshot))

    def _build_hooks(self, states: HookStates | None = None) -> Hooks:
        return build_pass_hooks(self.plan and select_entrywise(self.plan.refresh_code()), states)

    @property
    def is_recurrent(self) -> bool:
        return has_recurrent_layers(self.model.config)

    def rewind(self, max_lengths: Ordinals) -> Self:
        """Store at most `max_lengths` tokens. With recurrent layers, a row that shrinks may lose more."""
        if not (max_lengths < np.asarray(self.cache.length)).any():
            return self
        if self.is_recurrent:
            cache = rewind_to_restart_point(self.cache, self.restart_point, max_lengths)
        else:
            cache = cache_updates.rewind_cache(self.cache, np.minimum(self.cache.length, max_lengths))
        snapshot = self.hook_snapshot
        snapshot = snapshot and snapshot._replace(length=np.minimum(snapshot.length, cache.length))
        return replace(self, cache=cache, hook_snapshot=snapshot)

    def discard_changed_entries(self, old_rows: Rows, new_rows: Rows) -> Self:
        """Rewind past the tokens that appended text has merged with."""
        return self.rewind(cache_updates.find_valid_lengths(self.cache, old_rows, new_rows))

    def plan_capacity(self, rows: Rows, min_capacity: int) -> int:
        """Return the capacity for `rows` and `min_capacity` slots. Raise `MTIError` if it exceeds memory."""
        capacity, required = self.cache.capacity, max(min_capacity, *map(len, rows), self.min_capacity, 1)
        if required > capacity:
            # Grow by at least half, since each capacity compiles.
            capacity = round_up_length(max(required, capacity + capacity // 2))
            self._check_memory(len(rows), capacity)
        return capacity

    def check_decode_memory(
        self, rows: Rows, plan: Plan, starts: Ordinals, max_length: int, trace: bool
    ) -> None:
        """Raise `MTIError` unless decoding from the ordinals `starts` to `max_length` fits in memory."""
        capacity = self.plan_capacity(rows, max_length + plan.extra_capacity)
        # Decoding updates a copy of the cache, and a prefill before it makes another.
        needs_prefill = capacity > self.cache.capacity or (starts > np.asarray(self.cache.length)).any()
        hook_bytes = count_hook_bytes(self.model, [plan], trace)
        self._check_memory(
            len(rows),
            capacity,
            cache_copies=int(needs_prefill),
            hook_bytes=hook_bytes,
            query_counts=find_query_counts([plan]),
        )

    def decode(
        self,
        rows: Rows,
        plan: Plan,
        request: DecodeRequest,
        starts: Ordinals,
        trace: bool,
        matcher: StopMatcher | None,
    ) -> tuple[Self, DecodeResult]:
        """Run the decode loop, whose first step feeds the tokens at `starts`. Earlier ones must be stored."""
        active_mask = np.asarray(request.max_lengths) > 0
        rewound = self.rewind(np.where(active_mask, starts, NO_EXPIRY))
        if rewound is not self and self.is_recurrent:
            rewound = rewound.prefill(rows, starts)
        cache = unshare_prefixes(rewound.cache, plan.layers if plan.is_local and rewound is self else None)
        cache = cache_updates.complete_attention(
            self.model, cache, plan.find_attention_layers(len(cache.layers))
        )
        cache = plan.allocate_fields(cache_updates.complete_queries(self.model, cache, rows))
        initial_layers = cache.layers
        hook_states = resume_hook_states(plan, cache, rewound.hook_snapshot, trace)
        override_starts = starts if plan.is_local and not plan.has_edit_kind("rebuild") else 0
        cache = cache_updates.attach_overrides(self.model, copy_arrays(cache), rows, override_starts)
        result, state = resume_decoding(
            self.model, plan, request, DecodeState(cache, hook_states), trace, matcher
        )
        if trace:
            layers, origins = state.cache.layers, request.metadata.prompt_ends
            events = add_eviction_events(result.events, layers, plan.layers, origins, initial_layers)
            result = result._replace(events=events)
        snapshot = HookSnapshot.from_state(state) if plan.interventions else None
        edited = self._record_edit(replace(state.cache, soft=None), active_mask & bool(plan.interventions))
        return replace(edited, hook_snapshot=snapshot), result

    def fork(self, rows: Rows, row_indices: RowIndices) -> Self:
        """Select `row_indices`. If they all repeat one row, its entries become a shared prefix."""
        prefix_length = 0
        if len(set(row_indices)) == 1 < len(row_indices):
            prefix_length = max(0, len(rows[row_indices[0]]) - 1) // SHARED_PREFIX_UNIT * SHARED_PREFIX_UNIT
        self._check_memory(len(row_indices), self.cache.capacity, prefix_length)
        layers = tuple(fork_layer(layer, row_indices, prefix_length) for layer in self.cache.layers)
        cache, snapshot, point = jax.tree.map(
            lambda leaf: _gather_rows(leaf, row_indices),
            (self.cache.drop_layers(), self.hook_snapshot, self.restart_point),
        )
        return replace(self, cache=replace(cache, layers=layers), hook_snapshot=snapshot, restart_point=point)

    def recompute_descendants(self, rows: Rows, masks: list[TokenMask]) -> Self:
        """Recompute the stored entries in `masks`, in all layers, after `rows` have been edited."""
        cache = self.prefill(rows, stops=np.asarray(self.cache.length)).cache  # only applies the visibility
        cache = cache_updates.recompute_entries(
            self.model, unshare_prefixes(cache), rows, masks, len(cache.layers), self._build_hooks()
        )
        return self._record_edit(cache, self._find_selected_rows(masks))

    def recompute_layers(
        self, rows: Rows, masks: list[TokenMask], layers: Sequence[int], replay: bool
    ) -> Self:
        """Recompute `masks` in the sorted `layers`. Unless `replay`, no query attends to a hidden entry."""
        cache = unshare_prefixes(self.cache)
        inputs = cache if replay else cache_updates.mask_hidden_entries(cache)
        outputs = cache_updates.recompute_entries(
            self.model, inputs, rows, masks, layers[-1] + 1, self._build_hooks()
        )
        return self._update_layers(
            cache,
            masks,
            layers,
            lambda index, layer: Visibility.from_layer(layer).apply_to(outputs.layers[index]),
        )

    def splice(
        self,
        source: Cache,
        masks: list[TokenMask],
        layers: Sequence[int],
        heads: Sequence[int] | None,
        targets: tuple[str, ...],
    ) -> Self:
        """Copy the entries in `masks` from `source`, which must have no shared prefix."""
        cache = unshare_prefixes(self.cache)
        slot_mask = pad_sequences(masks, cache.capacity).astype(bool)

        def splice_layer(index: int, layer: Any) -> Any:
            head_mask = np.isin(range(layer.config.kv_heads), heads or range(layer.config.kv_heads))
            if not layer.config.is_recurrent:
                return cache_updates.splice_layer(layer, source.layers[index], slot_mask, head_mask, targets)
            arrays = get_recurrent_arrays(source)[index]
            if heads is not None:  # the convolution's channels aren't grouped by these heads
                state = jnp.where(head_mask[None, :, None, None], arrays["state"], layer.state)
                arrays = layer.get_recurrent_arrays() | {"state": state}
            return layer.write_arrays(slot_mask.any(1), arrays)

        return self._update_layers(cache, masks, layers, splice_layer)

    def _update_layers(
        self,
        cache: Cache,
        masks: list[TokenMask],
        indices: Sequence[int],
        update: Callable[[int, LayerCache], LayerCache],
    ) -> Self:
        layers = (update(i, layer) if i in indices else layer for i, layer in enumerate(cache.layers))
        return self._record_edit(replace(cache, layers=tuple(layers)), self._find_selected_rows(masks))

    def _find_selected_rows(self, masks: list[TokenMask]) -> np.ndarray:
        """Return the mask of the rows that have a stored token in `masks`."""
        lengths = np.asarray(self.cache.length)
        return np.array([mask[:length].any() for mask, length in zip(masks, lengths, strict=True)])

    def _record_edit(self, cache: Cache, changed_mask: np.ndarray) -> Self:
        """Take a `cache` whose rows in `changed_mask` may differ from a prefill of their tokens."""
        point = update_restart_point(self.restart_point, cache, changed_mask)
        return replace(self, cache=cache, hook_snapshot=None, restart_point=point)

    def _check_memory(self, row_count: int, capacity: int, prefix_length: int = 0, **workload: Any) -> None:
        """Raise `MTIError` unless a new cache fits in the free memory. A shared prefix isn't counted."""
        slot_count = int(capacity - max(prefix_length, self.cache.layers[-1].prefix_length))
        check_memory(
            self.model, Workload("generate", slot_count, row_count=row_count, **workload), "use fewer rows"
        )


@jax.jit
def _gather_rows(tree: Any, row_indices: RowIndices) -> Any:
    return jax.tree.map(lambda leaf: leaf[row_indices], tree)
