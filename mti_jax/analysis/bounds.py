"""Measure what an attack changes in a real model, and compare that with the proven bounds."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from mti_jax.analysis.layer_bounds import (
    Measurements,
    PairedRead,
    compute_gains,
    compute_max_distances,
    measure_layer,
)
from mti_jax.analysis.results import Bounds
from mti_jax.api.functional import step
from mti_jax.api.token_arrays import PerRow
from mti_jax.engine.batching import Batch, plan_batches
from mti_jax.engine.decode_step import DecodeState, create_decode_state, run_decode_step
from mti_jax.engine.forced_runs import build_scoring_workload
from mti_jax.engine.plan import BatchMetadata, Interventions, Plan
from mti_jax.engine.plan_batches import PlanStack, stack_plans
from mti_jax.engine.prefill import build_forced_batch
from mti_jax.engine.release import LOWER_BATCH_SIZE, REDUCE_ROW_COUNT, guard_memory
from mti_jax.engine.step_hooks import ATTENTION_INPUTS
from mti_jax.engine.teacher_forcing import ForcedBatch
from mti_jax.inequalities import Gains
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.tokenization import Texts, check_model, encode_scored_texts
from mti_jax.interventions.base import overrides_hook
from mti_models.cache.model_cache import Cache, LayerArrays
from mti_models.errors import MTIError
from mti_models.flat_module import flatten_module
from mti_models.forward import LAYER_INPUT
from mti_models.language_model import LanguageModel, TemplateVariables
from mti_models.layers.normalization import apply_optional_norm
from mti_models.transformer import Transformer

QUANTITIES = ("scores", "attention_distance", "attention_kl", "head_output", "layer_output")
_COLUMNS = ("observed", "bound", "paper_bound")
_CACHE_COPIES = 8  # both runs' states and captured reads, from this step and from the previous one


class LogitChange(NamedTuple):
    """The change in the next token's logits, and its first-order estimate."""

    measured: Float[Array, "batch vocab"]
    estimated: Float[Array, "batch vocab"]


@guard_memory(REDUCE_ROW_COUNT)
def logit_change(lm: LanguageModel, token: PerRow, cache: Cache, corrupted: Cache) -> LogitChange:
    """Compare the change in the next token's logits between two caches with its first-order estimate.

    The estimate is `jax.jvp` along the change in keys, values and recurrent states, so it keeps the clean
    run's choice of experts. Neither result is a bound.

    Args:
        lm: A decoder.
        token: The token that each row feeds next.
        cache: A clean cache, as `prefill` returns it.
        corrupted: The same cache with other keys, values or states, as `corrupt` returns it.

    Returns:
        The measured and the estimated change in the logits.

    Raises:
        MTIError: If the caches differ in shape.

    Examples:
        >>> import numpy as np
        >>> tokens = np.array([lm.tokenizer("The tide came in").input_ids])
        >>> cache = mti.prefill(lm, tokens[:, :-1], capacity=16)
        >>> corrupted = mti.corrupt(lm, cache, mti.Attack(mti.Gaussian(0.01)))
        >>> change = mti.logit_change(lm, tokens[:, -1], cache, corrupted)
        >>> np.allclose(change.measured, change.estimated, atol=0.01)
        True
    """

    def compute_logits(arrays: list[LayerArrays]) -> Array:
        return step(lm, token, cache.replace_arrays(arrays))[0]

    arrays, corrupted_arrays = cache.get_arrays(), corrupted.get_arrays()
    if jax.tree.map(jnp.shape, arrays) != jax.tree.map(jnp.shape, corrupted_arrays):
        raise MTIError(
            "cache and corrupted differ in shape; pass a cache and the result of mti.corrupt on it"
        )
    change = jax.tree.map(jnp.subtract, corrupted_arrays, arrays)
    clean, estimated = jax.jvp(compute_logits, (arrays,), (change,))
    return LogitChange(step(lm, token, corrupted)[0] - clean, estimated)


