"""An attack: a corruption, with where and when it applies."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mti_jax.attacks.corruptions import normalize_corruption, normalize_spec
from mti_jax.attacks.firing import AttackState, Firing, create_blank_events
from mti_jax.attacks.positions import All, MostAttended, normalize_positions
from mti_jax.attacks.selection import SearchContext
from mti_jax.core.numerics import TARGETS, Vectors
from mti_jax.core.shapes import check_shape
from mti_jax.core.spec import MAX_INT32, normalize_indices
from mti_jax.core.user_code import USE_NO_RANDOMNESS, call_pure_method
from mti_jax.interventions.base import (
    EditedLayers,
    Intervention,
    LayerKind,
    Traits,
    call_compiled,
    find_layers,
    host_scheduled,
    transpose_edits,
)
from mti_jax.interventions.context import CacheChange, HookContext, SequenceBounds
from mti_jax.interventions.events import ZeroGradientEvent
from mti_jax.interventions.lookahead import Layers, Lookahead
from mti_jax.interventions.schedules import Every, Schedule, When
from mti_models.cache.indexing import scatter_vectors
from mti_models.cache.layer_cache import KeyValues, LayerCache
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON, RecurrentState
from mti_models.config import TransformerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.control_flow import reduce_any_unbatched, run_if, stop_gradients

_MAX_UNCONDITIONAL_SLOTS = 64  # corrupting so few under a mask costs less than a branch does

_CORRUPTION_DEFAULT: Any = None  # replaced by `Corruption.attack_defaults`, or else by `_DEFAULTS`
_DEFAULTS = {"heads": None, "positions": All(), "schedule": Every(), "target": "keys", "mode": "accumulate"}


class Attack(Intervention):
    """Corrupt stored cache entries between decoding steps.

    By default, it corrupts all keys at every step, and changes accumulate. With a `Perturbation`, the
    defaults of `layers`, `heads`, `positions`, `schedule`, `target` and `mode` are those of its training.

    Args:
        corruption: A `Corruption`, or a plain `function(vector, key) -> vector`.
        layers: The layer indices, from 0. By default, all that have the target.
        heads: KV heads, counted from 0. By default, all.
        positions: Which entries: `All`, `Last`, `Random`, `MostAttended`, `Span`, `Named`, or a list of
            ordinals, which count tokens from 0.
        schedule: Which steps: `Every`, `Once`, or a plain `function(step) -> bool`.
        target: "keys", "values" or "both", or "state" for the matrices of recurrent layers. There a vector
            is a row of a head's matrix, and `positions` doesn't apply.
        mode: "accumulate" lets changes compound, "once" corrupts each entry at most once, and "transient"
            reverts a change after the step has read it.
        shared_draws: Give every head the same random draw.
        during_prompt: Start the clock at the prompt's first token instead of its last.
        cache: In an encoder-decoder, "self" for the decoder's own entries or "cross" for the source's.
            In the task "rag", "query" stands for the keys and values within the dense retriever.
        clock: What `schedule` counts: "steps", or "examples" in an encoder, which has only one step.
    """

    corruption: Any
    _: KW_ONLY
    heads: Any = _CORRUPTION_DEFAULT
    positions: Any = _CORRUPTION_DEFAULT
    schedule: Any = _CORRUPTION_DEFAULT
    target: Literal["keys", "values", "both", "state"] = _CORRUPTION_DEFAULT
    mode: Literal["accumulate", "once", "transient"] = _CORRUPTION_DEFAULT
    shared_draws: bool = False
    cache: Literal["self", "cross", "query"] = "self"
    clock: Literal["steps", "examples"] = "steps"

    index_axes: ClassVar = {"layer": "layers", "head": "heads", "position": "positions"}

    def __post_init__(self) -> None:
        self.set_fields(corruption=normalize_corruption(self.corruption))
        defaults = _DEFAULTS | self.corruption.attack_defaults
        self.set_fields(**{name: defaults[name] for name in _DEFAULTS if getattr(self, name) is None})
        super().__post_init__()
        self.set_fields(
            heads=normalize_indices("head", self.heads),
            positions=normalize_positions(self.positions),
            schedule=normalize_spec("schedule", self.schedule, Schedule, When, "Every(5)"),
        )

    @property
    def local(self) -> bool:
        # The layer-by-layer order steps through a layer's own attention only.
        return self.corruption.local and self.cache == "self"

    @property
    def layer_kind(self) -> LayerKind:
        return "recurrent" if self.target == "state" else "attention"

    @property
    def traits(self) -> Traits:
        return Traits(
            edit_kind="transient" if self.mode == "transient" else "persistent",
            cache_kind=self.cache,
            lookahead_tokens=self.corruption.horizon,
            span_names=self.positions.span_names,
            reads_attention=self.positions.reads_attention,
            reports_every_change=True,
            needs_example_key=self.corruption.needs_example_key,
        )

    def bind(self, lm: LanguageModel, steps: int) -> Self:
        self._check_kind(lm)
        self.corruption.check_target(lm, self.target)
        layers = self.layers or self.corruption.attack_defaults.get("layers")
        bound = replace(self, layers=layers)._resolve_layers(lm, self.layer_kind)
        head_count, layer_index = min((lm.config.layers[index].kv_heads, index) for index in bound.layers)
        heads_differ = (
            len({lm.config.layers[i].kv_heads for i in find_layers(lm.config, self.layer_kind)}) > 1
        )
        for head in self.heads or ():
            if isinstance(head, int) and head >= head_count:
                where = f" in layer {layer_index}, so choose others as layers=" * heads_differ
                raise MTIError(
                    f"head {head} is out of range; {lm.name} has KV heads 0 to {head_count - 1}{where}"
                )
        sizes = {
            lm.config.layers[i].get_vector_dim(name) for i in bound.layers for name in TARGETS[self.target]
        }
        corruption = self.corruption.bind_layers(lm, bound.layers).bind_sizes(sizes)
        return replace(bound, corruption=corruption, schedule=self.schedule.bind(steps))

    def _describe_target(self) -> str:
        return f'target="{self.target}" attacks {self.layer_kind} layers'

    def _check_kind(self, lm: LanguageModel) -> None:
        if self.target == "state" and not isinstance(self.positions, All):
            raise MTIError(
                f'positions={self.positions} is not allowed with target="state": {NO_ENTRIES_REASON}; '
                "omit it, and select with layers=, heads= and schedule="
            )
        if self.cache == "query":
            raise MTIError('cache="query" needs the task rag with a dense retriever; BM25 has no keys')
        if self.cache == "cross":
            lm.require('cache="cross"', "encoder-decoder")
        if self.clock == "examples":
            lm.require('clock="examples"', "encoder")
        elif lm.config.kind == "encoder" and self.schedule != Every():
            raise MTIError(
                f"{lm.name} is an encoder and has one step, so it can't follow {self.schedule}; "
                'with clock="examples", the schedule counts examples instead'
            )
        if self.during_prompt:
            lm.require("during_prompt=True", "decoder", "encoder-decoder")
        if isinstance(self.positions, MostAttended):
            lm.require("MostAttended, which reads the last step,", "decoder", "encoder-decoder")

    def check_run(self, config: TransformerConfig, extent: SequenceBounds) -> None:
        by_step = np.arange((extent.last - extent.first).max() + 1)
        steps = np.unique(extent.examples) if self.clock == "examples" else by_step
        self._check_firing_mask(firing_mask := self.schedule.get_firing_mask(steps), steps)
        firings = steps[firing_mask]
        if not len(firings):
            raise MTIError(
                f"the attack never fires: its schedule is {self.schedule}, for {self.clock} 0 to {steps[-1]}"
            )
        first, last = np.unique([extent.first, extent.last], axis=1)
        ordinals = (first[:, None] + firings)[first[:, None] + firings <= last[:, None]]
        stored = extent.source_lengths if self.cache == "cross" or config.kind == "encoder" else ordinals
        for cache, spans in extent.spans.items():
            if cache != self.cache and (misplaced_names := spans.keys() & self.positions.span_names):
                raise MTIError(
                    f'this model keeps the span {min(misplaced_names)!r} in cache="{cache}"; choose that'
                )
        start, stop = self.positions.get_ordinal_range(extent.spans.get(self.cache, {}))
        window = max(config.layers[index].window or MAX_INT32 for index in self.layers)
        starts, stops = np.maximum(start, stored - window + 1), np.minimum(stop, stored)
        if not (starts < stops).any():
            window_note = f", of which a step reads the last {window - 1}" if window <= stored.max() else ""
            other = ', or use cache="cross"' if config.encoder and self.cache == "self" else ""
            raise MTIError(
                f"the attack is never read: {self.positions} finds no entry when it fires, with at most "
                f"{stored.max()} stored{window_note}; "
                f"fire later, select other positions or give more text{other}"
            )
        self.corruption.check_ranges(starts, stops)
        self.corruption.check_run(config, self.target, int(ordinals.max(initial=0)))
        self.corruption.check_selection(extent.examples, start)

    def init(self, layer: LayerCache, recording: bool) -> AttackState:
        targets = TARGETS[self.target] if recording or self.corruption.needs_written else ()
        vectors = getattr(layer, TARGETS[self.target][0])
        corrupted_mask = jnp.zeros((len(vectors), vectors.shape[2]), bool) if self.mode == "once" else None
        return AttackState({target: getattr(layer, target) for target in targets}, corrupted_mask)

    def observe(self, state: AttackState, entries: KeyValues, site: HookContext) -> AttackState:
        if isinstance(entries, RecurrentState):  # each token rewrites all of it
            return state._replace(written=dict.fromkeys(state.written, entries.state))
        written = {
            target: scatter_vectors(vectors, site.feed.slots, getattr(entries, target))
            for target, vectors in state.written.items()
        }
        return state._replace(written=written)

    def accept(self, state: AttackState, change: CacheChange) -> AttackState:
        edit_kind = change.by.traits.edit_kind

        def update_written(target: str, written: Vectors) -> Vectors:
            before, after = getattr(change.before, target), getattr(change.after, target)
            if edit_kind == "storage":
                # Rounding moves the origin, and the share of a budget that has been used stays used.
                offset = before.astype(jnp.float32) - written.astype(jnp.float32)
                after = (after.astype(jnp.float32) - offset).astype(after.dtype)
            return jnp.where(change.find_changed_vectors(target)[..., None], after, written)

        is_rewritten = edit_kind in ("storage", "rebuild") or change.after.config.is_recurrent
        targets = filter(change.replaces_field, state.written) if is_rewritten else ()
        updated = {target: update_written(target, state.written[target]) for target in targets}
        return state._replace(written=state.written | updated)

    @host_scheduled
    def edit_layers(
        self,
        states: dict[int, Any],
        layers: Layers,
        sites: Mapping[int, HookContext],
        lookahead: Lookahead | None,
    ) -> EditedLayers:
        if self.corruption.local:
            return transpose_edits({i: self._fire(states[i], layers[i], sites[i]) for i in layers})
        lowest = min(layers)
        no_search = ZeroGradientEvent(np.zeros(len(sites[lowest].step), bool))

        def fire_jointly(edited: EditedLayers) -> EditedLayers:
            states, layers, _ = edited
            firings = {i: Firing.select(self, states[i], layers[i], sites[i]) for i in layers}
            written = {i: states[i].written for i in layers}
            context = stop_gradients(SearchContext(layers, firings, written, lookahead, sites[lowest].step))
            selections = {i: firing.selections for i, firing in firings.items()}
            vectors, zero_gradient = call_compiled(self.corruption, "apply_jointly", selections, context)
            edits = {i: firings[i].commit(vectors[i], states[i], layers[i]) for i in layers}
            states, layers, events = transpose_edits(edits)
            events[lowest].append(no_search if zero_gradient is None else ZeroGradientEvent(zero_gradient))
            return states, layers, events

        events = {i: create_blank_events(self, states[i], layers[i], sites[i]) for i in layers}
        events[lowest].append(no_search)
        is_firing = reduce_any_unbatched(self.is_scheduled(sites[lowest]))
        return run_if(is_firing, fire_jointly, (states, layers, events))

    @jax.jit
    def is_scheduled(self, site: HookContext) -> Bool[Array, "batch"]:
        steps = site.example if self.clock == "examples" else site.step
        firing_mask = call_pure_method(self.schedule, "get_firing_mask", steps, remedy=USE_NO_RANDOMNESS)
        self._check_firing_mask(firing_mask, steps)
        return site.active_mask & firing_mask

    def _check_firing_mask(self, firing_mask: Any, steps: Any) -> None:
        check_shape(
            f"{type(self.schedule).__name__}.get_firing_mask returned a mask", firing_mask, steps.shape
        )

    @jax.jit
    def _fire(
        self, state: AttackState, layer: LayerCache, site: HookContext
    ) -> tuple[AttackState, LayerCache, list]:
        def fire(edit: tuple) -> tuple[AttackState, LayerCache, list]:
            firing = Firing.select(self, *edit[:2], site)
            result = call_pure_method(self.corruption, "apply_jointly", {0: firing.selections}, None)
            return firing.commit(result.vectors[0], *edit[:2])

        if self.positions.max_slot_count <= _MAX_UNCONDITIONAL_SLOTS:
            return fire((state, layer))
        skipped = state, layer, create_blank_events(self, state, layer, site)
        return run_if(reduce_any_unbatched(self.is_scheduled(site)), fire, skipped)
