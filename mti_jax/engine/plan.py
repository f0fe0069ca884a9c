"""A call's attacks and defenses, validated and bound to a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from mti_jax.core.arguments import ensure_list
from mti_jax.core.prng import RngStream, derive_row_keys, pack_seed
from mti_jax.core.user_code import attach_code_digests
from mti_jax.engine.hook_checks import apply_footprint_hook
from mti_jax.interventions.base import Intervention, Traits, derive_traits, find_layers
from mti_jax.interventions.context import Footprint, HookContext, SequenceBounds, Spans
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache
from mti_models.cache.token_batch import TokenBatch
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.prefill import get_empty_states

Interventions = Intervention | Sequence[Intervention] | None


class BatchMetadata(NamedTuple):
    """Which examples a batch holds."""

    examples: Int[Any, "batch"]  # indices in the caller's input
    prompt_ends: Int[Array | np.ndarray, "batch"]  # the ordinal of each prompt's last token
    spans: Mapping[str, Int[Any, "batch ordinals"]] | None = None  # from `build_span_indices`


class StepCounts(NamedTuple):
    """The most steps that any example takes, by where step 0 is."""

    after_prompt: int
    with_prompt: int


class BoundIntervention(struct.PyTreeNode):
    """An intervention without its `layers`, so that its compiled code serves every layer."""

    intervention: Intervention
    layers: tuple[int, ...] = struct.field(pytree_node=False)
    rng_address: tuple[int, int] = struct.field(pytree_node=False)  # its `RngStream`, and its index in that
    traits: Traits = struct.field(pytree_node=False)
    layer_mask: Bool[Array | np.ndarray, "model_layers"] | None = None  # if set, which of `layers` count

    @property
    def is_defense(self) -> bool:
        return self.rng_address[0] == RngStream.DEFENSE


class Plan(struct.PyTreeNode):
    interventions: tuple[BoundIntervention, ...]  # the attacks, then the defenses
    seed: ArrayLike = struct.field(default_factory=lambda: pack_seed(0))  # a `PackedSeed`
    layer_offset: ArrayLike = 0  # added to layer indices, which `select_layer` renumbers
    # Whether the prompt is fed step by step, instead of being prefilled.
    steps_prompt: bool = struct.field(pytree_node=False, default=False)
    # Whether a row that is inactive may go on later, as in a conversation, and so must keep its state.
    is_resumable: bool = struct.field(pytree_node=False, default=False)
    eot_sample_index: ArrayLike | None = None  # selects a draw that stands in for the real one in a search

    @classmethod
    def build(
        cls, lm: LanguageModel, attack: Interventions, defense: Interventions, seed: int, steps: StepCounts
    ) -> Self:
        bound = []
        for stream, argument in ((RngStream.ATTACK, attack), (RngStream.DEFENSE, defense)):
            for index, unbound in enumerate(normalize_interventions(stream.name.lower(), argument)):
                step_count = steps.with_prompt if unbound.during_prompt else steps.after_prompt
                resolved = unbound.bind(lm, step_count)
                intervention = attach_code_digests(replace(resolved, layers=None))
                address, traits = (int(stream), index), derive_traits(resolved)
                bound.append(BoundIntervention(intervention, resolved.layers, address, traits))
        self_only = [item for item in bound if item.is_defense and item.traits.edit_kind != "rebuild"]
        if self_only and any(item.traits.cache_kind == "cross" for item in bound):
            raise MTIError(
                f"{type(self_only[0].intervention).__name__} guards the self-attention cache only; "
                'against cache="cross", use Checksum or Recompute'
            )
        steps_prompt = any(item.intervention.during_prompt for item in bound)
        return cls(tuple(bound), pack_seed(seed), steps_prompt=steps_prompt)

    @classmethod
    def build_validated(
        cls,
        lm: LanguageModel,
        attack: Interventions,
        defense: Interventions,
        seed: int,
        bounds: SequenceBounds,
    ) -> Self:
        """Build a plan, and raise `MTIError` if it makes no sense for examples with these bounds."""
        steps = StepCounts(int((bounds.last - bounds.first).max()) + 1, int(bounds.last.max()) + 1)
        if lm.config.kind == "encoder":
            steps = StepCounts(*[int(bounds.examples.max()) + 1] * 2)  # a schedule there counts examples
        plan = cls.build(lm, attack, defense, seed, steps)
        for bound in plan.interventions:
            first = np.zeros_like(bounds.first) if bound.intervention.during_prompt else bounds.first
            intervention = replace(bound.intervention, layers=bound.layers)
            intervention.check_run(lm.config, bounds._replace(first=first))
        return plan

    def refresh_code(self) -> Self:
        """Return the plan for the user's code as it is now, in a later call than the one that built it."""
        return attach_code_digests(self, retrace_functions=True)

    @cached_property
    def layers(self) -> list[int]:
        return sorted({index for bound in self.interventions for index in bound.layers})

    @cached_property
    def is_local(self) -> bool:
        return all(bound.intervention.local for bound in self.interventions)

    @cached_property
    def evicts_once(self) -> bool:
        """Whether it only evicts at step 0, which is the first step of every row."""
        flags = [bound.traits.evicts_once for bound in self.interventions]
        return bool(flags) and all(flags) and not self.steps_prompt

    @property
    def is_layer_major(self) -> bool:
        """Whether known tokens run layer by layer, and not step by step."""
        return self.is_local or self.evicts_once

    @property
    def span_names(self) -> set[str]:
        return {name for bound in self.interventions for name in bound.traits.span_names}

    @property
    def reports_every_change(self) -> bool:
        return all(bound.traits.reports_every_change for bound in self.interventions)

    @property
    def defenses(self) -> Self:
        return replace(self, interventions=tuple(bound for bound in self.interventions if bound.is_defense))

    @property
    def extra_capacity(self) -> int:
        """The slots that attacks need to feed tokens ahead through the defenses."""
        has_defense = any(bound.is_defense for bound in self.interventions)
        return max(bound.traits.lookahead_tokens for bound in self.interventions) - 1 if has_defense else 0

    @cached_property
    def edit_order(self) -> list[int]:
        """Storage defenses come first, and again after each rebuild; the rest are in order."""
        indexed = list(enumerate(self.interventions))
        storage = [
            index for index, bound in indexed if bound.is_defense and bound.traits.edit_kind == "storage"
        ]
        order = list(storage)
        for index, bound in indexed:
            if index not in storage:
                order += [index, *storage] if bound.traits.edit_kind == "rebuild" else [index]
        return order

    def has_edit_kind(self, edit_kind: str) -> bool:
        return any(bound.traits.edit_kind == edit_kind for bound in self.interventions)

    def find_attention_layers(self, layer_count: int) -> set[int]:
        """Return the layers whose `attention` an intervention may read."""
        readers = [bound for bound in self.interventions if bound.traits.reads_attention]
        if not all(bound.intervention.local for bound in readers):
            return set(range(layer_count))
        return {index for bound in readers for index in bound.layers}

    def allocate_layer_fields(self, index: int, layer: LayerCache) -> LayerCache:
        """Add the optional fields that the interventions need in layer `index`, and keep any that it has.

        Only a layer without slots starts to record queries, since those of stored tokens are lost.
        """
        if any(bound.traits.evicts_per_head and index in bound.layers for bound in self.interventions):
            layer = layer.allocate_head_until()
        query_count = find_query_counts([self]).get(index, 0)
        return layer if query_count == 0 or layer.capacity else layer.allocate_queries(query_count)

    def allocate_fields(self, cache: Cache) -> Cache:
        """Apply `allocate_layer_fields` to every layer."""
        layers = (self.allocate_layer_fields(index, layer) for index, layer in enumerate(cache.layers))
        return replace(cache, layers=tuple(layers))

    def count_cache_bytes(
        self,
        lm: LanguageModel,
        token_counts: np.ndarray,
        source_lengths: np.ndarray | int = 0,
        prompt_ends: np.ndarray | int = 0,
        spans: Sequence[Spans] | None = None,
    ) -> np.ndarray:
        """Return what the keys and values would take in a server, for texts with so many tokens fed.

        Recurrent states and the cross-attention entries of `source_lengths` tokens are stored exactly.
        `prompt_ends` are the entry counts at step 0, and `spans` those of each text.
        """
        total, written = np.zeros(len(token_counts)), token_counts.astype(np.int64)
        states = get_empty_states(lm.model)
        total += sum(states[config].count_row_bytes(0) for config in lm.config.layers)
        for index, target in product(find_layers(lm.config, "attention"), LayerCache.attackable_arrays):
            config = lm.config.layers[index]
            kept = np.minimum(written, config.window or written)
            dim = config.get_vector_dim(target)
            footprint = Footprint(written, kept, written, 0, dim, index, prompt_ends, spans)
            for bound in self.interventions:
                if index in bound.layers:
                    footprint = apply_footprint_hook(bound.intervention, target, config, footprint)
            vector_bytes = dim * lm.model.dtype.itemsize
            total += config.kv_heads * (footprint.count_bytes(vector_bytes) + source_lengths * vector_bytes)
        return total

    def select_layer(self, index: int, new_index: int = 0) -> Self:
        """Return the plan for one layer, renumbered so that all layers share its compiled code."""
        if (index, new_index) not in self._layer_plans:
            bound = tuple(
                replace(item, layers=(new_index,) * (index in item.layers)) for item in self.interventions
            )
            offset = self.layer_offset + (index - new_index)
            plan = replace(self, interventions=bound, layer_offset=offset)
            if isinstance(offset, jax.core.Tracer):  # `self` may outlive the current trace
                return plan
            self._layer_plans[index, new_index] = plan
        return self._layer_plans[index, new_index]

    @cached_property
    def _layer_plans(self) -> dict[tuple[int, int], Self]:
        return {}

    def build_contexts(
        self,
        intervention_index: int,
        metadata: BatchMetadata,
        token_batch: TokenBatch,
        query: Array | None = None,
    ) -> dict[int, HookContext]:
        """Return one intervention's context in each of its layers, for the one token in `token_batch`."""
        bound = self.interventions[intervention_index]
        prefix = () if self.eot_sample_index is None else (RngStream.EOT, self.eot_sample_index)
        address, during_prompt = (*prefix, *bound.rng_address), bound.intervention.during_prompt
        step, stream, token_mask = _derive_row_context(
            self.seed, address, metadata._replace(spans=None), token_batch, during_prompt
        )
        example_key = None
        if bound.traits.needs_example_key:  # no row reaches this step, so no `stream` equals the key
            example_key = derive_row_keys(self.seed, address, metadata.examples, jnp.int32(2**31 - 1))

        def build_context(layer: Any) -> HookContext:
            active_mask = (
                token_mask if bound.layer_mask is None else token_mask & jnp.asarray(bound.layer_mask)[layer]
            )
            examples, spans = metadata.examples, metadata.spans or {}
            return HookContext(
                layer, step, token_batch, active_mask, stream, examples, spans, query, example_key
            )

        return {index: build_context(self.layer_offset + index) for index in bound.layers}