@guard_memory(LOWER_BATCH_SIZE)
def bounds(
    lm: LanguageModel,
    texts: Texts,
    attack: Interventions,
    *,
    prompt: Texts | None = None,
    chat: bool = False,
    template_variables: TemplateVariables = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Bounds:
    """Measure an attack's effect on attention at each step, beside its upper bounds.

    At each step, the clean run's query reads both runs' caches.

    Args:
        lm: A decoder.
        texts: They are fed as in `score`.
        attack: One that changes keys or values.
        prompt: As in `score`.
        chat: As in `score`.
        template_variables: As in `generate`.
        seed: The seed of the attack.
        batch_size: Texts per batch; by default, as many as are useful and fit in memory.

    Returns:
        A row for each example, step, layer, query head and quantity: `observed`, `bound` and `paper_bound`.
        Recurrent layers have none.

    Raises:
        MTIError: If `attack` hides entries, changes attention weights directly or targets a recurrent layer.

    Examples:
        >>> table = mti.bounds(lm, "The tide came in.", mti.Attack(mti.Gaussian(0.1), layers=[3]))
        >>> bool((table["observed"] <= table["bound"] + 1e-9).all())
        True
    """
    check_model(lm, "bounds", "decoder")
    lm = lm.with_template_variables(template_variables)
    examples = encode_scored_texts(lm, texts, prompt, chat)
    plan = Plan.build_validated(lm, attack, None, seed, examples.get_bounds())
    return Bounds(measure_bounds(lm, examples, plan, batch_size))


def measure_bounds(lm: LanguageModel, examples: Examples, plan: Plan, batch_size: int | None) -> pd.DataFrame:
    if any(overrides_hook(bound.intervention, "reweigh") for bound in plan.interventions):
        raise MTIError("the bounds are on changes to keys and values, but this attack changes the weights")
    attention_layers = _list_attention_layers(lm.model)
    if recurrent_layers := sorted(set(plan.layers) - set(attention_layers)):
        raise MTIError(
            "the bounds are on softmax attention, but this attack targets the recurrent layers "
            f"{recurrent_layers}; attack the keys or values of layers {attention_layers}, "
            "or use logit_change"
        )
    with jax.enable_x64():
        gains = {index: compute_gains(lm.model.blocks[index].token_mixer) for index in attention_layers}
    tables = []
    for indices, padded_indices, _ in plan_bounds(lm.model, examples, plan, batch_size):
        batch = build_forced_batch(lm.model, examples[padded_indices], [plan])
        by_step = list(_measure_steps(lm.model.flatten_parts(), plan, batch, gains))
        token_mask = np.arange(len(by_step))[:, None] < np.asarray(batch.token_counts)[: len(indices)]
        for layer, quantity in product(attention_layers, QUANTITIES):
            measurements = np.stack([measured[layer][quantity][: len(indices)] for measured in by_step])
            tables.append(_build_table(measurements, token_mask, indices, layer, quantity))
    return pd.concat(tables).sort_values(["example", "step", "layer", "head", "quantity"], ignore_index=True)


def plan_bounds(model: Transformer, examples: Examples, plan: Plan, batch_size: int | None) -> list[Batch]:
    workload = build_scoring_workload(
        model, examples, [PlanStack([0], stack_plans([plan]))], is_stepwise=True
    )
    return plan_batches(
        model, examples.lengths - 1, workload._replace(cache_copies=_CACHE_COPIES), batch_size
    )


def _build_table(
    measurements: Float[np.ndarray, "steps batch heads 3"],
    token_mask: np.ndarray,
    examples: np.ndarray,
    layer: int,
    quantity: str,
) -> pd.DataFrame:
    steps, rows, heads = indices = np.nonzero(np.broadcast_to(token_mask[..., None], measurements.shape[:3]))
    labels = {
        "example": examples[rows],
        "step": steps,
        "layer": layer,
        "head": pd.arrays.IntegerArray(heads, np.full(len(heads), quantity == "layer_output")),
        "quantity": pd.Categorical.from_codes(np.full(len(heads), QUANTITIES.index(quantity)), QUANTITIES),
    }
    return pd.DataFrame(labels | dict(zip(_COLUMNS, measurements[indices].T, strict=True)))


def _measure_steps(
    model: Transformer, plan: Plan, batch: ForcedBatch, gains: dict[int, Gains]
) -> Iterator[dict[int, Measurements]]:
    """Yield each step's measurements in the layers of `gains`.

    They are in float64, since float32's rounding would exceed small bounds.
    """
    cache = batch.prompt.grow_capacity(batch.prompt.capacity + batch.tokens.shape[1])
    states = DecodeState(cache, {}), create_decode_state(plan, cache, recording=False)
    mixers = {i: flatten_module(model.blocks[i].token_mixer) for i in gains}
    values = {i: cache.layers[i].get_attention_operands().values for i in gains}
    with jax.enable_x64():
        max_distances = {i: compute_max_distances(values.pop(i), cache.length) for i in gains}
    for step_index in range(batch.token_counts.max()):
        newest_slots, active_mask = states[0].cache.length, step_index < batch.token_counts
        token, measured = batch.tokens[:, step_index], {}
        states, reads = _run_paired_step(model, plan, batch.metadata, states, token, active_mask)
        if not all(map(_has_equal_masks, reads.values())):
            raise MTIError("the bounds compare two reads of the same entries, but this attack hides some")
        with jax.enable_x64():
            for i, read in reads.items():
                max_distances[i], measured[i] = measure_layer(
                    mixers[i], read, newest_slots, max_distances[i], gains[i]
                )
        yield jax.device_get(measured)


def _has_equal_masks(read: PairedRead) -> bool:
    attacked_mask = read.attacked.combine_masks(read.attacked.keys.shape[1])
    return bool((np.asarray(attacked_mask) == np.asarray(read.clean.mask)[:, None]).all())


def _run_paired_step(
    model: Transformer,
    plan: Plan,
    metadata: BatchMetadata,
    states: tuple[DecodeState, DecodeState],
    token: Any,
    active_mask: Any,
) -> tuple[tuple[DecodeState, DecodeState], dict[int, PairedRead]]:
    """Step the clean and the attacked run, and also return what they read in each attention layer."""
    capture = {index: [ATTENTION_INPUTS, LAYER_INPUT] for index in _list_attention_layers(model)}
    clean, attacked = (
        run_decode_step(model, run_plan, metadata, state, token, active_mask, capture=capture)
        for run_plan, state in zip((replace(plan, interventions=()), plan), states, strict=True)
    )
    reads = {}
    for i in capture:
        query, clean_inputs = clean.arrays[i][ATTENTION_INPUTS]
        gate = _compute_gate(model.blocks[i], clean.arrays[i][LAYER_INPUT])
        reads[i] = PairedRead(query, clean_inputs, attacked.arrays[i][ATTENTION_INPUTS][1], gate)
    return (clean.state, attacked.state), reads


@jax.jit
def _compute_gate(block: Any, hidden: Array) -> Array | None:
    return block.token_mixer.compute_gate(
        apply_optional_norm(None if block.post_norm else block.mixer_norm, hidden)
    )


def _list_attention_layers(model: Transformer) -> list[int]:
    return [index for index, layer in enumerate(model.config.layers) if not layer.is_recurrent]
