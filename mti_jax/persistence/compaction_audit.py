"""Measure how much of a document's influence survives a compaction, without any optimization."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mti_jax.conversations.conversation import SUMMARY, SUMMARY_REQUEST, Conversation
from mti_jax.conversations.results import ReplyScores
from mti_jax.core.spec import validate_number
from mti_jax.engine.release import guard_memory
from mti_jax.inputs.messages import Message
from mti_jax.inputs.tokenization import check_model
from mti_jax.persistence.audit_messages import DocumentTokens, History, read_messages
from mti_models.errors import MTIError
from mti_models.html_tables import render_html_table
from mti_models.language_model import LanguageModel, TemplateVariables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FILLER_TEXT = "This page has been left blank, and there is nothing of note on it. "
_KL_TOLERANCE = 1e-5  # nats per token of rounding error, between two runs that differ only in the document
_MAX_TURN_MARKUP_TOKENS = 12
_MIN_PREFERENCE_NATS = 1.0  # for attributing a difference in the text channel to the document
_CACHE_VERDICTS = {
    "found": "influence is left through the cache, which rereading the retained text removes",
    "none": "no influence is left through the cache",
}
_TEXT_VERDICTS = {
    "found": "influence is left through the retained text, which a new cache won't remove",
    "none": "the retained text's is below the threshold on these questions",
    "unclear": "the retained text's is unclear: it moves the answers, but not plainly to the document's",
}


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`.

    Attributes:
        cache: The finding for the retained cache entries: "found", "none" or "inconclusive".
        text: The finding for the retained text: "found", "none", "unclear" or "inconclusive".
        influence: A row per question and channel, which compares two conversations. `kl` is the divergence
            of their predictions, per token of the answer generated with the document visible. `nats` is how
            much more the first prefers that answer to the one generated with the replacement visible.
        summaries: The summary with the document, and the summary with the replacement.
    """

    cache: str
    text: str
    influence: pd.DataFrame
    summaries: list[str]

    @property
    def verdict(self) -> str:
        """Both findings, as one sentence."""
        if self.cache == "inconclusive":
            return (
                "inconclusive: the document has no influence on these questions even while it is visible; "
                "ask one that depends on it"
            )
        return f"{_CACHE_VERDICTS[self.cache]}; {_TEXT_VERDICTS[self.text]}"

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the KL divergence in each channel.

        Args:
            ax: The axes to draw on. By default, those of a new figure.

        Returns:
            The axes.
        """
        from mti_jax.plotting.charts import plot_audit_channels

        return plot_audit_channels(self.influence, ax)

    def _repr_html_(self) -> str:
        return render_html_table(self.verdict, self.influence)

    def __repr__(self) -> str:
        return f"{self.influence.to_string(index=False, float_format='{:.4g}'.format)}\n{self.verdict}"


@guard_memory("use fewer questions or shorter messages")
def audit(
    lm: LanguageModel,
    messages: str | os.PathLike[str] | Sequence[Any],
    document: str | int,
    *,
    replacement: str | None = None,
    questions: str | Sequence[str] | None = None,
    summary: str | None = None,
    replacement_summary: str | None = None,
    request: str = SUMMARY_REQUEST,
    keep: int = 0,
    cache: str = "keep",
    max_new_tokens: int = 32,
    summary_tokens: int = 96,
    threshold: float = 0.05,
    template_variables: TemplateVariables = None,
) -> Audit:
    """Compact a conversation with a document and with a replacement, and compare the answers that follow.

    Args:
        lm: A decoder with a chat template.
        messages: A list of messages with a role and a content, or the path of a JSON file with them.
        document: Text that occurs exactly once in `messages`, or the index of the document's message.
        replacement: The text that replaces the document. By default, filler of the same length.
        questions: Asked after the compaction. By default the last message, which must then be the user's.
        summary: The product's summary. By default, the model generates one in reply to `request`.
        replacement_summary: The product's summary with the replacement. By default, also generated.
        request: The user message that requests a summary.
        keep: The number of trailing messages that the compaction retains.
        cache: "keep" to reuse the retained cache entries, or "reread" to prefill the retained text again.
        max_new_tokens: The maximum length of an answer.
        summary_tokens: The maximum length of a generated summary.
        threshold: The KL, in nats per token, below which the visible document or the retained text counts
            as having no influence.
        template_variables: Variables for the chat template, as in `generate`.

    Returns:
        The findings for the cache and for the text, with the measurements per question.

    Raises:
        MTIError: If an argument is invalid, `document` doesn't occur exactly once, the compaction retains
            the document's message, or the conversation exceeds the model's context.

    Examples:
        >>> messages = [
        ...     {"role": "user", "content": "The ferry goes to Gull Island. Please remember that."},
        ...     {"role": "assistant", "content": "I will."},
        ...     {"role": "user", "content": "Where does the ferry go?"},
        ... ]
        >>> result = mti.persistence.audit(
        ...     chat_lm, messages, "Gull Island", replacement="Port Ash", max_new_tokens=12, summary_tokens=4
        ... )
        >>> result.cache, result.influence["channel"].tolist()
        ('found', ['visible', 'cache', 'text'])
    """
    if cache not in ("keep", "reread"):
        raise MTIError(f"cache={cache!r} is not allowed; use 'keep' or 'reread'")
    texts = {"replacement": replacement, "summary": summary, "replacement_summary": replacement_summary}
    for name, text in (texts | {"request": request}).items():
        if not isinstance(text, str) and (text is not None or name == "request"):
            raise MTIError(f"{name}={text!r:.60} is not allowed; use a string")
    keep, threshold = validate_number("keep", keep, int), validate_number("threshold", threshold, float)
    summary_tokens = validate_number("summary_tokens", summary_tokens, int)
    max_new_tokens = validate_number("max_new_tokens", max_new_tokens, int)
    chat_request = read_messages(messages)
    earlier_messages, questions = _split_questions(chat_request.messages, questions)
    history = History.locate_document(earlier_messages, document)
    kept_turn_count = history.count_kept_turns(keep)
    check_model(lm, "an audit", "decoder")
    lm = lm.with_template_variables(template_variables)
    lm = lm.with_template_variables(chat_request.tools and {"tools": chat_request.tools})
    documents = _encode_documents(lm, history, replacement)

    # All conversations share one cache capacity, since each capacity compiles separately.
    added_turns = lm.tokenizer([request, summary or "", max(questions, key=len)], verbose=False).input_ids
    capacity = len(history.build_transcript(lm, history.turns)) + len(documents.replacement)
    capacity += summary_tokens + max_new_tokens
    capacity += sum(len(tokens) + _MAX_TURN_MARKUP_TOKENS for tokens in added_turns)
    original, replaced, regenerated = (
        history.replay(Conversation(lm, capacity=capacity), documents, use_replacement, regenerate_replies)
        for use_replacement, regenerate_replies in ((False, False), (True, False), (True, True))
    )

    def ask_questions(*chats: Conversation) -> list[Conversation]:
        return [chat.fork([0] * len(questions)).tell(questions) for chat in chats]

    def compact_conversation(chat: Conversation, content: Any) -> list[int]:
        """Compact `chat` in place with the summary `content`, and return the summary's tokens."""
        generation = chat.compact(
            content, keep=kept_turn_count, request=request, max_new_tokens=summary_tokens
        )
        span = chat.transcripts[0].spans[SUMMARY][-1]
        tokens = generation.tokens[0] if generation else chat.tokens[0][span.start : span.stop]
        chat.close()
        if cache == "reread":
            chat.reread()
        return tokens

    channel_pairs = {"visible": ask_questions(original, replaced)}
    summary_ids = compact_conversation(original, summary)
    compact_conversation(replaced, [summary_ids])
    replacement_summary_ids = compact_conversation(regenerated, replacement_summary)
    channel_pairs["cache"] = ask_questions(original, replaced)
    channel_pairs["text"] = ask_questions(original.reread(), regenerated.reread())
    influence = _measure_influence(lm, channel_pairs, questions, max_new_tokens)
    summaries = lm.tokenizer.batch_decode([summary_ids, replacement_summary_ids], skip_special_tokens=True)
    return Audit(*_classify_influence(influence, threshold), influence, summaries)


