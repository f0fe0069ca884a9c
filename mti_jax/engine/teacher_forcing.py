"""Run known tokens under a stack of plans."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from mti_jax.engine.decode_step import DecodeState, create_decode_state, run_decode_step
from mti_jax.engine.edits import create_layer_states
from mti_jax.engine.entrywise_pass import EntrywiseHooks, is_entrywise
from mti_jax.engine.plan import BatchMetadata, Plan
from mti_jax.engine.plan_batches import count_settings, map_settings
from mti_jax.engine.single_eviction import drop_queries, evict_before_first_step, replace_visibility
from mti_jax.engine.step_hooks import EVENTS, StepHooks, gather_events
from mti_jax.engine.step_loop import LoopCarry, run_steps, start_settings
from mti_jax.interventions.events import Event, Events, drop_corruption_events, summarize_events
from mti_jax.interventions.eviction_events import add_eviction_events
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.model_cache import Cache
from mti_models.cache.token_batch import TokenBatch
from mti_models.forward import LAYER_INPUT
from mti_models.layers.attention import Projections, SelfAttention
from mti_models.layers.embedding import Hidden
from mti_models.layers.experts import EXPERT_INDICES, list_expert_layers
from mti_models.layers.token_mixer import LayerOptions, MixResult
from mti_models.packing import Packing, run_packed_layers
from mti_models.prefill import embed_next_tokens
from mti_models.transformer import Transformer

_STATISTICS = "statistics"

# The experts that each token was routed to, in the layers with experts that a run computed.
Routes = Int[Array | np.ndarray, "*settings batch tokens layers choices"]


class ForcedBatch(NamedTuple):
    prompt: Cache  # prefilled; may have no slots
    tokens: Int[Array | np.ndarray, "batch tokens"]  # fed after it
    token_counts: Int[Array | np.ndarray, "batch"]
    metadata: BatchMetadata
    packing: Packing | None = None  # of `tokens`, for the passes that take them all at once


class CleanRun(NamedTuple):
    token_batch: TokenBatch
    layer_inputs: dict[int, Hidden]
    hidden: Hidden  # the last block's output
    routes: Routes | None = None  # if given, attacked runs record theirs too


class AttackedRun(NamedTuple):
    """Every array has a leading axis of settings."""

    hidden: Float[Array, "settings batch tokens hidden"]
    statistics: list[Event]  # of (settings, steps, batch); a name may repeat
    events: Events  # stacked over steps; with corruption events only for a trace
    routes: Routes | None = None


def run_clean(model: Transformer, batch: ForcedBatch, input_layers: Collection[int]) -> CleanRun:
    """Run without interventions, and keep the inputs of `input_layers`."""
    hidden, token_batch, _ = embed_next_tokens(model, batch.prompt, batch.tokens, batch.token_counts)
    expert_layers = list_expert_layers(model.config)
    capture = _capture_routes(expert_layers)
    capture |= {index: [LAYER_INPUT, *capture.get(index, ())] for index in input_layers}
    layers = drop_queries(batch.prompt).layers
    results = run_packed_layers(batch.packing, model.blocks, hidden, token_batch, layers, capture=capture)
    layer_inputs = {index: results.arrays[index][LAYER_INPUT] for index in input_layers}
    routes = _gather_routes(results.arrays, expert_layers, batch.packing)
    return CleanRun(token_batch, layer_inputs, results.hidden, routes)


def _capture_routes(expert_layers: Sequence[int]) -> dict[int, list[str]]:
    return {index: [EXPERT_INDICES] for index in expert_layers}


def _gather_routes(
    arrays: Mapping[int, dict[str, Any]], expert_layers: Sequence[int], packing: Packing | None = None
) -> Routes | None:
    by_layer = [arrays[index][EXPERT_INDICES] for index in expert_layers if index in arrays]
    return _stack_routes(by_layer, packing) if by_layer else None


@jax.jit
def _stack_routes(by_layer: list[Array], packing: Packing | None) -> Routes:
    routes = jnp.stack(by_layer, axis=2)
    return routes if packing is None else routes[0][packing.indices]


def run_attacked(
    model: Transformer, batch: ForcedBatch, clean: CleanRun, plans: Plan, trace: bool, traceable: bool = False
) -> AttackedRun:
    """Local plans run in layer-major order from the lowest edited layer, and the others step by step.

    Set `traceable` under a JAX transformation. A host loop, which compiles faster, is then not used.
    """
    expert_layers = () if clean.routes is None else tuple(list_expert_layers(model.config))
    if plans.evicts_once:
        return map_settings(partial(_run_after_eviction, model, batch, clean, trace, expert_layers), plans)
    if plans.is_local:
        return map_settings(partial(_run_layer_major, model, batch, clean, trace, expert_layers), plans)
    if traceable:
        return _scan_steps(model, batch, plans, trace)
    return _loop_over_steps(model, batch, plans, trace, expert_layers)


def _run_after_eviction(
    model: Transformer,
    batch: ForcedBatch,
    clean: CleanRun,
    trace: bool,
    expert_layers: Sequence[int],
    plan: Plan,
) -> AttackedRun:
    visibility = evict_before_first_step(
        model, batch.metadata, batch.prompt, batch.tokens[:, 0], batch.token_counts > 0, plan
    )
    layers = replace_visibility(drop_queries(batch.prompt), visibility).layers
    results = run_packed_layers(
        batch.packing,
        model.blocks,
        clean.layer_inputs[plan.layers[0]],
        clean.token_batch,
        layers,
        layer_range=range(plan.layers[0], len(model.blocks)),
        capture=_capture_routes(expert_layers),
    )
    routes = _gather_routes(results.arrays, expert_layers, batch.packing)
    events = add_eviction_events({}, layers, plan.layers, batch.metadata.prompt_ends) if trace else {}
    return AttackedRun(results.hidden, [], events, routes)


def _run_layer_major(
    model: Transformer,
    batch: ForcedBatch,
    clean: CleanRun,
    trace: bool,
    expert_layers: Sequence[int],
    plan: Plan,
) -> AttackedRun:
    if not plan.layers:
        return AttackedRun(clean.hidden, [], {})
    layer_count = len(model.blocks)
    results = run_packed_layers(
        batch.packing,
        model.blocks,
        clean.layer_inputs[plan.layers[0]],
        clean.token_batch,
        batch.prompt.layers,
        layer_range=range(plan.layers[0], layer_count),
        record_attention=plan.find_attention_layers(layer_count),
        hooks={
            index: SequenceHooks(plan.select_layer(index), batch.metadata, trace) for index in plan.layers
        },
        capture=_capture_routes(expert_layers),
    )
    statistics = [event for index in plan.layers for event in results.arrays[index][_STATISTICS].values()]
    routes = _gather_routes(results.arrays, expert_layers, batch.packing)
    return AttackedRun(results.hidden, statistics, gather_events(results.arrays, plan.layers), routes)


class SequenceHooks(struct.PyTreeNode):
    """`LayerHooks` that scan `StepHooks` over the tokens, so that the rest of the block takes all at once.

    A layer whose interventions are all entrywise needs no scan.
    """

    plan: Plan
    metadata: BatchMetadata
    trace: bool = struct.field(pytree_node=False)

    def __call__(
        self,
        mixer: SelfAttention,
        projections: Projections,
        token_batch: TokenBatch,
        state: LayerCache,
        options: LayerOptions,
        hook_state: None,
    ) -> MixResult:
        hooks, width = StepHooks(self.plan, self.metadata, applies_edits=True), token_batch.ordinals.shape[1]

        def step(carry: tuple[LayerCache, Any], inputs: tuple[Array, Projections]) -> tuple[tuple, tuple]:
            (layer, hook_state), (index, projections) = carry, inputs
            token = token_batch.select_tokens(index[None])
            result = hooks(mixer, projections, token, layer, options._replace(write=True), hook_state)
            records = _record_events(result.arrays[EVENTS], self.trace)
            return (result.state, result.hook_state), (result.output[:, :, 0], *records)

        by_step = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0)[:, :, :, None], projections)
        layer = self.plan.allocate_layer_fields(0, replace(state, cross=None))
        layer = layer.grow_capacity(state.capacity + width)
        if all(is_entrywise(bound) for bound in self.plan.interventions if bound.layers):
            output = EntrywiseHooks(self.plan)(mixer, projections, token_batch, layer, options, None).output
            return MixResult(output, state, {_STATISTICS: {}, EVENTS: {}})
        carry = layer, create_layer_states(self.plan, layer, True)
        (layer, _), (output, statistics, events) = jax.lax.scan(step, carry, (jnp.arange(width), by_step))
        if self.trace:
            events = add_eviction_events(events, [layer], [0], self.metadata.prompt_ends)
        return MixResult(jnp.moveaxis(output, 0, 2), state, {_STATISTICS: statistics, EVENTS: events})


def _record_events(events: Events, trace: bool) -> tuple[dict[str, Event], Events]:
    return summarize_events(events), events if trace else drop_corruption_events(events)


@dataclass(frozen=True)
class _ForcedStep:
    """A `StepFunction` that feeds the batch's next token. The carry's extra is that token's index."""

    trace: bool
    donate: bool
    expert_layers: tuple[int, ...] = ()  # whose routes it returns

    def __call__(
        self, model: Transformer, batch: ForcedBatch, plan: Plan, carry: LoopCarry
    ) -> tuple[LoopCarry, tuple]:
        hidden, state, events, arrays = run_decode_step(
            model,
            plan,
            batch.metadata,
            *carry[:3],
            donate=self.donate,
            capture=_capture_routes(self.expert_layers),
        )
        carry = LoopCarry(state, *_select_next_token(batch.tokens, batch.token_counts, carry.extra))
        return carry, (
            hidden,
            _gather_routes(arrays, self.expert_layers),
            *_record_events(events, self.trace),
        )


