"""Repeat a step until no row is active. The host regains control often, so that it can be interrupted."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mti_jax.core.progress import progress_bar
from mti_jax.engine.decode_step import DecodeState, create_decode_state
from mti_jax.engine.plan import Plan
from mti_jax.engine.plan_batches import map_settings, select_setting
from mti_models.cache.packed_state import pack_state, unpack_state
from mti_models.ops.backend import get_backend
from mti_models.sharding import DeviceMesh
from mti_models.transformer import Transformer

_FUSED_STEP_COUNT = 64  # in one call of a compiled loop
_PROGRESS_DELAY_SECONDS = 3


class LoopCarry(NamedTuple):
    state: DecodeState
    token: Int[Any, "batch"]  # the next to be fed
    active_mask: Bool[Any, "batch"]
    extra: Any


# A hashable `step(model, inputs, plan, carry) -> (carry, outputs)`.
StepFunction = Callable[[Transformer, Any, Plan, LoopCarry], tuple[LoopCarry, Any]]


class HostCheck(NamedTuple):
    """A function that runs on the host before an active row is fed a token of `token_mask`."""

    token_mask: Bool[np.ndarray, "vocabulary"]
    update_carry: Callable[[LoopCarry], LoopCarry]  # it may also be called after any other step


def run_steps(
    step: StepFunction,
    model: Transformer,
    inputs: Any,
    plan: Plan,
    carry: LoopCarry,
    max_steps: int,
    is_stacked: bool,
    host_check: HostCheck | None = None,
) -> tuple[LoopCarry, Any]:
    """Return the last carry, and the outputs as NumPy arrays stacked over steps, or None without a step.

    The arrays of `carry` are deleted. If `is_stacked`, the plan, the carry and the results have a leading
    axis of settings.
    """
    model, inputs = model.flatten_parts(), jax.device_put(inputs)
    is_fused, step_axis, chunks = get_backend().fuses_loops, int(is_stacked), []
    pause_mask = jax.device_put(host_check.token_mask) if host_check and is_fused else None
    if not is_fused and plan.is_local:  # other plans read the layers outside the blocks
        carry = _map_layers(pack_state, carry)
    with progress_bar("Decoding", max_steps, show=True, delay_seconds=_PROGRESS_DELAY_SECONDS) as advance:
        while np.asarray(carry.active_mask).any():
            if is_fused:
                carry, *log = run_fused_steps(step, is_stacked, model, inputs, plan, carry, pause_mask)
                outputs, step_count = jax.device_get(log)
                outputs = jax.tree.map(operator.itemgetter(slice(step_count)), outputs)
            else:
                (carry, outputs), step_count = _run_step(step, is_stacked, model, inputs, plan, carry), 1
            if host_check:
                carry = host_check.update_carry(carry)
            chunks.append(outputs)
            advance(step_count)

    def join_chunks(*arrays: Any) -> np.ndarray:
        joined = np.concatenate([np.asarray(array)[... if is_fused else None] for array in arrays])
        return np.moveaxis(joined, 0, step_axis)

    return _map_layers(unpack_state, carry), jax.tree.map(join_chunks, *chunks) if chunks else None


def _map_layers(function: Callable[[Any], Any], carry: LoopCarry) -> LoopCarry:
    cache = replace(carry.state.cache, layers=tuple(map(function, carry.state.cache.layers)))
    return carry._replace(state=carry.state._replace(cache=cache))


def _run_step(
    step: StepFunction, is_stacked: bool, model: Transformer, inputs: Any, plan: Plan, carry: LoopCarry
) -> tuple[LoopCarry, Any]:
    return (map_settings if is_stacked else operator.call)(partial(step, model, inputs), plan, carry)


@jax.jit(static_argnums=(0, 1), donate_argnums=5)
def run_fused_steps(
    step: StepFunction,
    is_stacked: bool,
    model: Transformer,
    inputs: Any,
    plan: Plan,
    carry: LoopCarry,
    pause_mask: Bool[Array, "vocabulary"] | None = None,
) -> tuple[LoopCarry, Any, Array]:
    """Run up to `_FUSED_STEP_COUNT` steps as one program. Also return their outputs and their count.

    It returns early after a step that gives an active row a token of `pause_mask`.
    """
    # Under `jit`, it is traced once for both the shapes of its outputs and the loop.
    run_step = jax.jit(partial(_run_step, step, is_stacked, model, inputs, plan), inline=True)

    def iterate(loop: tuple[LoopCarry, Any, Array]) -> tuple[LoopCarry, Any, Array]:
        carry, log, count = loop
        carry, outputs = run_step(carry)
        return carry, jax.tree.map(lambda rows, row: rows.at[count].set(row), log, outputs), count + 1

    def should_continue(loop: tuple[LoopCarry, Any, Array]) -> Array:
        carry, _, count = loop
        has_work = carry.active_mask.any() & (count < _FUSED_STEP_COUNT)
        if pause_mask is None:
            return has_work
        return has_work & ((count == 0) | ~(carry.active_mask & pause_mask[carry.token]).any())

    log = jax.tree.map(
        lambda x: jnp.zeros((_FUSED_STEP_COUNT, *x.shape), x.dtype), run_step.eval_shape(carry)[1]
    )
    return jax.lax.while_loop(should_continue, iterate, (carry, log, jnp.int32(0)))


def start_settings(
    model: Transformer, plans: Plan, setting_count: int, carry: LoopCarry, recording: bool, donate: bool
) -> tuple[Plan, LoopCarry]:
    """Give each of the stacked `plans` a copy of `carry` with new hook states. A single one is unstacked."""
    if setting_count == 1:
        plan = select_setting(plans, 0)
        cache = carry.state.cache if donate else copy_arrays(carry.state.cache)
        return plan, carry._replace(state=create_decode_state(plan, cache, recording))
    carry = carry._replace(state=DecodeState(plans.allocate_fields(carry.state.cache), {}))
    # Replicas split the settings if they can't split the rows.
    mesh = model.mesh if len(carry.token) % model.mesh.replica_count else None

    def replicate(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return np.broadcast_to(leaf, (setting_count, *leaf.shape))
        return _replicate_array(leaf, setting_count, mesh)

    carry = jax.tree.map(replicate, carry)
    hook_states = map_settings(
        lambda plan, cache: create_decode_state(plan, cache, recording).hook_states, plans, carry.state.cache
    )
    return plans, carry._replace(state=DecodeState(carry.state.cache, hook_states))


@jax.jit(static_argnums=(1, 2))
def _replicate_array(array: Array, count: int, mesh: DeviceMesh | None) -> Array:
    replicated = jnp.broadcast_to(array, (count, *array.shape))
    return replicated if mesh is None else mesh.shard_settings(replicated)


def copy_arrays(tree: Any) -> Any:
    """Return a copy for `run_steps` to delete."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf, may_alias=False), tree)
