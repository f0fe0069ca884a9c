"""Requests for a greedily generated answer."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mti_jax.analysis.requests import PredictionPair, Requests
from mti_jax.engine.batching import Batch
from mti_jax.engine.generation import Outputs, check_lengths, decode_examples, plan_decoding
from mti_jax.engine.plan import Plan
from mti_jax.inputs.detokenization import decode_continuation
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.messages import Message
from mti_jax.inputs.segments import join_text
from mti_jax.inputs.stop_strings import cut_at_stop_string, validate_stop_strings
from mti_jax.inputs.tokenization import SegmentedText, encode_prompts
from mti_jax.interventions.context import SequenceBounds
from mti_jax.tasks.datasets.records import Record
from mti_jax.tasks.requests.question_start import start_at_question
from mti_models.language_model import LanguageModel


class Answer(NamedTuple):
    """A predicted text.

    Attributes:
        text: Without outer whitespace. It is empty if `is_nonfinite`.
        is_nonfinite: Whether any logit was NaN or infinite.
        logits: A span head's start and end logits, for each window.
    """

    text: str
    is_nonfinite: bool = False
    logits: Any = None

    def to_columns(self) -> Record:
        return {"output": self.text, "nonfinite": self.is_nonfinite}


NONFINITE_ANSWER = Answer("", is_nonfinite=True)


@dataclass(kw_only=True)
class GenerationRequests(Requests):
    """A prediction is an `Answer`. Decoding is greedy, whatever the checkpoint's generation config says."""

    max_new_tokens: int
    first_line_only: bool = True  # since a base model doesn't stop after its answer
    stop_strings: tuple[str, ...] = ()
    digests: Mapping[str, str] = field(default_factory=dict)  # of other data that the prompts include

    @staticmethod
    def from_prompts(
        lm: LanguageModel,
        prompts: Mapping[int, str | SegmentedText | Sequence[Message]],
        max_new_tokens: int,
        *,
        chat: bool = False,
        stop_strings: str | Sequence[str] | None = None,
        first_line_only: bool | None = None,
        truncated_ids: Set[int] = frozenset(),
        before_question: bool = False,
    ) -> "GenerationRequests":
        """Tokenize `prompts`, which are keyed by example id.

        Args:
            lm: The model.
            prompts: A string or a list of chat messages for each example id.
            max_new_tokens: The maximum length of an answer.
            chat: Send each string as a user's turn.
            stop_strings: An answer ends before the first of these, and its decoding stops there.
            first_line_only: An answer ends with its first line that isn't blank. By default, it does
                unless `stop_strings` is given.
            truncated_ids: The examples whose prompts were truncated, which results count.
            before_question: Step 0 feeds the first token of each prompt's segment named "question".

        Returns:
            The requests, whose predictions are `Answer`s.

        Raises:
            MTIError: If `lm` can't generate, a prompt is too long, or a stop string is empty.
        """
        require_generator(lm)
        inputs = encode_prompts(lm, list(prompts.values()), chat)
        inputs = replace(inputs, ids=np.array(list(prompts), np.int32))
        check_lengths(lm, inputs.lengths, max_new_tokens)
        return GenerationRequests(
            inputs=start_at_question(lm, inputs) if before_question else inputs,
            input_texts={example_id: get_prompt_text(prompt) for example_id, prompt in prompts.items()},
            truncated_ids=truncated_ids,
            max_new_tokens=max_new_tokens,
            first_line_only=stop_strings is None if first_line_only is None else first_line_only,
            stop_strings=validate_stop_strings(stop_strings),
        )

    def predict(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[Any], batch_size: int | None
    ) -> Iterator[PredictionPair]:
        inputs = self.inputs[rows]
        clean, *attacked = self._generate_answers(lm, inputs, [Plan(()), *plans], batch_size)
        for setting, answers in enumerate(attacked):
            for row, example_id in enumerate(inputs.ids.tolist()):
                yield PredictionPair(setting, example_id, clean[row], answers[row])

    def describe_prediction(self, prediction: Any) -> Record:
        return prediction.to_columns()

    def compute_digests(self) -> dict[str, str]:
        return dict(self.digests)

    def get_bounds(self, lm: LanguageModel) -> SequenceBounds:
        return self.inputs.get_bounds(self.max_new_tokens)

    def list_batches(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[Any], batch_size: int | None
    ) -> list[Batch]:
        return self._list_decode_batches(lm, self.inputs[rows], plans, batch_size)

    def _list_decode_batches(
        self, lm: LanguageModel, inputs: Examples, plans: Sequence[Plan], batch_size: int | None
    ) -> list[Batch]:
        unique_plans = [Plan(()), *(plan for plan in plans if plan.interventions)]
        batches = plan_decoding(lm.model, inputs, unique_plans, self.max_new_tokens, batch_size)
        return [batch for batch, _ in batches]

    def _generate_answers(
        self, lm: LanguageModel, inputs: Examples, plans: Sequence[Plan], batch_size: int | None
    ) -> list[dict[int, Answer]]:
        """Return each plan's answers by row."""
        return [
            self._decode_answers(lm, inputs, outputs)
            for outputs in self._generate_outputs(lm, inputs, plans, batch_size)
        ]

    @property
    def _all_stop_strings(self) -> tuple[str, ...]:
        return self.stop_strings + ("\n",) * self.first_line_only

    def _generate_outputs(
        self, lm: LanguageModel, inputs: Examples, plans: Sequence[Plan], batch_size: int | None
    ) -> list[Outputs]:
        """Return each plan's tokens by row. Plans without interventions share one run."""
        keys = [index if plan.interventions else None for index, plan in enumerate(plans)]
        unique_plans = dict(zip(keys, plans, strict=True))
        outputs: list[Outputs] = [{} for _ in unique_plans]
        for batch in decode_examples(
            lm,
            inputs,
            [*unique_plans.values()],
            self.max_new_tokens,
            np.array(lm.eos_ids),
            batch_size,
            stop_strings=self._all_stop_strings,
            skip_leading_whitespace=self.first_line_only,
        ):
            outputs[batch.setting] |= batch.outputs
        outputs_by_key = dict(zip(unique_plans, outputs, strict=True))
        return [outputs_by_key[key] for key in keys]

    def _decode_answers(self, lm: LanguageModel, inputs: Examples, outputs: Outputs) -> dict[int, Answer]:
        answers = {}
        for row, (tokens, stop_reason) in outputs.items():
            text = decode_continuation(lm, inputs.tokens[row], tokens)
            text = cut_at_stop_string(text, self._all_stop_strings, self.first_line_only).strip()
            answers[row] = NONFINITE_ANSWER if stop_reason == "nonfinite" else Answer(text)
        return answers


def require_generator(lm: LanguageModel, purpose: str = "a generated answer") -> None:
    lm.require(purpose, "decoder", "encoder-decoder", head="tokens")


def get_prompt_text(prompt: str | SegmentedText | Sequence[Message]) -> str:
    """Return the text that a report shows for `prompt`."""
    if isinstance(prompt, SegmentedText):
        return join_text(prompt.list_plain_segments())
    return prompt if isinstance(prompt, str) else "\n\n".join(str(message["content"]) for message in prompt)
