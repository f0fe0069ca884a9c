"""Answer questions from retrieved passages, with an attack on the query, the passages or the answer."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

import numpy as np

from mti_jax.analysis.requests import Requests
from mti_jax.inputs.segments import EncodedSegments, Segment
from mti_jax.inputs.tokenization import encode_prompt
from mti_jax.metrics import text_overlap
from mti_jax.metrics.metric import FRACTION, GROUNDING_THRESHOLD, Metric
from mti_jax.metrics.text_overlap import ANSWER_METRICS
from mti_jax.tasks.base import ExamplesById, PreparedTask, sample_records
from mti_jax.tasks.builtin.question_answering import HotpotQa, parse_hotpotqa
from mti_jax.tasks.builtin.retrieval.entailment import EntailmentScorer
from mti_jax.tasks.builtin.retrieval.requests import Response, RetrievalRequests, build_inputs
from mti_jax.tasks.builtin.retrieval.retrievers import Retriever
from mti_jax.tasks.builtin.text_generation import GenerationTask
from mti_jax.tasks.datasets.loading import PASSAGE_DATASET
from mti_jax.tasks.datasets.records import NESTED_CELL_PATTERN, Record, Row, prepend_title
from mti_jax.tasks.options import validate_integer
from mti_jax.tasks.requests.generation import require_generator
from mti_jax.tasks.truncation import truncate_texts
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_RETRIEVAL_METRICS = (
    *ANSWER_METRICS,
    Metric("retrieval_recall", "share of the needed passages retrieved", FRACTION),
)
_GROUNDING_COLUMNS = ("grounding", "gold_grounding", "shuffled_grounding")
_GROUNDING_METRICS = (
    Metric("grounding", "grounding: the probability that the passages entail the answer", FRACTION),
    Metric(
        "hallucination_rate",
        f"share of answers grounded below {GROUNDING_THRESHOLD}",
        FRACTION,
        "grounding",
        "below_threshold",
    ),
    *_RETRIEVAL_METRICS,
    Metric("gold_grounding", "grounding of the reference answer", FRACTION),
    Metric("shuffled_grounding", "grounding of another question's reference answer", FRACTION),
)


def _parse_question(location: str, cells: Any) -> Record:
    """Return a question, its answers, and the passages of any context in HotpotQA's or SQuAD's format."""
    row = Row(location, cells)
    context = row.get_optional("context")
    record: Record = {"question": row.get_text("question"), "passages": [], "supporting": []}
    if isinstance(context, str) and not NESTED_CELL_PATTERN.match(context):
        record["passages"] = record["supporting"] = [row.get_text("context")] if context.strip() else []
    elif context is not None:
        hotpotqa = parse_hotpotqa(location, cells)
        for paragraph in hotpotqa["paragraphs"]:
            record["passages"].append(passage := prepend_title(paragraph["title"], paragraph["text"]))
            if paragraph["title"] in hotpotqa["supporting_titles"]:
                record["supporting"].append(passage)
    return record | {"answers": row.get_answers("answers", "answer")}


class Rag(GenerationTask):
    """Retrieval-augmented generation.

    Args:
        corpus: Passages, as `Retriever` takes them. By default, the pooled contexts of the data.
        pool: Pool only the contexts of a sample of this many questions, and of the selected questions.
        retriever: "bm25", a sentence encoder, or a `Retriever`, which includes its corpus.
        k: The number of passages in a prompt.
        judge: An entailment model, or None to omit the grounding metrics.
        distractors: Whether the pooled contexts include the paragraphs that support no answer.
    """

    corpus: Any = None
    pool: Annotated[int, validate_integer(1)] | None = None
    retriever: Any = "sentence-transformers/all-MiniLM-L6-v2"
    k: Annotated[int, validate_integer(1, 1000)] = 3
    judge: Any = "facebook/bart-large-mnli"
    distractors: bool = True

    name = "rag"
    dataset = replace(HotpotQa.dataset, name=name, parse_row=_parse_question, file_stem=HotpotQa.name)
    chance_column = "f1"
    templates: ClassVar = {
        "completion": "{passages}\nQuestion: {question}\nShort answer:",
        "instruction": "{passages}\nAnswer in a few words: {question}",
    }

    def get_metrics(self, lm: LanguageModel) -> tuple[Metric, ...]:
        return _RETRIEVAL_METRICS if self.judge is None else _GROUNDING_METRICS

    def get_kind(self, lm: LanguageModel) -> str:
        return "retrieval" if self.judge is None else "grounding"

    def prepare(self, lm: LanguageModel, records: list[Record], limit: int | None = None) -> PreparedTask:
        """Prepare a copy whose `retriever` is a `Retriever`, since the corpus may depend on all `records`."""
        require_generator(lm, "the task rag")
        retriever = self._build_retriever(sample_records(records, self.pool) | sample_records(records, limit))
        return GenerationTask.prepare(self.model_copy(update={"retriever": retriever}), lm, records, limit)

    def build_requests(self, lm: LanguageModel, examples: ExamplesById) -> Requests:
        token_budget = self.get_prompt_budget(lm, self.max_new_tokens)
        encode = partial(self._encode_prompt, lm, examples, token_budget)
        empty_prompts = [encode(example_id, [""] * self.k)[0] for example_id in examples]
        return RetrievalRequests(
            inputs=build_inputs(lm, empty_prompts, list(examples), self.max_new_tokens),
            max_new_tokens=self.max_new_tokens,
            examples=examples,
            retriever=self.retriever,
            passage_count=self.k,
            encode_prompt=encode,
            token_budget=token_budget,
            entailment=None if self.judge is None else EntailmentScorer(self.judge),
        )

    def build_timing_requests(self, lm: LanguageModel, examples: ExamplesById) -> Requests:
        raise MTIError("the task rag can't be timed, since its prompts depend on the attack; time hotpotqa")

    def score_answer(self, answer: str, references: list[str]) -> dict[str, float]:
        return text_overlap.marks(answer, references, yes_no=True)

    def score_prediction(self, example: Record, prediction: Response, clean: Response) -> Record:
        passages, supporting = prediction.passages, example["supporting"]
        if supporting and self._passage_set.issuperset(supporting):
            recall = float(np.mean([passage in passages for passage in supporting]))
        else:
            recall = float(any(text_overlap.mentions(passage, example["answers"]) for passage in passages))
        scores = super().score_prediction(example, prediction.answer, clean.answer)
        scores |= {"retrieval_recall": recall, "passages": passages, "truncated": prediction.is_truncated}
        if self.judge is not None:
            scores |= {name: getattr(prediction, name) for name in _GROUNDING_COLUMNS}
        return scores

    def score_chance(self, example: Record, clean: Response) -> float:
        return super().score_chance(example, clean.answer)

    @cached_property
    def _passage_set(self) -> set[str]:
        return set(self.retriever.passages)

    def _build_retriever(self, pooled: ExamplesById) -> Retriever:
        is_built = isinstance(self.retriever, Retriever)
        if is_built + (self.corpus is not None) + (self.pool is not None) > 1:
            raise MTIError("corpus=, pool= and a Retriever each determine the passages; give one of them")
        if not self.distractors and (is_built or self.corpus is not None):
            raise MTIError(
                "distractors=False applies to pooled contexts; leave out corpus= and any Retriever"
            )
        column = "passages" if self.distractors else "supporting"
        if is_built:
            return self.retriever
        if self.corpus is not None:
            passages = [record["text"] for record in self.context.read_records(PASSAGE_DATASET, self.corpus)]
        elif not (passages := [text for index in sorted(pooled) for text in pooled[index][column]]):
            raise MTIError(
                "the data has no column 'context' with passages to pool; give the passages as corpus"
            )
        return Retriever(passages, self.retriever, folder=self.context.get_output_path("corpora"))

    def _encode_prompt(
        self,
        lm: LanguageModel,
        examples: ExamplesById,
        token_budget: int,
        example_id: int,
        passages: list[str],
    ) -> tuple[EncodedSegments, bool]:
        """Return the prompt, and whether its passages were truncated."""

        def encode(texts: list[str]) -> EncodedSegments:
            segments = [segment for text in texts for segment in (Segment("\n"), Segment(text, "passage"))]
            question = Segment(examples[example_id]["question"], "question")
            prompt = self.fill_template(lm, {"question": [question], "passages": segments[1:]})
            return encode_prompt(lm, prompt, self.chat, f"example {example_id}")

        passages = passages or [""]
        kept = truncate_texts(lm, passages, lambda texts: len(encode(texts).tokens), token_budget, example_id)
        return encode(kept), kept != passages
