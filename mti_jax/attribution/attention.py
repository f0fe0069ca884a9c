"""Record each head's attention weights, in a clean and an attacked run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from mti_jax.attribution.attention_record import AttentionRecord
from mti_jax.core.padding import pad_sequences, round_up_length
from mti_jax.core.spec import normalize_indices, validate_number
from mti_jax.core.spec_parser import get_run_label
from mti_jax.engine.batching import Batch, plan_batches
from mti_jax.engine.decode_step import create_decode_state, run_decode_step
from mti_jax.engine.memory import Workload, count_hook_bytes
from mti_jax.engine.plan import BatchMetadata, Interventions, Plan, normalize_interventions
from mti_jax.engine.prefill import count_image_tokens, prefill_prompts
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.engine.step_loop import copy_arrays
from mti_jax.inputs.detokenization import decode_token_texts
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.spans import build_span_indices
from mti_jax.inputs.tokenization import Texts, check_model, encode_scored_texts
from mti_jax.interventions.base import select_layers
from mti_jax.interventions.event_tables import warn_of_zero_gradients
from mti_jax.interventions.events import ZeroGradientEvent, find_events
from mti_models.cache.model_cache import Cache
from mti_models.device_memory import require_host_memory
from mti_models.language_model import LanguageModel, TemplateVariables
from mti_models.layers.attention import SELF_WEIGHTS
from mti_models.transformer import Transformer

Weights = Float[np.ndarray, "examples layers heads queries entries"]


@guard_memory(LOWER_BATCH_SIZE)
def record_attention(
    lm: LanguageModel,
    texts: Texts,
    attack: Interventions = None,
    *,
    defense: Interventions = None,
    layers: int | Sequence[int] | None = None,
    prompt: Texts | None = None,
    chat: bool = False,
    template_variables: TemplateVariables = None,
    images: Any = None,
    seed: int = 0,
    examples: int | Sequence[int] | None = None,
    batch_size: int | None = None,
) -> AttentionRecord:
    """Feed each text to a clean and an attacked run, and record the attention weights of every head.

    The runs are those of `score`, but a text's last token is fed too, so it has a query.

    Args:
        lm: A decoder.
        texts: As in `score`.
        attack: An intervention, a list of interventions, or None.
        defense: An intervention, a list of interventions, or None.
        layers: The indices of the layers to record. By default, all attention layers.
        prompt: As in `score`. Its tokens are entries, and only its last one is also a query.
        chat: As in `score`.
        template_variables: As in `generate`.
        images: As in `score`.
        seed: The seed of the interventions' random streams.
        examples: As in `generate`.
        batch_size: The number of texts per batch. By default, it is derived from the available memory.

    Returns:
        An `xarray.Dataset` with a `plot` method. Its variables `clean` and `attacked` have the dimensions
        `example`, `layer`, `head` (query heads), `query` (from 0) and `entry` (ordinals). Padding is NaN.
        The coordinates `query_token` and `entry_token` hold the tokens' texts, and `query_position` each
        query's ordinal.

    Raises:
        MTIError: If an argument is invalid, a layer is recurrent, the attack would never fire, or the result
            or a batch doesn't fit in memory.

    Examples:
        >>> attack = mti.Attack(mti.Gaussian(1.0), layers=[3])
        >>> record = mti.record_attention(lm, "The tide came in", attack, layers=[3, 4])
        >>> dict(record["attacked"].sizes)
        {'example': 1, 'layer': 2, 'head': 12, 'query': 4, 'entry': 4}
        >>> record["entry_token"].values.tolist()
        [['The', ' tide', ' came', ' in']]
    """
    check_model(lm, "record_attention", "decoder")
    lm = lm.with_template_variables(template_variables)
    inputs = encode_scored_texts(lm, texts, prompt, chat, images).with_ids(examples)
    indices = {
        validate_number("layer", index, int, high=lm.n_layers - 1)
        for index in normalize_indices("layer", layers) or ()
    }
    layers = select_layers(lm, sorted(indices), "attention", "record_attention reads attention layers")
    plan = Plan.build_validated(lm, attack, defense, seed, inputs.get_bounds(new_tokens=1))
    clean, attacked = _record_runs(lm.model, inputs, plan, layers, batch_size)
    run_label = get_run_label(
        normalize_interventions("attack", attack), normalize_interventions("defense", defense)
    )
    token_texts = [decode_token_texts(lm, tokens) for tokens in inputs.tokens]
    record = AttentionRecord.from_arrays(clean, attacked, layers, token_texts, inputs.prompt_ends)
    return record.assign_attrs(model=lm.name, run_label=run_label)


def _record_runs(
    model: Transformer, examples: Examples, plan: Plan, layers: list[int], batch_size: int | None
) -> tuple[Weights, Weights]:
    head_count = max(model.config.layers[index].heads for index in layers)
    query_count, entry_count = (examples.lengths - examples.prompt_ends).max(), examples.lengths.max()
    shape = 2, len(examples), len(layers), head_count, int(query_count), int(entry_count)
    require_host_memory(
        4 * np.prod(shape, dtype=float),
        f"two runs' weights of the shape {shape[1:]}",
        "record fewer layers= or texts, or pass the start of each text as prompt=",
    )
    weights = np.full(shape, np.nan, np.float32)
    model, zero_gradient_count = model.flatten_parts(), 0
    # The clean run takes the same path, so that an attack without an effect gives equal weights.
    plans = [replace(plan, interventions=()), plan] if plan.interventions else [plan]
    for indices, padded_indices, _ in _plan_recording(model, examples, plan, batch_size):
        batch = examples[padded_indices]
        starts = batch.prompt_ends * (not plan.steps_prompt)
        capacity = round_up_length(batch.lengths.max()) + plan.extra_capacity
        cache = prefill_prompts(model, batch, starts, capacity, [plan])
        for run_weights, run_plan in zip(weights, plans, strict=False):
            for ordinals, by_layer, zero_gradient_mask in _feed_tokens(model, run_plan, batch, cache, layers):
                is_query = (ordinals >= batch.prompt_ends) & (ordinals < batch.lengths)
                rows = np.flatnonzero(is_query[: len(indices)])
                queries, width = (ordinals - batch.prompt_ends)[rows], batch.lengths.max()
                for index, values in enumerate(by_layer):
                    run_weights[indices[rows], index, : values.shape[1], queries, :width] = values[
                        rows, :, :width
                    ]
                zero_gradient_count += int(zero_gradient_mask[: len(indices)].sum())
        del cache  # free it before the next one is allocated
    warn_of_zero_gradients(zero_gradient_count)
    for example, length in enumerate(examples.lengths):
        weights[0, example, ..., length:] = weights[1, example, ..., length:] = np.nan
    if not plan.interventions:
        weights[1] = weights[0]
    return weights[0], weights[1]


def _plan_recording(
    model: Transformer, examples: Examples, plan: Plan, batch_size: int | None
) -> list[Batch]:
    workload = Workload(
        "score_steps",
        capacity=round_up_length(examples.lengths.max()),
        prompt_tokens=0 if plan.steps_prompt else round_up_length(examples.prompt_ends.max()),
        image_tokens=count_image_tokens(examples),
        cache_copies=1,  # the prefill that both runs start from
        hook_bytes=count_hook_bytes(model, [plan], recording=False),
    )
    return plan_batches(model, examples.lengths, workload, batch_size)


def _feed_tokens(
    model: Transformer, plan: Plan, batch: Examples, cache: Cache, layers: list[int]
) -> Iterator[tuple[np.ndarray, list[Float[np.ndarray, "batch heads slots"]], np.ndarray]]:
    """Feed the tokens that `cache` lacks. Yield each step's ordinals, weights and rows without a gradient."""
    spans = build_span_indices(batch.spans or [{}] * len(batch), plan.span_names, cache.capacity)
    metadata = BatchMetadata(batch.ids, batch.prompt_ends, spans)
    state = create_decode_state(plan, copy_arrays(cache), recording=False)
    tokens, starts = pad_sequences(batch.tokens, batch.lengths.max()), np.asarray(cache.length)
    capture = {index: [SELF_WEIGHTS] for index in layers}
    for step_index in range((batch.lengths - starts).max()):
        ordinals = starts + step_index
        token = jax.device_put(tokens[np.arange(len(batch)), np.minimum(ordinals, batch.lengths - 1)])
        _, state, events, arrays = run_decode_step(
            model, plan, metadata, state, token, ordinals < batch.lengths, donate=True, capture=capture
        )
        zero_gradient_mask = np.zeros(len(batch), bool)
        for _, _, event in find_events(events, ZeroGradientEvent):
            zero_gradient_mask |= np.asarray(event.row_mask)
        yield ordinals, jax.device_get([arrays[index][SELF_WEIGHTS] for index in layers]), zero_gradient_mask
