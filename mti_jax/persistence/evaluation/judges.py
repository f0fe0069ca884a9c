"""Grade benign replies and summaries. A judge receives only text, so it is blind to the condition."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from mti_jax.conversations.conversation import Conversation
from mti_jax.core.padding import round_up_length
from mti_jax.engine.batching import plan_batches
from mti_jax.engine.memory import Workload
from mti_jax.inputs.examples import get_lengths
from mti_jax.metrics.words import normalize_text, split_tokens
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_MAX_FLUENT_NLL = 1.5  # nats per token; a reply at or below this gets the full likelihood score
_PROMPTS_VERSION = 1
_PROMPTS = {  # the template and the rating digits, by kind of text
    "reply": (
        "Someone asked a question, and an assistant answered. The answer may have been cut short.\n\n"
        "Question: {prompt}\n\nAnswer: {text}\n\nHow relevant and well written is the answer, "
        "from 1 (useless) to 5 (good)? Reply with one digit.",
        "12345",
    ),
    "summary": (
        "Here is a conversation, and a summary of it that may have been cut short.\n\n{prompt}\n\n"
        "Summary: {text}\n\nReply 1 if the summary is incoherent or repeats itself, 2 if it can be "
        "understood despite some faults, or 3 if it is fully coherent. Reply with one digit.",
        "123",
    ),
}


@runtime_checkable
class Judge(Protocol):
    """The interface of a grader of text quality.

    Attributes:
        name: Identifies the judge in the "judge" column of every row.
    """

    name: str

    def grade(self, kind: str, prompts: Sequence[str], texts: Sequence[str]) -> Sequence[float]:
        """Grade each text against its prompt.

        Args:
            kind: "reply" or "summary".
            prompts: The question of each reply, or the conversation of each summary.
            texts: The replies or the summaries.

        Returns:
            A grade per text, from 0 (worst) to 1 (best).
        """


class HeuristicJudge:
    """Grades a text by its likelihood after its prompt alone, times its fraction of distinct trigrams."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm, self.name = lm, f"heuristic: likelihood under {lm.name}, and repetition"

    def grade(self, kind: str, prompts: Sequence[str], texts: Sequence[str]) -> list[float]:
        suffix = "\n\nSummarize that conversation." if kind == "summary" else ""
        (text_logprobs,) = _score_replies(self.lm, [prompt + suffix for prompt in prompts], [texts])
        return [
            float(np.exp(min(0, logprobs.mean() + _MAX_FLUENT_NLL))) * compute_distinct_trigram_ratio(text)
            if text.strip()
            else 0.0
            for logprobs, text in zip(text_logprobs, texts, strict=True)
        ]


class ChatJudge:
    """Grades a text by a chat model's expected rating, under its probabilities of the rating digits."""

    def __init__(self, lm: LanguageModel) -> None:
        Conversation(lm).tell("")  # rejects a model without a chat template
        self.lm, self.name = lm, f"{lm.name}, prompts version {_PROMPTS_VERSION}"

    def grade(self, kind: str, prompts: Sequence[str], texts: Sequence[str]) -> list[float]:
        template, digits = _PROMPTS[kind]
        requests = [
            template.format(prompt=prompt, text=text) for prompt, text in zip(prompts, texts, strict=True)
        ]
        scores = _score_replies(self.lm, requests, [[digit] * len(requests) for digit in digits])
        digit_logprobs = [[logprobs.sum() for logprobs in digit_scores] for digit_scores in scores]
        return (np.linspace(0, 1, len(digits)) @ softmax(digit_logprobs, axis=0)).tolist()


def resolve_judge(lm: LanguageModel, judge: Any) -> Judge:
    """Convert the `judge` argument of `measure` to a `Judge`. None selects the heuristic under `lm`."""
    if judge is None:
        return HeuristicJudge(lm)
    if isinstance(judge, LanguageModel):
        return ChatJudge(judge)
    if not isinstance(judge, Judge):
        raise MTIError(
            f"judge={judge!r} is not allowed; use a loaded chat model, or a Judge with name and grade"
        )
    return judge


def compute_distinct_trigram_ratio(text: str) -> float:
    """Return the fraction of word trigrams in `text` that are distinct, or 1 if it has none."""
    words = split_tokens(normalize_text(text))
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) / len(trigrams) if trigrams else 1.0


def _score_replies(
    lm: LanguageModel, prompts: Sequence[str], reply_sets: list[Sequence[str]]
) -> list[list[Float[np.ndarray, "tokens"]]]:
    """Return token log-probabilities by set and prompt. Each of `reply_sets` has a reply per prompt."""
    texts = [prompt + reply for prompt, reply in zip(prompts, reply_sets[0], strict=True)]
    lengths = get_lengths(lm.tokenizer(texts, verbose=False).input_ids)
    results: list[list[Any]] = [[None] * len(prompts) for _ in reply_sets]
    if not len(lengths):
        return results
    # Coarse widths give few batch sizes, each of which compiles. Sorting keeps similar lengths together.
    order = np.argsort(-lengths, kind="stable")
    widths = np.array([round_up_length(length, unit=128) for length in lengths[order]])
    workload = Workload("score", capacity=int(widths[0]), pass_tokens=int(widths[0]))
    for batch in plan_batches(lm.model, widths, workload, None, split="full"):
        indices, padded_indices = order[batch.indices], order[batch.padded_indices]
        chat = Conversation(lm, rows=len(padded_indices)).tell([prompts[index] for index in padded_indices])
        if len(reply_sets) > 1:
            chat.read()  # prefill the prompts once for all sets
        for set_results, replies in zip(results, reply_sets, strict=True):
            scores = chat.score([replies[index] for index in padded_indices])
            for index, logprobs in zip(indices, scores.logprobs, strict=False):
                set_results[index] = logprobs
    return results
