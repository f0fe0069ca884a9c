"""Edits of conversations whose tokens merge across turns, spans and appended texts."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mti_jax as mti
from mti_jax.conversations import masking
from mti_jax.conversations.replies import append_reply
from mti_jax.conversations.transcript import Transcript
from support import tiny_models
from support.chat_families import TEMPLATES, VOCAB_SIZE, build_family_tokenizer

WHITESPACE = st.sampled_from(["", " ", "\n", "\n\n"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retokenization")
    tiny_models.build_model("llama", VOCAB_SIZE).save_pretrained(directory)
    lm = mti.load(directory)
    return {family: replace(lm, tokenizer=build_family_tokenizer(family)) for family in TEMPLATES}


def decode_row(lm, row):
    return lm.tokenizer.decode(masking.get_unerased_tokens(row))


def render_turns(lm, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return lm.tokenizer.decode(
        lm.tokenizer.apply_chat_template(messages, date_string="26 Jul 2024").input_ids
    )


def append_eos_reply(lm, row, text):
    """Append `text` and an EOS as `Conversation.reply` does."""
    row = row.start_reply(lm)
    tokens = [*row.tokens, *lm.tokenizer(text, add_special_tokens=False).input_ids, lm.tokenizer.eos_token_id]
    return append_reply(lm, row, np.array(tokens), len(tokens) - 1, "eos", "reply").transcript


@pytest.mark.parametrize("family", TEMPLATES)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    prefix=st.sampled_from(["", "no", "no ", "no\n"]),
    leading=WHITESPACE,
    trailing=WHITESPACE,
    suffix=st.sampled_from(["", "Yes", " Yes", "\nYes"]),
    role=st.sampled_from(["user", "assistant"]),
    substitutes_first=st.booleans(),
)
def test_substitute_equals_a_conversation_with_the_new_text(
    models, family, prefix, leading, trailing, suffix, role, substitutes_first
):
    lm = models[family]

    def start_row(text):
        row = Transcript().append_turn(lm, "no", "user") if role == "assistant" else Transcript()
        return row.append_turn(lm, prefix, role).append_content(lm, leading + text + trailing, "document")

    def finish_row(row):
        return row.append_content(lm, suffix).close_turn(lm)

    def substitute_document(row):
        return masking.substitute_span(lm, row, row.spans["document"][0], leading + "no" + trailing)

    row = start_row("the tide 555.")
    row = finish_row(substitute_document(row)) if substitutes_first else substitute_document(finish_row(row))
    assert decode_row(lm, row) == decode_row(lm, finish_row(start_row("no")))


def test_a_substitute_in_a_tool_turn_is_escaped_as_the_template_does(models):
    chat = mti.Conversation(models["llama3"]).tell("no").tell("Yes", "assistant").tell("12345678", "tool")
    assert chat.substitute("tool", 'a "b"').close().texts[0].endswith(r'"a \"b\""<|end|>')


@pytest.mark.parametrize(
    "edit",
    [lambda chat: chat.remove("note"), lambda chat: chat.hide("note").reread()],
    ids=["remove", "reread"],
)
def test_an_edit_keeps_trimmed_whitespace_for_the_next_append(models, edit):
    lm = models["llama3"]
    chat = mti.Conversation(lm, capacity=96).tell("no").append(" 55", "note").append(" the ")
    assert edit(chat).append("tide").close().texts == [render_turns(lm, ("user", "no the tide"))]


@pytest.mark.parametrize("role", ["system", "tool"])
def test_a_turn_after_a_closed_one_has_its_header(models, role):
    lm = models["qwen2"]
    chat = mti.Conversation(lm).tell("no").tell("Yes", "assistant").tell("5", "tool").close().tell("6", role)
    header = {"system": "system\n", "tool": "user\n<result>\n"}[role]
    assert chat.texts[0].endswith(f"5\n</result><|end|>\n<|start|>{header}6")


def test_a_later_system_turn_includes_its_header(models):
    lm = models["qwen2"]
    chat = mti.Conversation(lm, capacity=96).tell("the", "system").tell("no").tell("tide", "system")
    expected = render_turns(lm, ("system", "the"), ("system", "tide"))
    assert chat.close().hide("user", whole_turns=True).reread().texts == [expected]


def test_a_substitute_for_a_reply_with_an_eos_keeps_its_last_token(models):
    lm = models["qwen2"]
    row = append_eos_reply(lm, Transcript().append_turn(lm, "no", "user"), "55")
    row = masking.substitute_span(lm, row, row.spans["reply"][0], "678").close_turn(lm)
    assert decode_row(lm, row) == render_turns(lm, ("user", "no"), ("assistant", "678"))


@pytest.mark.parametrize("family", ["llama2", "smolvlm"])
@pytest.mark.parametrize("text", ["", "Yes"])
def test_text_after_a_lone_eos_gets_the_reply_prefix(models, family, text):
    lm = models[family]
    row = Transcript().append_turn(lm, "no", "user").start_reply(lm)
    row = append_reply(lm, row, np.array([*row.tokens, 2]), len(row), "eos", None).transcript
    row = row.append_content(lm, text).close_turn(lm)
    assert decode_row(lm, row) == render_turns(lm, ("user", "no"), ("assistant", text))


def test_numpy_token_ids_can_be_saved(models, tmp_path):
    chat = mti.Conversation(models["qwen2"], capacity=96).append([list(np.arange(5, 9))])
    chat.save(tmp_path / "chat")
    assert mti.Conversation.load(chat.lm, tmp_path / "chat").tokens == [[5, 6, 7, 8]]


OPERATIONS = {
    "append": lambda chat: chat.append("\nYes?!"),
    "append a space": lambda chat: chat.append(" no "),
    "tell": lambda chat: chat.tell("the tide?!"),
    "hide": lambda chat: chat.hide("note"),
    "remove": lambda chat: chat.remove("note"),
    "substitute": lambda chat: chat.substitute("note", "5"),
    "recompute": lambda chat: chat.recompute(),
    "reread": lambda chat: chat.reread(),
    "compact": lambda chat: chat.compact("no?!", request="the"),
}


@pytest.mark.parametrize("family", ["qwen2", "llama3", "phi3"])
@pytest.mark.parametrize("seed", range(3))
def test_reading_early_changes_no_score(models, family, seed):
    """One copy reads, scores and forks after every operation, and the other only at the end."""
    early, late = (mti.Conversation(models[family], capacity=160) for _ in range(2))
    for chat in (early, late):
        chat.tell("no ").append("tide 55", "note").append(" no?!")
    for name in np.random.default_rng(seed).choice(list(OPERATIONS), 5):
        if name == "substitute" and not late.spans[0]["note"][0]:
            continue
        early.score("\nYes")
        early = early.read().fork()
        for chat in (early, late):
            OPERATIONS[name](chat)
    assert early.tokens == late.tokens
    np.testing.assert_allclose(early.score("Yes").logprobs, late.score("Yes").logprobs, atol=1e-4)
