"""Requests that retrieve passages, generate an answer from them, and optionally measure its grounding."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mti_jax.analysis.requests import CacheLengths, PredictionPair
from mti_jax.core.digests import compute_json_digest
from mti_jax.core.padding import compute_chunk_size
from mti_jax.engine.batching import Batch
from mti_jax.engine.generation import check_lengths
from mti_jax.engine.plan import Plan
from mti_jax.inputs.examples import Examples, get_lengths
from mti_jax.inputs.segments import EncodedSegments
from mti_jax.inputs.spans import GENERATED
from mti_jax.interventions.base import Intervention
from mti_jax.interventions.context import SequenceBounds
from mti_jax.reuse.chunks import check_reusable
from mti_jax.reuse.policies import RepairPolicy, validate_policy
from mti_jax.tasks.builtin.retrieval.entailment import EntailmentScorer
from mti_jax.tasks.builtin.retrieval.prompt_caches import PassageStore, Repair
from mti_jax.tasks.builtin.retrieval.retrievers import Retriever
from mti_jax.tasks.builtin.retrieval.reuse_comparison import ReuseComparison, ReuseScores
from mti_jax.tasks.datasets.records import Record
from mti_jax.tasks.requests.generation import NONFINITE_ANSWER, Answer, GenerationRequests
from mti_jax.tasks.resources import AuxiliaryModel
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_QUESTIONS_PER_CHUNK = 16


class RetrievalPlan(NamedTuple):
    query: Plan
    generator: Plan
    repair: Repair | None = None

    def count_cache_bytes(self, lm: LanguageModel, *lengths: Any) -> np.ndarray:
        return self.generator.count_cache_bytes(lm, *lengths)


class Response(NamedTuple):
    answer: Answer  # also non-finite if the query's embedding was
    passages: list[str]
    is_truncated: bool
    cache_lengths: CacheLengths
    reuse_scores: ReuseScores | None  # if any setting reuses passages
    grounding: float = np.nan
    gold_grounding: float = np.nan
    shuffled_grounding: float = np.nan


@dataclass(kw_only=True)
class RetrievalRequests(GenerationRequests):
    """A prediction is a `Response`. `inputs` are the prompts without passages, which depend on the attack.

    Attributes:
        encode_prompt: From an example's id and passages to its prompt, and whether that was truncated.
        token_budget: The maximum length of a prompt.
        entailment: Scores every answer against the passages of the clean run.
    """

    examples: Mapping[int, Record]
    retriever: Retriever
    passage_count: int
    encode_prompt: Callable[[int, list[str]], tuple[EncodedSegments, bool]]
    token_budget: int
    entailment: EntailmentScorer | None
    _store: PassageStore | None = field(default=None, init=False, repr=False)

    has_static_lengths = False

    def get_cache_lengths(self, lm: LanguageModel, example_id: int, prediction: Response) -> CacheLengths:
        return prediction.cache_lengths

    def get_bounds(self, lm: LanguageModel) -> SequenceBounds:
        """Return bounds that cover every possible prompt length."""
        prompt_range = [range(self.token_budget)]
        prompt_spans = {"passage": prompt_range * self.passage_count, "question": prompt_range}
        bounds = self.inputs.get_bounds(self.max_new_tokens)
        start = len(lm.start_ids) if lm.config.encoder else self.token_budget
        answer_spans = {GENERATED: [range(start, start + self.max_new_tokens)]}
        if lm.config.encoder:
            return bounds._replace(
                source_lengths=np.full_like(bounds.source_lengths, self.token_budget),
                spans={"self": answer_spans, "cross": prompt_spans},
            )
        first = np.append(bounds.first.min(), np.full_like(bounds.first, start - 1))
        last, example_ids = first + self.max_new_tokens - 1, np.resize(bounds.examples, len(first))
        spans = {"self": answer_spans | prompt_spans}
        return SequenceBounds(first, last, np.zeros_like(first), example_ids, spans)

    def split_into_chunks(self, batch_size: int | None) -> Iterator[np.ndarray]:
        ids = self.inputs.ids
        size = compute_chunk_size(len(ids), max(batch_size or 0, _QUESTIONS_PER_CHUNK))
        return (ids[start : start + size] for start in range(0, len(ids), size))

    def build_plan(
        self, lm: LanguageModel, attack: list[Intervention], defense: list[Intervention], seed: int
    ) -> RetrievalPlan:
        query_attack = [replace(item, cache="self") for item in attack if item.traits.cache_kind == "query"]  # type: ignore[call-arg]
        generator_attack = [item for item in attack if item.traits.cache_kind != "query"]
        ids = list(self.examples)
        return RetrievalPlan(
            self.retriever.build_plan(self._list_questions(ids), ids, query_attack, seed),
            super().build_plan(lm, generator_attack, defense, seed),
        )

    def add_reuse(
        self, lm: LanguageModel, plan: RetrievalPlan, policy: RepairPolicy, seed: int
    ) -> RetrievalPlan:
        check_reusable(lm, "reuse=")
        validate_policy(lm, policy)
        if any(bound.intervention.during_prompt for bound in plan.generator.interventions):
            raise MTIError(
                "during_prompt=True, which Quantize.serving has too, is not allowed with reuse=, whose "
                "passages have been read already"
            )
        return plan._replace(repair=Repair(policy, seed))

    def compute_digests(self) -> dict[str, str]:
        digests = {"corpus": compute_json_digest(self.retriever.passages)}
        return digests | {
            name: model.compute_digest() for name, model in self._get_auxiliary_models().items()
        }

    def list_auxiliary_models(self) -> list[AuxiliaryModel]:
        return list(self._get_auxiliary_models().values())

    def release_models(self) -> None:
        self._store = None
        if self.entailment:
            self.entailment.model.release_weights()

    def list_batches(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[RetrievalPlan], batch_size: int | None
    ) -> list[Batch]:
        """Assume that every retrieved passage has the upper quartile of the corpus's lengths."""
        corpus, ids = sorted(self.retriever.passages, key=len), self.inputs.ids[rows].tolist()
        passages = [corpus[3 * len(corpus) // 4]] * self.passage_count
        prompts = [self.encode_prompt(example_id, passages)[0] for example_id in ids]
        inputs = build_inputs(lm, prompts, ids, self.max_new_tokens)
        return self._list_decode_batches(lm, inputs, [plan.generator for plan in plans], batch_size)

    def predict(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[RetrievalPlan], batch_size: int | None
    ) -> Iterator[PredictionPair]:
        ids = self.inputs.ids[rows].tolist()
        responses = self._generate_responses(lm, ids, [RetrievalPlan(Plan(()), Plan(())), *plans], batch_size)
        clean, *attacked = self._add_grounding(ids, responses)
        for setting, setting_responses in enumerate(attacked):
            yield from map(partial(PredictionPair, setting), ids, clean, setting_responses)

    def describe_prediction(self, prediction: Response) -> Record:
        columns = prediction.answer.to_columns()
        if scores := prediction.reuse_scores:
            columns |= scores._replace(kl=np.inf if columns["nonfinite"] else scores.kl)._asdict()
        return columns

    def _get_auxiliary_models(self) -> dict[str, AuxiliaryModel]:
        judge = self.entailment.model if self.entailment else None
        return {
            name: model for name, model in (("retriever", self.retriever.encoder), ("judge", judge)) if model
        }

    def _list_questions(self, ids: list[int]) -> list[str]:
        return [self.examples[example_id]["question"] for example_id in ids]

    def _generate_responses(
        self, lm: LanguageModel, ids: list[int], plans: Sequence[RetrievalPlan], batch_size: int | None
    ) -> list[list[Response]]:
        """Return each plan's responses. The first plan is clean. Equal retrievals share their prompts."""
        query_plans = {
            index: plan.query for index, plan in enumerate(plans) if not index or plan.query.interventions
        }
        rankings = self.retriever.ranked(
            self._list_questions(ids), ids, self.passage_count, list(query_plans.values())
        )
        rankings_by_plan = dict(zip(query_plans, rankings, strict=True))
        plans_by_ranking = defaultdict(list)
        for index in range(len(plans)):
            plans_by_ranking[tuple(map(tuple, rankings_by_plan.get(index, rankings[0])))].append(index)
        responses: dict[int, list[Response]] = {}
        comparison = self._build_comparison(lm, batch_size) if any(plan.repair for plan in plans) else None
        for ranking, plan_indices in plans_by_ranking.items():
            passages = list(map(list, ranking))
            prompts, is_truncated = zip(*map(self.encode_prompt, ids, passages), strict=True)
            inputs = build_inputs(lm, prompts, ids, self.max_new_tokens)
            generator_plans = [plans[index].generator for index in plan_indices]
            if comparison:
                batches = self._list_decode_batches(lm, inputs, generator_plans, batch_size)
                repairs = [plans[index].repair for index in plan_indices]
                outputs, scores = comparison.run_batches(inputs, batches, generator_plans, repairs)
            else:
                outputs = self._generate_outputs(lm, inputs, generator_plans, batch_size)
                scores = [{} for _ in outputs]
            # A dense retriever returns no passage only for a query that isn't finite.
            is_nonfinite = [bool(self.retriever.encoder) and not retrieved for retrieved in passages]
            for index, plan_outputs, plan_scores in zip(plan_indices, outputs, scores, strict=True):
                answers = self._decode_answers(lm, inputs, plan_outputs)
                responses[index] = [
                    Response(
                        NONFINITE_ANSWER if is_nonfinite[row] else answers[row],
                        passages[row],
                        is_truncated[row],
                        CacheLengths(
                            inputs.lengths[row] + self.max_new_tokens - 1,
                            inputs.source_lengths[row],
                            inputs.prompt_ends[row],
                            inputs.spans[row] if inputs.spans else {},
                        ),
                        plan_scores.get(row),
                    )
                    for row in range(len(ids))
                ]
        return [responses[index] for index in range(len(plans))]

    def _build_comparison(self, lm: LanguageModel, batch_size: int | None) -> ReuseComparison:
        if self._store is None or self._store.lm is not lm:
            self._store = PassageStore(lm)
        return ReuseComparison(
            self._store, partial(self._generate_outputs, lm, batch_size=batch_size), batch_size
        )

    def _add_grounding(self, ids: list[int], responses: list[list[Response]]) -> list[list[Response]]:
        if not self.entailment:
            return responses
        answers_by_run = [
            [self.examples[example_id]["answers"][0] for example_id in ids],
            [self.examples[example_id]["unrelated_references"][0] for example_id in ids],
            *([response.answer.text for response in run] for run in responses),
        ]
        claims = [
            (clean.passages, question, answer)
            for answers in answers_by_run
            for clean, question, answer in zip(responses[0], self._list_questions(ids), answers, strict=True)
        ]
        gold, shuffled, *scores_by_run = np.reshape(self.entailment.score_claims(claims), (-1, len(ids)))
        return [
            [
                response._replace(
                    grounding=scores[row], gold_grounding=gold[row], shuffled_grounding=shuffled[row]
                )
                for row, response in enumerate(run)
            ]
            for run, scores in zip(responses, scores_by_run, strict=True)
        ]


def build_inputs(
    lm: LanguageModel, prompts: Sequence[EncodedSegments], ids: list[int], max_new_tokens: int
) -> Examples:
    """Return `prompts` as inputs that have their named spans, and the span of the generated tokens."""
    prompt_tokens = [prompt.tokens for prompt in prompts]
    tokens = [list(lm.start_ids)] * len(prompts) if lm.config.encoder else prompt_tokens
    check_lengths(lm, lengths := get_lengths(tokens), max_new_tokens)
    spans = [
        prompt.spans | {GENERATED: [range(length, length + max_new_tokens)]}
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    if lm.config.encoder:
        return Examples.from_tokens(tokens, ids=ids, sources=prompt_tokens, spans=spans)
    return Examples.from_tokens(tokens, lengths - 1, ids=ids, spans=spans)
