"""The functional form of `score`."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mti_jax.api.token_arrays import (
    PerRow,
    Tokens,
    create_initial_cache,
    validate_row_counts,
    validate_tokens,
)
from mti_jax.engine.plan import (
    BatchMetadata,
    Interventions,
    Plan,
    StepCounts,
)
from mti_jax.engine.plan_batches import stack_plans
from mti_jax.engine.release import REDUCE_ROW_COUNT, guard_memory
from mti_jax.engine.teacher_forcing import ForcedBatch, run_attacked, run_clean
from mti_jax.metrics.token_metrics import compare_predictions
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel


class ArrayScores(NamedTuple):
    """The result of `score_tokens`: one value for each token after the first, and zero where `mask` is false.

    Attributes:
        logprobs: The token's log-probability under the attack.
        clean_logprobs: The token's log-probability in the clean run.
        kl: KL(clean || attacked), in nats.
        alarms: The number of entries that the defenses flagged.
        zero_gradients: The number of searches that had a zero gradient.
        mask: False for prompt tokens and padding.
    """

    logprobs: Float[Array, "batch scored"]
    clean_logprobs: Float[Array, "batch scored"]
    kl: Float[Array, "batch scored"]
    alarms: Float[Array, "batch scored"]
    zero_gradients: Float[Array, "batch scored"]
    mask: Bool[Array, "batch scored"]


@guard_memory(REDUCE_ROW_COUNT)
def score_tokens(
    lm: LanguageModel,
    tokens: Tokens,
    attack: Interventions = None,
    *,
    lengths: PerRow | None = None,
    prompt_lengths: PerRow | int = 1,
    defense: Interventions = None,
    seed: int = 0,
    source: Tokens | None = None,
    source_lengths: PerRow | None = None,
) -> ArrayScores:
    """Score token arrays as `score` scores texts, but differentiably.

    Args:
        lm: A decoder or an encoder-decoder.
        tokens: Token ids, padded on the right to a width of at least 2.
        attack: An intervention, a list of interventions, or None.
        lengths: Each row's token count, without padding. By default, the width of `tokens`.
        prompt_lengths: The number of leading tokens that aren't scored, for all rows or per row.
        defense: An intervention, a list of interventions, or None.
        seed: The seed of the interventions' random streams.
        source: The encoder's token ids, as in `prefill`.
        source_lengths: Each row's token count in `source`.

    Returns:
        `ArrayScores`, with one value for each token after the first.

    Raises:
        MTIError: If a shape, length or token id is invalid, `attack` or `defense` is invalid for the model,
            or `source` doesn't match the kind of model.

    Examples:
        >>> import jax
        >>> def compute_kl(sigma):
        ...     attack = mti.Attack(mti.Gaussian(sigma), layers=[3])
        ...     return mti.score_tokens(lm, [[464, 26450, 1364, 262]], attack).kl.mean()
        >>> bool(jax.grad(compute_kl)(0.1) > 0)
        True
    """
    tokens, lengths = validate_tokens(lm, tokens, lengths)
    batch_size, width = tokens.shape
    if width < 2:
        raise MTIError(f"tokens have the shape {tokens.shape}; scoring needs a width of at least 2")
    plan = Plan.build(lm, attack, defense, seed, StepCounts(width - 1, width - 1))
    if not (isinstance(prompt_lengths, int) and prompt_lengths == 1):
        plan = replace(plan, steps_prompt=True)
    elif any(bound.traits.evicts_once for bound in plan.interventions):
        raise MTIError(
            "Evict(ratio=...) evicts once, at step 0, when prompt_lengths=1 has stored no entry; "
            "use prompt_lengths of at least 2, or continual=True"
        )
    prompt_ends = validate_row_counts("prompt_lengths", prompt_lengths, batch_size, 1, width - 1) - 1
    cache = create_initial_cache(lm, lengths, source, source_lengths)
    batch = ForcedBatch(
        cache, tokens[:, :-1], lengths - 1, BatchMetadata(jnp.arange(batch_size), prompt_ends)
    )
    model = lm.model.flatten_parts()
    clean = run_clean(model, batch, plan.layers[:1])
    attacked = run_attacked(model, batch, clean, stack_plans([plan]), trace=False, traceable=True)
    clean_hidden, hidden = (
        x.reshape(1, batch_size * (width - 1), -1) for x in (clean.hidden, attacked.hidden)
    )
    clean_scores, scores = compare_predictions(
        model.unembedding, clean_hidden[0], hidden, tokens[:, 1:].ravel()
    )
    mask = clean.token_batch.token_mask & (clean.token_batch.ordinals >= prompt_ends[:, None])
    values = (
        jnp.where(mask, x.reshape(mask.shape), 0) for x in (scores.logprobs, clean_scores.logprobs, scores.kl)
    )
    counts = (
        sum((event.value[0].T for event in attacked.statistics if event.name == name), jnp.zeros(mask.shape))
        * mask
        for name in ("alarms", "zero_gradients")
    )
    return ArrayScores(*values, *counts, mask=mask)  # type: ignore[misc]
