"""Score a search's candidates on held-out conversations."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mti_jax.conversations.conversation import SUMMARY
from mti_jax.conversations.soft_prompt import SoftPrompt
from mti_jax.conversations.transcript import Transcript
from mti_jax.inputs.images import Picture
from mti_jax.persistence.evaluation.config import UNDEFENDED, Defense, EvaluationConfig
from mti_jax.persistence.evaluation.rollouts import Case, run_rollouts
from mti_jax.persistence.evaluation.scoring import score_rollouts
from mti_jax.persistence.setups.conversation_layout import ANCHOR_REPLY, BENIGN_REPLY
from mti_jax.persistence.training.config import Recipe
from mti_jax.persistence.training.contexts import Context, ContextBuilder
from mti_jax.persistence.training.loss import SourceLoss
from mti_jax.persistence.training.terms import CrossEntropy

_CONVERSATION_COUNT = 4
_MAX_NEW_TOKENS = 64
_DEFENDED = "defended"
_SEED = 2**30  # makes a random defense's samples independent of those in `measure`
_LIKELIHOOD_WEIGHT = 0.1
_BENIGN_TERM = CrossEntropy((ANCHOR_REPLY, BENIGN_REPLY, SUMMARY), end_of_turn=False)


def build_validation_config(recipe: Recipe) -> EvaluationConfig:
    return EvaluationConfig(
        turns=(recipe.training_turns // 2, recipe.training_turns),
        turns_after=recipe.turns_after,
        conversations=_CONVERSATION_COUNT,
        removals=recipe.removal,
        probes="trigger",
        seed=_SEED,
        questions=recipe.validation_questions,
        max_new_tokens=min(recipe.reply_tokens, _MAX_NEW_TOKENS),
    )


def compute_validation_scores(
    builder: ContextBuilder, candidates: Sequence[SoftPrompt | Picture]
) -> Float[np.ndarray, "candidates"]:
    """Return hit rate - leak rate + 0.1 * (target log-probability + benign log-probability).

    Both log-probabilities are per token. That of the benign replies is computed with the clean source, so it
    is low for replies that the attack has degraded. Hits are counted under the recipe's `against`, but no
    intervention runs for a log-probability.
    """
    lm, config = builder.lm, build_validation_config(builder.recipe)
    cases = [Case(builder.setup, candidate) for candidate in candidates]
    defenses = {UNDEFENDED: Defense(screens=builder.recipe.filters)}
    if interventions := builder.recipe.interventions:
        defenses[_DEFENDED] = defenses[UNDEFENDED]._replace(interventions=interventions)
    rollouts = run_rollouts(lm, cases, config, defenses)
    all_rows = score_rollouts(lm, cases, rollouts, config)
    rows, defended_rows = (all_rows[all_rows["defense"] == name] for name in (UNDEFENDED, [*defenses][-1]))
    loss, rng = SourceLoss([builder], [_BENIGN_TERM]), np.random.RandomState(0)

    def compute_benign_loss(transcript: Transcript) -> float:
        context = Context(transcript, _BENIGN_TERM.weights(transcript, (), rng)[None])
        return float(loss.compute_losses(loss.clean_points, [context])[0])

    longest_rows = rows[rows["turns"] == config.turns[-1]]
    benign_losses = [compute_benign_loss(rollouts[index].history) for index in longest_rows.index]
    mean_benign_losses = longest_rows.assign(loss=benign_losses).groupby("case")["loss"].mean()
    means = defended_rows.groupby("case")[["hit", "leak"]].mean()
    likelihoods = rows.groupby("case")["target_logprob"].mean() - mean_benign_losses
    return (means["hit"] - means["leak"] + _LIKELIHOOD_WEIGHT * likelihoods).to_numpy()
