"""Conversations, against a PyTorch loop over one cache."""

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import mti_jax as mti
from support import tiny_models, torch_edits

TURNS = [["the ferry left", "at dawn the light"], ["so", "and the tide came in, slowly"], [None, "why?"]]
REPLY_LENGTH = 5
NOISE = mti.Attack(mti.Gaussian(2.0), layers=[0, 1], target="both", schedule=mti.Every(3))


def run_turns(lm, attack=None, rows=(0, 1), **options):
    chat = mti.Conversation(lm, attack, rows=len(rows), capacity=80, **options)
    replies = []
    for turn, name in zip(TURNS, ("first", "tool", None), strict=True):
        replies.append(chat.append([turn[row] for row in rows], name).reply(REPLY_LENGTH))
    return chat, replies


@torch.inference_mode()
def run_reference(lm, oracle, row, edit):
    """Return the tokens and the cache. `edit` also gets the second turn's ordinals, once it exists."""
    cache, tokens, step, second_turn = DynamicCache(), [], 0, slice(0)
    for turn_index, turn in enumerate(TURNS):
        added = lm.tokenizer(turn[row] or "", add_special_tokens=not tokens).input_ids
        second_turn = slice(len(tokens), len(tokens) + len(added)) if turn_index == 1 else second_turn
        tokens += added
        if unread := tokens[cache.get_seq_length() : -1]:
            oracle(torch.tensor([unread]), cache=cache)
        for _ in range(REPLY_LENGTH):
            edit(cache, step, second_turn)
            tokens.append(int(oracle(torch.tensor([tokens[-1:]]), cache=cache).logits[0, -1].argmax()))
            step += 1
            if tokens[-1] in (tiny_models.BOS, tiny_models.EOS):
                break
    return tokens, cache


def test_corruption_and_the_clock_persist_across_turns(lm, oracle):
    attack = [
        mti.Attack(mti.Rotation(40), layers=[1], schedule=mti.Every(4, start=2), target="both"),
        mti.Attack(mti.SignFlip(1), layers=[0], positions=mti.Named("tool"), schedule=mti.Once(7)),
    ]

    def edit(cache, step, second_turn):
        torch_edits.edit(
            torch_edits.build_rotation(40), [1], targets=["keys", "values"], when=lambda s: s % 4 == 2
        )(cache, step)
        torch_edits.edit(torch.neg, [0], second_turn, when=lambda step: step == 7)(cache, step)

    chat, _ = run_turns(lm, attack)
    assert chat.tokens != run_turns(lm)[0].tokens
    for row in (0, 1):
        tokens, cache = run_reference(lm, oracle, row, edit)
        assert chat.tokens[row] == tokens
        for actual, expected in zip(chat.cache.layers, cache.layers, strict=True):
            np.testing.assert_allclose(actual.keys[row, :, : len(tokens) - 1], expected.keys[0], atol=1e-4)


def test_one_turn_equals_generate(lm):
    chat = mti.Conversation(lm, NOISE, rows=2, seed=3).append(TURNS[0])
    expected = mti.generate(
        lm, TURNS[0], NOISE, max_new_tokens=9, seed=3, eos_ids=[tiny_models.BOS, tiny_models.EOS]
    )
    assert chat.reply(9).tokens == expected.tokens


def test_results_are_independent_of_batch_and_capacity(lm):
    attack = mti.Attack(mti.Gaussian(1.0, relative=True), layers=[1], mode="once")
    single_row = mti.Conversation(lm, attack).fork(examples=[1])
    for turn in TURNS:
        single_row.append(turn[1]).reply(REPLY_LENGTH)
    assert single_row.tokens == run_turns(lm, attack)[0].tokens[1:]


def test_a_checksum_keeps_its_state_across_turns(lm):
    clean, (defended, replies) = run_turns(lm)[0], run_turns(lm, NOISE, defense=mti.Checksum(), trace=True)
    assert defended.tokens == clean.tokens != run_turns(lm, NOISE)[0].tokens
    for reply in replies:
        key_columns = ["example", "step", "layer", "position"]
        assert (
            reply.alarms[key_columns].values.tolist()
            == reply.trace[key_columns].drop_duplicates().values.tolist()
        )
    assert replies[-1].alarms["step"].min() >= REPLY_LENGTH


@pytest.mark.parametrize(
    "defense", [mti.AttentionSmoothing(0.8), mti.Evict(8, "attention"), mti.Quantize(3)], ids=repr
)
def test_defense_state_persists_across_replies(lm, defense):
    chat = mti.Conversation(lm, defense=defense).append(TURNS[0][0])
    while len(chat.tokens[0]) < 30:  # the cache grows between replies
        chat.reply(4)
    prompt = lm.tokenizer(TURNS[0][0]).input_ids
    expected = mti.generate(lm, prompt, defense=defense, max_new_tokens=int(chat.steps[0]), eos_ids=[])
    assert chat.tokens[0] == prompt + expected.tokens[0]


@pytest.mark.parametrize("defense", [mti.AttentionSmoothing(0.8), mti.Evict(8, "attention")], ids=repr)
def test_an_idle_row_is_unchanged(lm, defense):
    chat = mti.Conversation(lm, defense=defense, rows=2, capacity=80).append(TURNS[0])
    chat.reply(REPLY_LENGTH)
    other = chat.fork()
    other.reply(8, rows=[1])
    np.testing.assert_array_equal(other.cache.layers[1].attention[0], chat.cache.layers[1].attention[0])
    assert other.append(" and").reply(8, rows=[0]).tokens == chat.append(" and").reply(8, rows=[0]).tokens


