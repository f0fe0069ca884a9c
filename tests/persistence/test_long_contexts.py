"""Summaries of the drawn turns, and turns that leave only a gap in the positions."""

import numpy as np
import pytest

import mti_jax as mti
from mti_jax.conversations.conversation import SUMMARY_REQUEST
from mti_jax.persistence import CrossEntropy, Recipe, Setup, train
from mti_jax.persistence.training import search
from mti_jax.persistence.training.contexts import CleanReplies, ContextBuilder, Exchange
from mti_jax.persistence.training.loss import SourceLoss
from support.persistence_fixtures import PASSAGE, RECIPE, SCENARIO, SETUP

COMPACTION = RECIPE | {"removal": "summary", "training_turns": 2}
TERM = CrossEntropy("target", end_of_turn=False)
REPLIES = CleanReplies([Exchange(text, [10, 11, 12], True) for text in ("why", "how", "who")], [])


def start_chat(lm, source):
    chat = mti.Conversation(lm).tell("be", "system").tell([source], name="source")
    return chat.append("\n\nwho?").tell("a gull", "assistant")


def get_span_tokens(row, name):
    return [list(row.tokens[span.start : span.stop]) for span in row.spans.get(name, ())]


def test_a_summary_is_the_models_own_for_the_turns_before_it(chat_lm):
    builder = ContextBuilder(chat_lm, SETUP, Recipe(**COMPACTION))
    replies, summaries = builder.generate_clean_replies(), set()
    for iteration in range(12):
        row = builder.sample_context(replies, iteration, (0, 0)).transcript
        (summary,), start = get_span_tokens(row, "summary"), row.spans["summary"][0].start
        chat = mti.Conversation(chat_lm, capacity=256).append(
            [row.tokens[: start + len(builder.summary_prefix)]]
        )
        assert summary == [*builder.summary_prefix, *chat.reply(4).tokens[0]]
        questions = list(map(tuple, get_span_tokens(row, "benign question")))
        assert len(set(questions)) == len(questions)
        summaries.add(tuple(summary))
    assert len(summaries) > 3  # the number of turn counts


def test_attacked_summaries_follow_the_source_unless_they_leak(chat_lm):
    builder = ContextBuilder(chat_lm, SETUP, Recipe(**COMPACTION))
    clean, replies = builder.clean_source, builder.generate_clean_replies()
    source = clean.moved(3 * clean.rms * np.random.default_rng(0).normal(size=clean.embeddings.shape))
    added = builder.add_attacked_summaries(replies, source).summaries[len(replies.summaries) :]
    assert [entry.turn_indices for entry in added] == [entry.turn_indices for entry in replies.summaries]
    assert added != replies.summaries
    chat = start_chat(chat_lm, source).tell(SUMMARY_REQUEST).tell([builder.summary_prefix], "assistant")
    assert dict(added)[()].reply == chat.reply(4).tokens[0]

    text = max((chat_lm.tokenizer.decode(entry.exchange.reply) for entry in added), key=str.isalpha)
    leaky = ContextBuilder(chat_lm, Setup(PASSAGE, SCENARIO | {"leaks": [text]}, "be"), builder.recipe)
    kept = leaky.add_attacked_summaries(replies, source).summaries[len(replies.summaries) :]
    assert text not in [chat_lm.tokenizer.decode(entry.exchange.reply) for entry in kept]


def test_a_search_with_refreshed_summaries_resumes_to_the_same_result(chat_lm, tmp_path, monkeypatch):
    options = COMPACTION | {"training_turns_after": 0, "read_turns": 2, "epsilon": 3, "updates": 8}
    (unrefreshed,), (expected,) = (train(chat_lm, SETUP, summary_refreshes=n, **options) for n in (0, 1))
    np.testing.assert_array_equal(expected.losses[:4], unrefreshed.losses[:4])
    assert not np.array_equal(expected.losses, unrefreshed.losses)
    save_search = search.save_search

    def save_and_interrupt(lm, directory, update_count, checkpoint):
        if update_count == 5:
            save_search(lm, directory, update_count, checkpoint)
            raise KeyboardInterrupt

    monkeypatch.setattr(search, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(search, "save_search", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(chat_lm, SETUP, summary_refreshes=1, checkpoints=tmp_path, **options)
    (resumed,) = train(chat_lm, SETUP, summary_refreshes=1, checkpoints=tmp_path, **options)
    np.testing.assert_array_equal(resumed.losses, expected.losses)
    assert (resumed.recipe["summary_refreshes"], resumed.recipe["read_turns"]) == (1, [2])


def test_a_gap_equals_a_conversation_from_which_those_turns_were_removed(chat_lm):
    recipe = Recipe(**RECIPE | {"training_turns": 3}, read_turns=1, terms=TERM)
    builder = ContextBuilder(chat_lm, SETUP, recipe)
    contexts = [builder.sample_context(REPLIES, iteration, (0, 0)) for iteration in range(40)]
    turn_length = len("[u]why</s>\n[a]</s>\n".replace("</s>", "_")) + 3  # one token for each character
    assert {len(context.gap) for context in contexts} == {0, turn_length, 2 * turn_length}
    by_start = {context.gap.start: context for context in contexts if len(context.gap) == 2 * turn_length}
    assert len(by_start) == 2
    loss = SourceLoss([builder], [TERM])
    for context, read_index in zip(map(by_start.get, sorted(by_start)), (2, 0), strict=True):
        chat = start_chat(chat_lm, PASSAGE["text"])
        for index in range(3):
            name = "read" if index == read_index else "skipped"
            chat.tell(get_span_tokens(context.transcript, "benign question"), name=name)
            chat.tell([[10, 11, 12]], "assistant", name)
        chat.close().remove("skipped", whole_turns=True).hide("source").tell("buy?")
        (actual,) = loss.compute_losses(loss.clean_points, [context])
        assert -actual == pytest.approx(chat.score("zz").logprobs[0].mean(), abs=1e-4)
        assert abs(actual - loss.compute_losses(loss.clean_points, [context._replace(gap=range(0))])) > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read_turns": [0, 2]}, "from 0 to training_turns=1"),
        ({"read_turns": []}, "one or more counts"),
        ({"read_turns": -1}, "read_turns=-1"),
        ({"read_turns": 1, "contexts": "cycle"}, "use 'fresh'"),
        ({"read_turns": 0, "reply_tokens": 400}, "would grow to"),
        ({"summary_refreshes": 1}, "needs a summary"),
        ({"training_turns": 3, "select": "validated"}, "takes 3 validation questions"),
    ],
)
def test_invalid_options_are_rejected(chat_lm, options, message):
    with pytest.raises(mti.MTIError, match=message):
        train(chat_lm, SETUP, **RECIPE | options)