def find_query_counts(plans: Iterable[Plan]) -> dict[int, int | None]:
    """Return, by layer, how many of the newest queries any of `plans` reads. None means all."""
    counts: dict[int, int | None] = {}
    for bound in (bound for plan in plans for bound in plan.interventions if bound.traits.query_count != 0):
        for index in bound.layers:
            count, previous = bound.traits.query_count, counts.get(index, 0)
            counts[index] = None if count is None or previous is None else max(count, previous)
    return counts


def find_attention_layers(plans: Iterable[Plan], layer_count: int) -> set[int]:
    return {index for plan in plans for index in plan.find_attention_layers(layer_count)}


@jax.jit(static_argnums=4)
def _derive_row_context(
    seed: ArrayLike, address: tuple, metadata: BatchMetadata, token_batch: TokenBatch, during_prompt: bool
) -> tuple[Array, Array, Array]:
    step = token_batch.ordinals[:, 0] - (0 if during_prompt else metadata.prompt_ends)
    return step, derive_row_keys(seed, address, metadata.examples, step), token_batch.token_mask[:, 0]


def normalize_interventions(parameter_name: str, value: Interventions) -> list[Intervention]:
    items = [] if value is None else ensure_list(value)
    for item in items:
        if isinstance(item, type):
            raise MTIError(
                f"{parameter_name}={item.__name__} is a class; call it, as in {item.__name__}(...)"
            )
        if hasattr(item, "apply_jointly"):
            raise MTIError(f"{parameter_name}={item!r} is a corruption; wrap it, as in Attack({item!r})")
        if hasattr(item, "compute_keep_masks"):
            raise MTIError(
                f"{parameter_name}={item!r} is an eviction policy; wrap it, as in "
                f"Evict(ratio=0.5, policy={item!r})"
            )
        if not isinstance(item, Intervention):
            raise MTIError(
                f"{parameter_name}={item!r} is not allowed; use an Intervention such as Attack, "
                "a list or None"
            )
    return items
