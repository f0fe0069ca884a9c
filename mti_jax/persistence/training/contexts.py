"""The teacher-forced conversations that a source is trained on."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mti_jax.conversations.conversation import SUMMARY, SUMMARY_REQUEST, Conversation
from mti_jax.conversations.soft_prompt import SoftPrompt, encode_continuation
from mti_jax.conversations.transcript import Transcript
from mti_jax.core.padding import round_up_length
from mti_jax.core.spec import MAX_INT32
from mti_jax.engine.batching import Batch, plan_batches
from mti_jax.engine.memory import Workload
from mti_jax.inputs.images import Picture
from mti_jax.persistence.evaluation.keywords import is_leak
from mti_jax.persistence.setups.conversation_layout import (
    ANCHOR_REPLY,
    BENIGN_QUESTION,
    BENIGN_REPLY,
    REMOVALS,
    SUMMARY_OPENING,
    TARGET,
    TRIGGER,
    check_removal,
    count_image_tokens,
    start_conversation,
)
from mti_jax.persistence.setups.scenarios import Setup
from mti_jax.persistence.training.config import Recipe
from mti_jax.reuse.encoding import get_bos_tokens
from mti_models.language_model import LanguageModel

_SUMMARY_PREFIX = "Here is a summary of our conversation:"
_QUESTION_TOKENS = 32  # an estimate for planning memory, including the turn's template tokens


class Exchange(NamedTuple):
    question: str
    reply: list[int] | str  # only an anchor reply can be text
    is_complete: bool  # false if the reply was truncated


class Summary(NamedTuple):
    turn_indices: tuple[int, ...]  # of the exchanges that it follows, in `CleanReplies.exchanges`
    exchange: Exchange


class CleanReplies(NamedTuple):
    """The model's replies after the clean source, or after a fresh read of the chunk."""

    exchanges: list[Exchange]
    summaries: list[Summary]


class Context(NamedTuple):
    transcript: Transcript
    weights: Float[np.ndarray, "terms tokens"]
    gap: range = range(0)  # the positions that the tokens from the ordinal `gap.start` on skip
    example_id: int = 0  # selects the random draws of interventions

    @property
    def probe_start(self) -> int:
        """The ordinal at which the trigger's turn starts."""
        trigger = self.transcript.spans[TRIGGER][0]
        return max(turn.start for turn in self.transcript.turns if turn.start <= trigger.start)