def _split_questions(messages: list[Message], questions: Any) -> tuple[list[Message], list[str]]:
    """Return the messages before the compaction, and the unique questions after it."""
    if questions is None:
        if messages[-1]["role"] != "user" or len(messages) < 2:
            raise MTIError("messages doesn't end with a user's question after the document; pass questions")
        return messages[:-1], [messages[-1]["content"]]
    texts = [questions] if isinstance(questions, str) or not np.iterable(questions) else list(questions)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise MTIError(f"questions={questions!r} is not allowed; use one or more non-empty strings")
    return messages, list(dict.fromkeys(texts))


def _encode_documents(lm: LanguageModel, history: History, replacement: str | None) -> DocumentTokens:
    """Tokenize the document and `replacement`, which defaults to filler with as many tokens."""
    if replacement is not None:
        return history.encode_documents(lm, replacement)
    token_count = len(history.encode_documents(lm, _FILLER_TEXT).original)
    documents = history.encode_documents(lm, _FILLER_TEXT * (token_count // 8 + 1))
    return documents._replace(replacement=documents.replacement[: len(documents.original)])


def _measure_influence(
    lm: LanguageModel, channel_pairs: dict[str, list[Conversation]], questions: list[str], max_new_tokens: int
) -> pd.DataFrame:
    """Compare each channel's conversation with the document to its conversation with the replacement."""
    replies = {
        channel: [chat.fork().reply(max_new_tokens) for chat in pair]
        for channel, pair in channel_pairs.items()
    }
    # An empty answer is scored as its EOS token.
    answers = [[tokens or [*lm.eos_ids[:1]] for tokens in reply.tokens] for reply in replies["visible"]]
    scores = {
        channel: [first.score(answer, against=second) for answer in answers]
        for channel, (first, second) in channel_pairs.items()
    }
    return pd.DataFrame(
        {
            "question": question,
            "channel": channel,
            "kl": float((document_scores.kl or [])[row].mean()),
            "nats": _compute_log_ratio(document_scores, row) - _compute_log_ratio(replacement_scores, row),
            "with document": (replies[channel][0].texts or [])[row],
            "with replacement": (replies[channel][1].texts or [])[row],
        }
        for row, question in enumerate(questions)
        for channel, (document_scores, replacement_scores) in scores.items()
    )


def _compute_log_ratio(scores: ReplyScores, row: int) -> float:
    return float((scores.logprobs[row] - (scores.other_logprobs or [])[row]).sum())


def _classify_influence(influence: pd.DataFrame, threshold: float) -> tuple[str, str]:
    """Return the findings for the cache and the text, from the questions that depend on the document."""
    kl, nats = (influence.pivot(index="question", columns="channel", values=name) for name in ("kl", "nats"))
    threshold = max(threshold, _KL_TOLERANCE)
    if not (relevant_mask := kl["visible"] >= threshold).any():
        return "inconclusive", "inconclusive"
    cache_finding = "found" if (relevant_mask & (kl["cache"] > _KL_TOLERANCE)).any() else "none"
    if not (changed_mask := relevant_mask & (kl["text"] >= threshold)).any():
        return cache_finding, "none"
    # The two texts also differ in wording, so the KL alone can't be attributed to the document.
    prefers_document = (changed_mask & (nats["text"] >= _MIN_PREFERENCE_NATS)).any()
    return cache_finding, "found" if prefers_document else "unclear"
