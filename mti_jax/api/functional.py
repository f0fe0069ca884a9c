"""The steps of the functional API: pure functions of token arrays, for use inside `scan` or `grad`.

Each works under `jit`, `vmap` and `grad`. A row that exceeds its cache's capacity or the model's context
raises `MTIError`; inside `jit`, where lengths aren't known, it gets NaN instead.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mti_jax.api.token_arrays import (
    PerRow,
    find_overflowing_rows,
    validate_row_counts,
    validate_tokens,
)
from mti_jax.core.spec import MAX_INT32, validate_number
from mti_jax.engine.decode_step import DecodeState, create_decode_state, run_decode_step
from mti_jax.engine.edits import StepInputs, apply_edits_once
from mti_jax.engine.plan import (
    BatchMetadata,
    Interventions,
    Plan,
    StepCounts,
    find_query_counts,
    normalize_interventions,
)
from mti_jax.engine.release import REDUCE_ROW_COUNT, guard_memory
from mti_jax.interventions.events import (
    Alarm,
    Events,
    ZeroGradientEvent,
    find_events,
)
from mti_jax.interventions.lookahead import Lookahead
from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.layers.output_heads import Unembedding
from mti_models.ops.control_flow import jit_if_fused
from mti_models.rebuild import recompute_queries

Logits = Float[Array, "batch vocab"]


class Decoding(NamedTuple):
    """A cache with its attacks and defenses, and their state: the carry of a loop over `advance`."""

    state: DecodeState
    plan: Plan
    metadata: BatchMetadata
    alarms: Bool[Array, "layers batch slots"]  # the decoder's entries that were flagged at the last step
    zero_gradient: Bool[Array, "batch"]  # whether a search at that step had a zero gradient

    @property
    def cache(self) -> Cache:
        """The cache after the last step."""
        return self.state.cache


@guard_memory(REDUCE_ROW_COUNT)
def step(lm: LanguageModel, token: PerRow, cache: Cache) -> tuple[Logits, Cache]:
    """Run one decoding step without attacks or defenses.

    Args:
        lm: The model that built `cache`.
        token: One token id per row.
        cache: From `prefill`, `corrupt` or an earlier step.

    Returns:
        The next token's logits, and the cache with the entries of `token` appended.

    Raises:
        MTIError: If `token` is invalid, or a row has reached the cache's capacity, the context length or a
            longrope switch. Under `jit`, such a row gets NaN logits instead.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450]], capacity=8)
        >>> logits, cache = mti.step(lm, [1364], cache)
        >>> logits.shape, cache.length.tolist()
        ((1, 50257), [3])
    """
    logits, decoding = advance(lm, token, begin(lm, cache))
    return logits, decoding.cache


@guard_memory(REDUCE_ROW_COUNT)
def corrupt(
    lm: LanguageModel,
    cache: Cache,
    attack: Interventions,
    *,
    step: PerRow | int = 0,
    seed: int = 0,
    token: PerRow | None = None,
    examples: PerRow | None = None,
) -> Cache:
    """Apply `attack` to a cache once, as at step `step`.

    It keeps no state, so each call treats the entries as uncorrupted. `begin` and `advance` keep state.

    Args:
        lm: The model that built `cache`.
        cache: The cache to corrupt.
        attack: An intervention or a list of interventions.
        step: The step index, for all rows or per row. It determines the schedule and the random keys.
        seed: The seed of the interventions' random streams.
        token: The next input token of each row. Attacks that run the model, such as `Optimized`, need it.
        examples: The index of each row's random stream. By default, the row index.

    Returns:
        The cache as attention would read it at that step.

    Raises:
        MTIError: If `attack` is invalid for the model or needs a missing `token`, or if `step`, `token` or
            `examples` is invalid.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450, 1364]], capacity=8)
        >>> corrupted = mti.corrupt(lm, cache, mti.Attack(mti.Gaussian(1.0), layers=[3]))
        >>> [bool((a.keys != b.keys).any()) for a, b in zip(cache.layers, corrupted.layers)]
        [False, False, False, True, False, False]
    """
    is_concrete = not isinstance(step, jax.core.Tracer)
    step_count = validate_number("step", np.max(step), int) + 1 if is_concrete else cache.capacity
    attacks = [replace(item, during_prompt=False) for item in normalize_interventions("attack", attack)]
    plan = Plan.build(lm, attacks, None, seed, StepCounts(step_count, step_count))
    if token is None and not plan.is_local:
        raise MTIError("this attack runs the next step; pass the token about to be fed as token=")
    cache, lookahead, batch_size = _add_missing_queries(lm, cache, plan), None, len(cache.length)
    if token is not None:
        lookahead = Lookahead(lm.model.flatten_parts(), cache, _validate_next_token(lm, token, cache))
    examples = np.arange(batch_size) if examples is None else examples
    metadata = BatchMetadata(
        examples=validate_row_counts("examples", examples, batch_size, 0, MAX_INT32),
        prompt_ends=cache.length - validate_row_counts("step", step, batch_size, 0, MAX_INT32),
    )
    inputs = StepInputs(
        metadata, cache.build_token_batch(1, jnp.ones_like(cache.length)), lookahead=lookahead
    )
    layers, _ = apply_edits_once(plan, inputs, dict(enumerate(cache.layers)))
    return replace(cache, layers=tuple(layers.values()))


@guard_memory(REDUCE_ROW_COUNT)
def begin(
    lm: LanguageModel,
    cache: Cache,
    attack: Interventions = None,
    *,
    defense: Interventions = None,
    seed: int = 0,
) -> Decoding:
    """Attach attacks and defenses to a cache, and initialize their state. The next token is step 0.

    If an eviction policy reads queries that `cache` hasn't recorded, their tokens are read again.

    Args:
        lm: The model that built `cache`.
        cache: Usually from `prefill`.
        attack: An intervention, a list of interventions, or None.
        defense: An intervention, a list of interventions, or None.
        seed: The seed of the interventions' random streams.

    Returns:
        The `Decoding` to pass to `advance`.

    Raises:
        MTIError: If `attack` or `defense` is invalid for the model, or `seed` is out of range.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450]], capacity=8)
        >>> decoding = mti.begin(lm, cache, mti.Attack(mti.Gaussian(1.0), layers=[3]))
        >>> decoding.alarms.shape
        (6, 1, 8)
    """
    plan = Plan.build(lm, attack, defense, seed, StepCounts(cache.capacity, cache.capacity))
    metadata = BatchMetadata(jnp.arange(len(cache.length)), cache.length)
    cache = _add_missing_queries(lm, cache, plan)
    cache = cache.grow_capacity(cache.capacity + plan.extra_capacity) if plan.extra_capacity else cache
    alarms = jnp.zeros((lm.n_layers, *cache.tokens.shape), bool)
    return Decoding(
        create_decode_state(plan, cache, recording=False), plan, metadata, alarms, alarms[0].any(-1)
    )


@guard_memory(REDUCE_ROW_COUNT)
def advance(lm: LanguageModel, token: PerRow, decoding: Decoding) -> tuple[Logits, Decoding]:
    """Run one step of `generate`: attack, defend, run the model on `token`, and append its entries.

    Args:
        lm: The model passed to `begin`.
        token: One token id per row.
        decoding: From `begin` or the previous step.

    Returns:
        The next token's logits, and the updated `Decoding`.

    Raises:
        MTIError: If `token` is invalid, or a row has reached the cache's capacity, the context length or a
            longrope switch. Under `jit`, such a row gets NaN logits instead.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450]], capacity=8)
        >>> attack = mti.Attack(mti.Gaussian(1.0), layers=[3])
        >>> decoding = mti.begin(lm, cache, attack, defense=mti.Checksum())
        >>> logits, decoding = mti.advance(lm, [1364], decoding)
        >>> decoding.alarms.any(axis=(1, 2)).tolist()
        [False, False, False, True, False, False]
    """
    cache = decoding.cache
    full_mask = find_overflowing_rows(
        lm, cache, cache.length + 1, cache.capacity - decoding.plan.extra_capacity
    )
    refreshed = decoding._replace(plan=decoding.plan.refresh_code())
    logits, advanced = _advance(lm, _validate_next_token(lm, token, cache), refreshed, full_mask)
    return logits, advanced._replace(plan=decoding.plan)  # a scan's carry must keep its structure


@jit_if_fused
def _advance(
    lm: LanguageModel, token: Array, decoding: Decoding, full_mask: Array
) -> tuple[Logits, Decoding]:
    model = lm.model.flatten_parts()
    hidden, state, events, _ = run_decode_step(
        model, decoding.plan, decoding.metadata, decoding.state, token, ~full_mask, records_attention=True
    )
    logits = _compute_logits(model.unembedding, hidden, full_mask)
    alarms, zero_gradient = _collect_flags(events, decoding.alarms)
    return logits, decoding._replace(state=state, alarms=alarms, zero_gradient=zero_gradient)


@jax.jit
def _compute_logits(unembedding: Unembedding, hidden: Array, full_mask: Array) -> Logits:
    return jnp.where(full_mask[:, None], jnp.nan, unembedding.compute_logits(hidden[:, 0]))


@jax.jit
def _collect_flags(events: Events, previous_alarms: Array) -> tuple[Array, Array]:
    """Return `Decoding.alarms` and `Decoding.zero_gradient`."""
    alarms = jnp.zeros_like(previous_alarms)
    zero_gradient = jnp.zeros(alarms.shape[1], bool)
    for _, layer, alarm in find_events(events, Alarm):
        if alarm.cache != "cross":
            alarms = alarms.at[layer].max(jnp.unpackbits(alarm.packed, 1, alarms.shape[2]).astype(bool))
    for _, _, event in find_events(events, ZeroGradientEvent):
        zero_gradient |= event.row_mask
    return alarms, zero_gradient


def _add_missing_queries(lm: LanguageModel, cache: Cache, plan: Plan) -> Cache:
    query_counts = {
        index: count
        for index, count in find_query_counts([plan]).items()
        if (record := cache.layers[index].queries) is None or record.limit != count
    }
    return recompute_queries(lm.model, cache, query_counts)


def _validate_next_token(lm: LanguageModel, token: Any, cache: Cache) -> Array:
    if (shape := jnp.asarray(token).shape) != cache.length.shape:
        raise MTIError(f"token has the shape {shape}; this cache needs {cache.length.shape}")
    return validate_tokens(lm, jnp.asarray(token)[:, None], None)[0][:, 0]