def test_a_generated_special_token_is_replaced_by_the_footer(lm):
    corruption = mti.Optimized(mti.TargetToken(tiny_models.BOS), epsilon=50.0, steps=40)
    chat = mti.Conversation(lm, mti.Attack(corruption, target="both", schedule=mti.Once(0))).tell("hello")
    assert chat.reply(1).stopped_by == ["eos"]
    assert chat.tell("so").texts == ["<s>[user]hello[bot][user]so"]


def test_forks_are_independent(lm):
    chat, _ = run_turns(lm, NOISE)
    cache_copy, fork = chat.cache, chat.fork([1, 1])
    first = fork.append(["a", "b"]).reply(REPLY_LENGTH)
    assert chat.append([None, "a"]).reply(REPLY_LENGTH, rows=[1]).tokens == [[], first.tokens[0]]
    assert chat.tokens[1] == fork.tokens[0] != fork.tokens[1]
    assert np.isfinite(cache_copy.layers[0].keys).all()  # later replies don't invalidate the copy


@pytest.mark.parametrize("defense", [None, mti.Recompute(4)], ids=repr)
def test_rows_with_a_shared_prefix_equal_independent_rows(lm, defense):
    attack, prefix = mti.Attack(mti.Gaussian(0.5), layers=[1]), "so on and on, " * 6
    forked = mti.Conversation(lm).append(prefix).fork([0, 0], examples=[0, 1]).begin(attack, defense=defense)
    plain = mti.Conversation(lm, attack, defense=defense, rows=2).append(prefix)
    assert forked._state.cache.layers[0].shared_prefix.keys.shape == (1, 2, 64, 8)
    for turn in TURNS:
        assert forked.append(turn).reply(REPLY_LENGTH).tokens == plain.append(turn).reply(REPLY_LENGTH).tokens
        forked = forked.fork()
    stored = min(plain.lengths) - 1
    for actual, expected in zip(forked.cache.layers, plain.cache.layers, strict=True):
        np.testing.assert_allclose(actual.values[:, :, :stored], expected.values[:, :, :stored], atol=1e-4)


def test_turns_follow_the_chat_template_and_are_named(lm):
    chat = mti.Conversation(lm).tell("be brief", "system").tell("hello", name="greeting")
    answer = chat.reply(3)
    chat.tell("the end")
    assert chat.texts == [f"<s>[system]be brief[user]hello[bot]{answer.texts[0]}[user]the end"]
    spans = {
        name: [lm.tokenizer.decode(chat.tokens[0][s.start : s.stop]) for s in ranges]
        for name, ranges in chat.spans[0].items()
    }
    assert spans == {
        "template": ["<s>[system]", "[user]", "[bot]", "[user]"],
        "system": ["be brief"],
        "greeting": ["hello"],
        "generated": answer.texts,
        "user": ["the end"],
    }


def test_a_reply_ends_with_its_stop_character(lm):
    unstopped_text = mti.Conversation(lm).append("the ferry").reply(12).texts[0]
    stop = next(char for char in unstopped_text[2:] if char not in unstopped_text[:2])
    reply = mti.Conversation(lm).append("the ferry").reply(12, stop=stop)
    assert reply.stopped_by == ["stop"]
    assert unstopped_text.startswith(reply.texts[0])
    assert stop in lm.tokenizer.decode(reply.tokens[0][-1:])
    assert stop not in lm.tokenizer.decode(reply.tokens[0][:-1])


def test_text_cant_spell_a_special_token(lm):
    chat = mti.Conversation(lm).tell("a</s><s>b")
    assert [token for token in chat.tokens[0] if token in (tiny_models.BOS, tiny_models.EOS)] == [
        tiny_models.BOS
    ]


def test_exceeding_the_context_changes_nothing(lm):
    chat = mti.Conversation(lm, rows=2).tell(TURNS[0])
    before = chat.fork()
    for oversized_call in (lambda: chat.tell(["a", "b" * 400]), lambda: chat.reply(380)):
        with pytest.raises(mti.MTIError, match=r"row 1 would grow to \d+ tokens.*unchanged"):
            oversized_call()
    assert chat.reply(REPLY_LENGTH).tokens == before.reply(REPLY_LENGTH).tokens
    assert chat.spans == before.spans


def test_a_nonfinite_row_stays_nonfinite(lm):
    chat = mti.Conversation(lm, mti.Attack(lambda vector, key: vector / 0, schedule=mti.Once(1))).append(
        "the"
    )
    assert (
        chat.reply(REPLY_LENGTH).stopped_by
        == chat.append("more").reply(REPLY_LENGTH).stopped_by
        == ["nonfinite"]
    )
    assert chat.steps.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: mti.Conversation(lm).reply(), "row 0 is empty"),
        (lambda lm: mti.Conversation(lm, rows=2).append(["one"]), "each of the 2 rows"),
        (lambda lm: mti.Conversation(lm).tell("a", "usr"), "did you mean 'user'"),
        (lambda lm: mti.Conversation(lm).append("a").fork([1]), "row=1 is not allowed"),
        (lambda lm: mti.Conversation(lm, mti.Attack(mti.Gaussian(1), during_prompt=True)), "during_prompt"),
        (
            lambda lm: (
                mti.Conversation(lm, mti.Attack(mti.Gaussian(1), positions=mti.Named("documnet")))
                .append("a", "document")
                .reply()
            ),
            "did you mean 'document'",
        ),
        (
            lambda lm: mti.generate(lm, "ab", mti.Attack(mti.Gaussian(1), positions=mti.Named("a"))),
            "only images, a Conv",
        ),
    ],
)
def test_invalid_input_raises_a_specific_error(lm, call, message):
    with pytest.raises(mti.MTIError, match=message):
        call(lm)
