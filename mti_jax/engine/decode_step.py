"""One decoding step: attack the stored entries, apply the defense, run the model, append the new entry.

This is the definition. Teacher forcing runs the same `StepHooks` in layer-major order.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from mti_jax.engine.edits import EditResult, HookStates, StepInputs, apply_edits, create_hook_states
from mti_jax.engine.plan import BatchMetadata, Plan
from mti_jax.engine.step_hooks import ATTENTION_INPUTS, StepHooks, gather_events, needs_step_hooks
from mti_jax.interventions.events import Events
from mti_jax.interventions.lookahead import DefendedStep, Lookahead, Prediction
from mti_models.cache.model_cache import Cache
from mti_models.forward import run_layers
from mti_models.layers.attention import SELF_WEIGHTS
from mti_models.prefill import embed_next_tokens
from mti_models.transformer import Transformer


class DecodeState(NamedTuple):
    """What a decoding loop carries from step to step."""

    cache: Cache
    hook_states: HookStates


class StepResult(NamedTuple):
    hidden: Float[Array, "batch 1 hidden"]  # the last block's output
    state: DecodeState
    events: Events
    arrays: dict[int, dict[str, Any]]  # what was captured, by layer


def create_decode_state(plan: Plan, cache: Cache, recording: bool) -> DecodeState:
    """With `recording`, attacks keep what they need to report the size of each change."""
    cache = plan.allocate_fields(cache)
    return DecodeState(cache, create_hook_states(plan, dict(enumerate(cache.layers)), recording))


def run_decode_step(
    model: Transformer,
    plan: Plan,
    metadata: BatchMetadata,
    state: DecodeState,
    token: Int[Array, "batch"],
    active_mask: Bool[Array, "batch"],
    *,
    records_attention: bool = False,
    donate: bool = False,
    capture: Mapping[int, Collection[str]] = MappingProxyType({}),
) -> StepResult:
    """Feed `token` to the rows of `active_mask`.

    Args:
        records_attention: Update `attention` in every layer, not only where an intervention reads it.
        donate: Update `state` in place where possible, which deletes its arrays.
    """
    layer_count, cache = len(model.blocks), state.cache
    hidden, token_batch, appended = embed_next_tokens(model, cache, token, active_mask)
    edit = EditResult(state.hook_states, dict(enumerate(cache.layers)), {}, {})
    if not plan.is_local:  # otherwise each layer's hooks apply its edits
        donate &= not plan.has_edit_kind("transient")  # the transient copy shares arrays with the stored one
        build_defended_step = partial(_build_defended_step, plan, metadata)
        inputs = StepInputs(metadata, token_batch, None, Lookahead(model, cache, token), build_defended_step)
        edit = apply_edits(plan, inputs, edit.states, edit.stored, donate)
    hooked_layers = {*edit.transient, *(i for i, names in capture.items() if ATTENTION_INPUTS in names)}
    for number, bound in enumerate(plan.interventions):
        for index in bound.layers:
            if plan.is_local or needs_step_hooks(bound, edit.states[index][number]):
                hooked_layers.add(index)
    results = run_layers(
        model.blocks,
        hidden,
        token_batch,
        list(edit.stored.values()),
        write=True,
        is_decode_step=True,
        donate=donate,
        record_attention=range(layer_count) if records_attention else plan.find_attention_layers(layer_count),
        hooks={
            i: StepHooks(plan.select_layer(i), metadata, plan.is_local, edit.transient.get(i))
            for i in hooked_layers
        },
        hook_states={i: edit.states[i] for i in hooked_layers & edit.states.keys()},
        capture=capture,
    )
    hook_states = {
        i: results.hook_states[i] if i in hooked_layers else states for i, states in edit.states.items()
    }
    events = {**edit.events, **gather_events(results.arrays, hooked_layers)}
    state = DecodeState(replace(appended, layers=results.states), hook_states)
    return StepResult(results.hidden, state, events, results.arrays)


def _build_defended_step(plan: Plan, metadata: BatchMetadata, states: HookStates) -> DefendedStep | None:
    """Bind the defenses of a step that is under way, for an attack to evaluate its changes on."""
    defenses = plan.defenses
    defense_states = {i: states[i][-len(defenses.interventions) :] for i in defenses.layers}
    return Partial(predict_stepwise, defenses, metadata, defense_states) if defenses.interventions else None


def predict_stepwise(
    plan: Plan,
    metadata: BatchMetadata,
    hook_states: HookStates,
    model: Transformer,
    cache: Cache,
    tokens: Int[Array, "batch tokens"],
    sample_index: Int[Array, ""] | None,
    captured_weights: Mapping[int, str],
) -> Prediction:
    """Feed `tokens` one at a time under `plan`, differentiably. `sample_index=None` uses the real draws."""
    plan = replace(plan, eot_sample_index=sample_index)
    capture = {index: [name] for index, name in captured_weights.items()}

    def step(state: DecodeState, token: Array) -> tuple[DecodeState, tuple[Array, dict[int, Array]]]:
        active_mask = jnp.ones_like(token, bool)
        result = run_decode_step(model, plan, metadata, state, token, active_mask, capture=capture)
        weights = {index: result.arrays[index][name] for index, name in captured_weights.items()}
        for index, name in captured_weights.items():
            if name == SELF_WEIGHTS:
                weights[index] = move_slot_last(weights[index], state.cache.length)
        return result.state, (result.hidden[:, 0], weights)

    state = DecodeState(plan.allocate_fields(cache), hook_states)
    if tokens.shape[1] == 1:  # a scan would differentiate every part of its carry
        hidden, weights = jax.tree.map(lambda x: x[None], step(state, tokens[:, 0])[1])
    else:
        hidden, weights = jax.lax.scan(step, state, tokens.T)[1]
    logits = model.unembedding.compute_logits(hidden.swapaxes(0, 1))
    return Prediction.from_logits(logits, jax.tree.map(lambda by_step: by_step[-1], weights))


def move_slot_last(weights: Float[Array, "batch heads slots"], slot: Int[Array, "batch"]) -> Array:
    """Move the fed token's weight after the slots, where a pass that doesn't write it has it."""
    is_slot = (jnp.arange(weights.shape[2])[None] == slot[:, None])[:, None]
    return jnp.concatenate(
        [jnp.where(is_slot, 0, weights), weights.sum(-1, where=is_slot, keepdims=True)], axis=-1
    )
