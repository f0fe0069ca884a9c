"""Answer from reused passages, and compare each run with the fresh read."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mti_jax.core.padding import round_up_length
from mti_jax.engine.batching import Batch
from mti_jax.engine.forced_runs import run_plans
from mti_jax.engine.generation import Outputs
from mti_jax.engine.plan import Plan
from mti_jax.inputs.cached_prompts import attach_cache
from mti_jax.inputs.examples import Examples
from mti_jax.metrics.token_metrics import compare_in_chunks
from mti_jax.tasks.builtin.retrieval.prompt_caches import (
    PassageStore,
    Repair,
    build_prompt_cache,
    concatenate_caches,
)

States = Float[np.ndarray, "tokens hidden"]  # the last block's, at each step of the fresh read's answer


class ReuseScores(NamedTuple):
    """The columns of `REUSE_METRICS`."""

    kl: float
    recomputed_share: float
    first_token_ms: float
    time_saved: float


class _FreshRead(NamedTuple):
    answer_tokens: list[int]
    states: States
    first_token_ms: float


@dataclass
class ReuseComparison:
    """Runs plans on a set of examples. The first plan of the first call must be the clean one.

    Attributes:
        generate: From prompts and plans to each plan's outputs.
    """

    store: PassageStore
    generate: Callable[[Examples, Sequence[Plan]], list[Outputs]]
    batch_size: int | None
    _fresh_reads: dict[int, _FreshRead] = field(default_factory=dict)  # by example id

    def run_batches(
        self,
        prompts: Examples,
        batches: Sequence[Batch],
        plans: Sequence[Plan],
        repairs: Sequence[Repair | None],
    ) -> tuple[list[Outputs], list[dict[int, ReuseScores]]]:
        """Return each plan's outputs and scores by row. Plans with equal `repairs` share their caches."""
        indices_by_repair = defaultdict(list)
        for index, repair in enumerate(repairs):
            indices_by_repair[repair].append(index)
        outputs: list[Outputs] = [{} for _ in plans]
        scores: list[dict[int, ReuseScores]] = [{} for _ in plans]
        # `batches` repeats each batch for every group of plans that shares a prefill.
        for rows in dict.fromkeys(tuple(batch.indices.tolist()) for batch in batches):
            for repair, indices in indices_by_repair.items():
                results = self._run_plans(prompts[rows], [plans[index] for index in indices], repair)
                for index, (batch_outputs, batch_scores) in zip(indices, results, strict=True):
                    outputs[index] |= {rows[row]: output for row, output in batch_outputs.items()}
                    scores[index].update(zip(rows, batch_scores, strict=True))
        return outputs, scores

    def _run_plans(
        self, prompts: Examples, plans: Sequence[Plan], repair: Repair | None
    ) -> list[tuple[Outputs, list[ReuseScores]]]:
        caches, shares, durations = zip(
            *(build_prompt_cache(self.store, prompts[[row]], repair) for row in range(len(prompts))),
            strict=True,
        )
        # An intervention may act within a fresh prompt's pass, or read its attention weights.
        if repair or not any(plan.interventions for plan in plans):
            prompts = attach_cache(self.store.lm, prompts, concatenate_caches(caches))
        del caches
        outputs, ids = self.generate(prompts, plans), prompts.ids.tolist()
        answers = [
            self._fresh_reads[example_id].answer_tokens
            if example_id in self._fresh_reads
            else _list_scored_tokens(*outputs[0][row])
            for row, example_id in enumerate(ids)
        ]
        states = self._compute_states(prompts, answers, plans)
        fresh_reads = [
            self._fresh_reads.setdefault(example_id, read)
            for example_id, read in zip(ids, map(_FreshRead, answers, states[0], durations), strict=True)
        ]
        savings = [1 - ms / read.first_token_ms for ms, read in zip(durations, fresh_reads, strict=True)]
        return [
            (
                plan_outputs,
                list(
                    map(ReuseScores, self._compute_kl(fresh_reads, plan_states), shares, durations, savings)
                ),
            )
            for plan_outputs, plan_states in zip(outputs, states, strict=True)
        ]

    def _compute_states(
        self, prompts: Examples, answers: Sequence[list[int]], plans: Sequence[Plan]
    ) -> list[list[States]]:
        """Teacher-force `answers`. Return the states by plan and row."""
        examples = replace(prompts, tokens=[a + b for a, b in zip(prompts.tokens, answers, strict=True)])
        states: dict[tuple[int, int], States] = {}
        for batch in run_plans(self.store.lm.model.flatten_parts(), examples, plans, self.batch_size, False):
            for run in batch.runs:
                scored = np.asarray(run.hidden)[: len(batch.examples)][batch.scored_mask]
                states |= {(run.setting, row): scored[tokens] for row, tokens in batch.slice_examples()}
        return [[states[index, row] for row in range(len(examples))] for index in range(len(plans))]

    def _compute_kl(self, fresh_reads: Sequence[_FreshRead], states: Sequence[States]) -> list[float]:
        """Return each row's mean KL(fresh read || `states`)."""
        clean, attacked = np.concatenate([read.states for read in fresh_reads]), np.concatenate(states)
        is_changed = (clean != attacked).any(1)
        if not is_changed.any():
            return [0.0] * len(states)
        indices = np.arange(len(clean), dtype=np.int32)
        padded_indices = np.resize(indices, round_up_length(len(indices)))
        model = self.store.lm.model.flatten_parts()
        clean_rows, attacked_rows = jax.device_put((clean[padded_indices], [attacked[padded_indices]]))
        _, scores = compare_in_chunks(model, clean_rows, attacked_rows, indices, np.zeros_like(indices))
        boundaries = np.cumsum([len(row_states) for row_states in states[:-1]], dtype=int)
        return [float(kl.mean()) for kl in np.split(np.where(is_changed, scores.kl[0], 0), boundaries)]


def _list_scored_tokens(tokens: list[int], stop_reason: str) -> list[int]:
    """Return a token for each step. Outputs omit a final EOS, which is never fed, so 0 replaces it."""
    return tokens if stop_reason in ("stop", "length") else [*tokens, 0]