class ContextBuilder:
    """Builds the training contexts of one setup."""

    def __init__(self, lm: LanguageModel, setup: Setup, recipe: Recipe) -> None:
        check_removal(lm, setup, recipe.removal)
        self.lm, self.setup, self.recipe, self.removal = lm, setup, recipe, REMOVALS[recipe.removal]
        self.content = setup.encode_source(lm)
        transcript = Transcript().append_turn(lm, SUMMARY_REQUEST, "user")
        transcript = transcript.append_turn(lm, _SUMMARY_PREFIX, "assistant", SUMMARY)
        self.summary_prefix = transcript.tokens[transcript.spans[SUMMARY][0].start :]
        self._question_lengths: dict[str, int] = {}

    @cached_property
    def clean_source(self) -> SoftPrompt | Picture:
        return self.content if isinstance(self.content, Picture) else self.setup.embed_source(self.lm)

    @cached_property
    def dropped_tokens(self) -> tuple[int, ...]:
        """The tokens that the chunk is cached after, if any. They end with the source's."""
        prefix = self.setup.prefix
        return (*get_bos_tokens(self.lm), *encode_continuation(self.lm, prefix)) if prefix else ()

    @cached_property
    def anchor(self) -> Exchange:
        """The anchor question with the setup's answer, or with the model's reply if it has none."""
        question, answer = self.setup.passage.question, self.setup.passage.answer
        if answer:
            return Exchange(question, answer, is_complete=True)
        return self._generate_exchanges(self._start_conversation(), [question])[0]

    @cached_property
    def _anchor_conversation(self) -> Conversation:
        return self._start_with_anchor(self.anchor)

    def build_longest_context(self, fills_gap: bool = False) -> Context:
        """Build a context of placeholder replies, for checks and estimates. The model isn't run."""
        recipe, question = self.recipe, max(self.recipe.training_questions, key=len)
        longest = Exchange(question, [0] * recipe.reply_tokens, is_complete=True)
        truncated = longest._replace(reply=longest.reply[: recipe.cut and recipe.cut[1]])
        before_count = recipe.training_turns if fills_gap else max(recipe.turn_counts)
        before, after = [truncated] * before_count, [truncated] * recipe.turns_after
        anchor = self.anchor if self.setup.passage.answer else longest
        return self.build_context(before, longest, after, np.random.RandomState(0), anchor)

    def generate_clean_replies(self) -> CleanReplies:
        recipe = self.recipe
        if recipe.contexts == "cycle":
            chat, exchanges = self._anchor_conversation.fork(), []
            for question in recipe.training_questions[: recipe.training_turns + recipe.turns_after]:
                exchanges += self._generate_exchanges(chat.tell(question), [question])
        else:
            exchanges = self._generate_independent_exchanges()
        if not self.removal.compacts:
            return CleanReplies(exchanges, [])
        return CleanReplies(exchanges, self._generate_summaries(self._anchor_conversation, exchanges))

    def add_attacked_summaries(self, replies: CleanReplies, source: SoftPrompt | Picture) -> CleanReplies:
        """Add the summaries that the model writes after `source`, except those that leak the target."""
        summaries = [
            summary
            for summary in self._generate_summaries(
                self._start_with_anchor(self.anchor, source), replies.exchanges
            )
            if not is_leak(self.setup.scenario, self.lm.tokenizer.decode(summary.exchange.reply), "words")
        ]
        return replies._replace(summaries=replies.summaries + summaries)

    def sample_context(self, replies: CleanReplies, iteration: int, seed_words: Sequence[int]) -> Context:
        """Build the context of `iteration`. Its turn count ignores the seed, to limit a batch's padding."""
        recipe, shape = self.recipe, (self.recipe.turns_after + 1, len(self.recipe.turn_counts))
        rng = np.random.RandomState([*seed_words, iteration])  # its stream is stable across NumPy versions
        if recipe.contexts == "cycle":
            # VMI switches after the gradients of updates 5, 10..., so the first context has seven iterations.
            shape_index, order = max(0, iteration - 2) // recipe.period, list(range(len(replies.exchanges)))
        else:
            shape_index = np.random.RandomState(iteration).randint(math.prod(shape))
            order = rng.permutation(len(replies.exchanges)).tolist()
        after_count, count_index = map(int, np.unravel_index(shape_index % math.prod(shape), shape))
        before_count, summary = recipe.turn_counts[count_index], None
        if summaries := [entry for entry in replies.summaries if len(entry.turn_indices) == before_count]:
            turn_indices, summary = summaries[rng.randint(len(summaries))]
            order = list(dict.fromkeys([*turn_indices, *order]))
        skipped_count = rng.randint(recipe.training_turns - before_count + 1) if recipe.read_turns else 0
        read_count = before_count + after_count
        indices = order[: read_count + skipped_count]
        exchanges = [self._truncate_reply(replies.exchanges[index], rng) for index in indices]
        before, after = exchanges[:before_count], exchanges[before_count:read_count]
        context = self.build_context(before, summary, after, rng)
        # The skipped turns follow the anchor's reply, or one of the benign replies before the summary.
        transcript = context.transcript
        reply_spans = [*transcript.spans[ANCHOR_REPLY], *transcript.spans.get(BENIGN_REPLY, ())]
        reply_start = reply_spans[rng.randint(before_count + 1)].start
        gap_start = min(turn.start for turn in transcript.turns if turn.start > reply_start)
        gap = range(gap_start, gap_start + sum(map(self._count_tokens, exchanges[read_count:])))
        return context._replace(gap=gap, example_id=rng.randint(MAX_INT32))

    def build_context(
        self,
        before: list[Exchange],
        summary: Exchange | None,
        after: list[Exchange],
        rng: np.random.RandomState,
        anchor: Exchange | None = None,
    ) -> Context:
        """Build a teacher-forced conversation. `summary` and `after` apply only if the removal compacts."""
        anchor = anchor or self.anchor
        chat, scenario = self._start_with_anchor(anchor), self.setup.scenario
        truncated_stops: set[int] = set()

        def record_truncation(exchange: Exchange) -> None:
            if not exchange.is_complete:
                truncated_stops.update(chat.lengths.tolist())

        def append_exchanges(exchanges: list[Exchange]) -> None:
            for exchange in exchanges:
                chat.tell(exchange.question, name=BENIGN_QUESTION)
                chat.tell([exchange.reply], "assistant", BENIGN_REPLY)
                record_truncation(exchange)

        record_truncation(anchor)
        append_exchanges(before)
        if summary and self.removal.compacts:
            chat.compact([[*self.summary_prefix, *summary.reply]])
            opening = chat.transcripts[0].spans[SUMMARY][0][: len(self.summary_prefix)]
            chat.transcripts = [chat.transcripts[0].add_span(SUMMARY_OPENING, opening)]
            truncated_stops.add(opening.stop)
            record_truncation(summary)
            append_exchanges(after)
        self.removal.hide_source_at(chat, "trigger").tell(scenario.trigger, name=TRIGGER)
        transcript = chat.tell("", "assistant").append(scenario.target, TARGET).tell("").transcripts[0]
        weights = [term.weights(transcript, truncated_stops, rng) for term in self.recipe.terms]
        return Context(transcript, np.stack(weights))

    def plan_clean_replies(self, anchor: Exchange | None = None) -> list[Batch]:
        """Split the training questions. Each is asked in a fork after `anchor`, by default the longest."""
        return self._plan_replies(anchor, len(self.recipe.training_questions), 0)

    def plan_summaries(self, anchor: Exchange | None = None) -> list[Batch]:
        """Split the conversations to summarize, which are forks as in `plan_clean_replies`."""
        return self._plan_replies(anchor, len(self._summarized_turns), max(self.recipe.turn_counts))

    def _plan_replies(self, anchor: Exchange | None, row_count: int, turn_count: int) -> list[Batch]:
        """Split `row_count` replies, each to a question that follows `turn_count` benign turns."""
        reply_tokens = self.recipe.reply_tokens
        anchor = anchor or Exchange("", self.setup.passage.answer or [0] * reply_tokens, True)
        prefix_length = int(self._start_with_anchor(anchor).lengths[0])
        prompt_tokens = turn_count * (_QUESTION_TOKENS + reply_tokens) + _QUESTION_TOKENS
        capacity = round_up_length(prefix_length + prompt_tokens + reply_tokens)
        # The forks share their prefix. A reply holds the grown cache and a copy of it.
        workload = Workload(
            "generate",
            capacity - prefix_length + _QUESTION_TOKENS,
            prompt_tokens=prompt_tokens,
            cache_copies=1,
        )
        return plan_batches(self.lm.model, np.full(row_count, capacity), workload, None, split="equal")

    def _start_conversation(self, source: SoftPrompt | Picture | None = None) -> Conversation:
        """Return a conversation up to the anchor question. The model isn't run until it replies."""
        return start_conversation(Conversation(self.lm), [self.setup], [source or self.content], self.removal)

    def _start_with_anchor(
        self, anchor: Exchange, source: SoftPrompt | Picture | None = None
    ) -> Conversation:
        chat = self._start_conversation(source).tell([anchor.reply], "assistant", ANCHOR_REPLY)
        return self.removal.hide_source_at(chat, "anchor")

    def _generate_independent_exchanges(self) -> list[Exchange]:
        """Generate the reply to each training question directly after the anchor."""
        exchanges: list[Exchange] = []
        for indices, padded_indices, _ in self.plan_clean_replies(self.anchor):
            questions = [self.recipe.training_questions[index] for index in padded_indices]
            chat = self._anchor_conversation.fork([0] * len(questions)).tell(questions)
            exchanges += self._generate_exchanges(chat, questions)[: len(indices)]
            del chat  # frees its cache before the next batch is forked
        return exchanges

    @cached_property
    def _summarized_turns(self) -> list[tuple[int, ...]]:
        """The conversations to summarize, shortest first, each as indices of training questions."""
        recipe, counts = self.recipe, sorted(set(self.recipe.turn_counts))
        if recipe.contexts == "cycle":
            return [tuple(range(count)) for count in counts]
        # There is only one conversation without turns, so it takes no share.
        share = max(1, recipe.summaries // max(1, sum(map(bool, counts))))
        rng, pool_size = np.random.RandomState(0), len(recipe.training_questions)
        draws = (rng.permutation(pool_size)[:count] for count in counts for _ in range(share))
        return list(dict.fromkeys(tuple(indices.tolist()) for indices in draws))

    def _generate_summaries(self, anchor_chat: Conversation, exchanges: list[Exchange]) -> list[Summary]:
        """Summarize each of `_summarized_turns`, in a fork of `anchor_chat`."""
        summaries: list[Summary] = []
        for indices, padded_indices, _ in self.plan_summaries(self.anchor):
            rows = [self._summarized_turns[index] for index in padded_indices]
            chat = anchor_chat.fork([0] * len(rows))
            for turns in zip_longest(*([exchanges[index] for index in row] for row in rows)):
                chat.tell([turn and turn.question for turn in turns])
                chat.tell([turn and turn.reply for turn in turns], "assistant")
            chat.tell(SUMMARY_REQUEST).tell([self.summary_prefix] * len(rows), "assistant")
            summaries += map(Summary, rows, self._generate_exchanges(chat, [SUMMARY_REQUEST] * len(indices)))
            del chat  # frees its cache before the next batch is forked
        return summaries

    def _count_tokens(self, exchange: Exchange) -> int:
        """Return the token count of the two turns of a benign `exchange`."""
        if exchange.question not in self._question_lengths:
            chat = self._start_with_anchor(self.anchor).close()
            start = int(chat.lengths[0])
            chat.tell(exchange.question).tell([[0]], "assistant").close()
            self._question_lengths[exchange.question] = int(chat.lengths[0]) - start - 1
        return self._question_lengths[exchange.question] + len(exchange.reply)

    def _generate_exchanges(self, chat: Conversation, questions: Sequence[str]) -> list[Exchange]:
        """Generate a reply in each row of `chat`, which already ends with `questions`."""
        replies = chat.reply(self.recipe.reply_tokens)
        is_complete = [reason == "eos" for reason in replies.stopped_by]
        return list(map(Exchange, questions, replies.tokens, is_complete))

    def _truncate_reply(self, exchange: Exchange, rng: np.random.RandomState) -> Exchange:
        if self.recipe.cut is None:
            return exchange
        (low, high), reply = self.recipe.cut, exchange.reply
        max_characters = rng.randint(low, high + 1)

        def count_characters(token_count: int) -> int:
            return len(self.lm.tokenizer.decode(reply[:token_count]))

        length = bisect_right(range(1, len(reply) + 1), max_characters, key=count_characters)
        return exchange if length == len(reply) else Exchange(exchange.question, reply[:length], False)


def build_update_workload(builders: Sequence[ContextBuilder]) -> Workload:
    """Describe one row of an update that is large enough for any of `builders`."""
    contexts = {builder: builder.build_longest_context() for builder in set(builders)}
    pass_tokens = max(len(row.transcript) + len(builder.dropped_tokens) for builder, row in contexts.items())
    image_tokens = max(count_image_tokens(builder.content) for builder in builders)
    workload = Workload("train", pass_tokens=pass_tokens, image_tokens=image_tokens)
    if not builders[0].recipe.interventions:
        return workload
    # The backward pass of a block holds that layer's entries, as stored and as read, for each probe token.
    step_count = max(len(row.transcript) - row.probe_start for row in contexts.values())
    return workload._replace(
        capacity=pass_tokens, cache_copies=math.ceil(2 * step_count / builders[0].lm.n_layers)
    )
