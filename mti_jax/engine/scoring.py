"""Reduce the final states of teacher-forced runs to the scores of their tokens."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from mti_jax.core.padding import round_up_length
from mti_jax.engine.forced_runs import BatchRuns, run_plans
from mti_jax.engine.metric_evaluation import MetricEvaluator
from mti_jax.engine.plan import Plan
from mti_jax.inputs.examples import Examples
from mti_jax.interventions.event_tables import EventLog
from mti_jax.metrics.logprob_metrics import LogprobMetric
from mti_jax.metrics.text_metrics import ROUTING_CHANGE
from mti_jax.metrics.token_metrics import TokenScores, compare_in_chunks
from mti_models.language_model import LanguageModel
from mti_models.layers.embedding import Hidden
from mti_models.layers.output_heads import Unembedding
from mti_models.transformer import Transformer


class ScoredText(NamedTuple):
    """One text under one plan."""

    setting: int
    example: int
    clean: TokenScores
    attacked: TokenScores
    statistics: dict[str, float]  # of its events, reduced over layers and steps, and any `ROUTING_CHANGE`
    log: EventLog  # the whole batch's for the first text, and empty for the others
    metrics: dict[str, float]  # of the user's functions


class SelectedLogprobs(NamedTuple):
    """One text under one plan: the log-probabilities of some outputs, for each scored token."""

    setting: int
    example: int
    clean: Float[np.ndarray, "tokens outputs"]
    attacked: Float[np.ndarray, "tokens outputs"]


def score_plans(
    lm: LanguageModel,
    examples: Examples,
    plans: Sequence[Plan],
    batch_size: int | None,
    trace: bool = False,
    metrics: Sequence[LogprobMetric] = (),
) -> Iterator[ScoredText]:
    model = lm.model.flatten_parts()
    for batch_runs in run_plans(model, examples, plans, batch_size, trace):
        yield from _compare_runs(model, examples, batch_runs, metrics)


def compute_selected_logprobs(
    lm: LanguageModel,
    examples: Examples,
    plans: Sequence[Plan],
    batch_size: int | None,
    outputs: Iterable[int],
) -> Iterator[SelectedLogprobs]:
    """For labels and classes, where a few outputs matter and the next token doesn't."""
    model, output_ids = lm.model.flatten_parts(), np.array(list(outputs), np.int32)
    for batch in run_plans(model, examples, plans, batch_size, trace=False):
        count = batch.scored_mask.sum()
        padded_count = round_up_length(count, unit=1, per_doubling=2)
        padded_indices = np.resize(np.flatnonzero(batch.scored_mask), padded_count)
        clean, *all_attacked = (
            np.asarray(_gather_logprobs(model.unembedding, hidden, padded_indices, output_ids))[:count]
            for hidden in (batch.clean_hidden, *(run.hidden for run in batch.runs))
        )
        for run, attacked in zip(batch.runs, all_attacked, strict=True):
            attacked = np.where(batch.find_changed_tokens(run)[:, None], attacked, clean)
            for example, tokens in batch.slice_examples():
                yield SelectedLogprobs(run.setting, example, clean[tokens], attacked[tokens])


@jax.jit
def _gather_logprobs(unembedding: Unembedding, hidden: Hidden, indices: Array, outputs: Array) -> Array:
    logits = unembedding.compute_logits(hidden.reshape(-1, hidden.shape[-1])[indices])
    return jax.nn.log_softmax(logits)[:, outputs]


def _compare_runs(
    model: Transformer, examples: Examples, batch: BatchRuns, metrics: Sequence[LogprobMetric]
) -> Iterator[ScoredText]:
    texts = [examples.tokens[example][examples.prompt_ends[example] + 1 :] for example in batch.examples]
    targets = np.concatenate(texts, dtype=np.int32)
    clean, all_attacked = compare_in_chunks(
        model,
        batch.clean_hidden,
        [run.hidden for run in batch.runs],
        np.flatnonzero(batch.scored_mask),
        targets,
    )
    values_by_metric = (
        MetricEvaluator(model.unembedding, batch, targets).compute_metrics(metrics) if metrics else {}
    )
    for index, run in enumerate(batch.runs):
        is_changed = batch.find_changed_tokens(run)
        attacked = TokenScores(
            *(np.where(is_changed, new[index], old) for new, old in zip(all_attacked, clean, strict=True))
        )
        totals = {name: statistic.reduce().value for name, statistic in run.statistics.items()}
        if run.routing_changes is not None:
            # A token that isn't finite has no meaningful route, and gets the worst value.
            is_nonfinite = np.isinf(np.asarray(attacked.kl))
            changes = np.where(is_nonfinite, 1, is_changed * run.routing_changes[batch.scored_mask])
            totals[ROUTING_CHANGE.name] = np.array(
                [changes[tokens].mean() for _, tokens in batch.slice_examples()]
            )
        for row, (example, tokens) in enumerate(batch.slice_examples()):
            yield ScoredText(
                run.setting,
                example,
                TokenScores(*(values[tokens] for values in clean)),
                TokenScores(*(values[tokens] for values in attacked)),
                {name: float(values[row]) for name, values in totals.items()},
                run.log if row == 0 else EventLog(),
                {name: float(values[index, row]) for name, values in values_by_metric.items()},
            )