@jax.jit
def _select_next_token(tokens: Array, token_counts: Array, index: Array) -> tuple[Array, Array, Array]:
    return jnp.take(tokens, index + 1, axis=1, mode="clip"), index + 1 < token_counts, index + 1


def _create_carry(batch: ForcedBatch, plans: Plan) -> LoopCarry:
    capacity = batch.prompt.capacity + batch.tokens.shape[1] + plans.extra_capacity
    cache = plans.allocate_fields(batch.prompt).grow_capacity(capacity)
    return LoopCarry(
        DecodeState(cache, {}), batch.tokens[:, 0], batch.token_counts > 0, np.zeros((), np.int32)
    )


def _loop_over_steps(
    model: Transformer, batch: ForcedBatch, plans: Plan, trace: bool, expert_layers: tuple[int, ...]
) -> AttackedRun:
    setting_count, width = count_settings(plans), batch.tokens.shape[1]
    carry = _create_carry(batch, plans)
    plans, carry = start_settings(model, plans, setting_count, carry, recording=True, donate=False)
    inputs = batch._replace(prompt=None, packing=None)  # type: ignore[arg-type]
    step = _ForcedStep(trace, donate=True, expert_layers=expert_layers)
    carry, outputs = run_steps(step, model, inputs, plans, carry, width, setting_count > 1)
    if outputs is None:
        return AttackedRun(jnp.zeros((1, len(batch.tokens), width, model.config.hidden_size)), [], {})
    if trace:
        layers, prompt_ends = carry.state.cache.layers, batch.metadata.prompt_ends
        outputs = *outputs[:-1], add_eviction_events(outputs[-1], layers, plans.layers, prompt_ends)
    hidden, routes, statistics, events = (
        outputs if setting_count > 1 else jax.tree.map(lambda x: x[None], outputs)
    )
    hidden, routes, statistics = jax.tree.map(
        lambda x: np.pad(x, [(0, width - size if axis == 1 else 0) for axis, size in enumerate(x.shape)]),
        (hidden, routes, statistics),
    )
    hidden, routes = jax.tree.map(lambda x: x[:, :, :, 0].swapaxes(1, 2), (hidden, routes))
    return AttackedRun(jax.device_put(hidden), list(statistics.values()), events, routes)


@jax.jit(static_argnums=3)
def _scan_steps(model: Transformer, batch: ForcedBatch, plans: Plan, trace: bool) -> AttackedRun:
    """The differentiable form of `_loop_over_steps`, without routes."""
    model, carry = model.flatten_parts(), _create_carry(batch, plans)

    def run_setting(plan: Plan) -> AttackedRun:
        step = partial(_ForcedStep(trace, donate=False), model, batch, plan)
        first = carry._replace(state=create_decode_state(plan, carry.state.cache, recording=True))
        _, (hidden, _, statistics, events) = jax.lax.scan(
            lambda carry, _: step(carry), first, length=batch.tokens.shape[1]
        )
        return AttackedRun(hidden[:, :, 0].swapaxes(0, 1), list(statistics.values()), events)

    return map_settings(run_setting, plans)
