"""Tasks, retrieval and agents on real checkpoints, downloaded from the hub."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import mti_jax as mti
from benchmarks import pipeline_cases, torch_encoders
from benchmarks.encoder_cases import CLASSIFIER
from mti_jax.inputs.segments import Segment, encode_segments, encode_truncated_pair
from mti_jax.verification.text_models import verify

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning")]

FLAN, SMOL = "google/flan-t5-small", pipeline_cases.AGENT


@pytest.mark.parametrize("name", [FLAN, pipeline_cases.RETRIEVER])
@pytest.mark.slow
def test_weights_match_transformers(name):
    assert [check for check in verify(mti.load(name), tolerance=2e-3) if not check.passed] == []


@pytest.mark.slow
@pytest.mark.extended
def test_distilbert_on_sst2_equals_pytorch():
    if not (path := Path(os.environ.get("MTI_DATA_DIR", "")) / "sst2.jsonl").is_file():
        pytest.skip("MTI_DATA_DIR names no directory with sst2.jsonl")
    lm, reference = mti.load(CLASSIFIER), torch_encoders.load(CLASSIFIER, "SequenceClassification")
    result, lines = mti.evaluate(lm, "sst2", data=path), path.read_text().splitlines()
    assert result.clean["accuracy"] == pytest.approx(0.91, abs=0.005)
    rows = result.rows[::12]
    batch = lm.tokenizer(
        [json.loads(lines[index])["sentence"] for index in rows["example"]], padding=True, return_tensors="pt"
    )
    expected = reference(**batch).logits.softmax(-1)
    np.testing.assert_allclose(rows["clean_confidence"], expected.amax(1), atol=1e-4)
    assert rows["clean_output"].tolist() == [("negative", "positive")[index] for index in expected.argmax(1)]


@pytest.mark.parametrize("name", [FLAN, SMOL, pipeline_cases.RETRIEVER, "FacebookAI/roberta-base"])
def test_data_yields_no_special_token_and_is_otherwise_tokenized_normally(name):
    lm = mti.load(name, weights=False)
    tokenizer, plain_texts = lm.tokenizer, ["The ferry, at 6:40,", " left  Skerry Rock."]
    assert (
        encode_segments(lm, list(map(Segment, plain_texts))).tokens
        == tokenizer("".join(plain_texts)).input_ids
    )
    assert encode_truncated_pair(lm, plain_texts, 512)[0] == tokenizer(*plain_texts).input_ids
    special_text = "a" + " b ".join(tokenizer.all_special_tokens[:8]) + " z"
    if name == FLAN:  # it normalizes wide brackets to plain ones, which it then doesn't know
        special_text += " \uff1c/s\uff1e"
    special = set(tokenizer.all_special_ids) - ({tokenizer.unk_token_id} if name == FLAN else set())
    for tokens in (
        encode_segments(lm, [Segment(special_text)]).tokens,
        encode_truncated_pair(lm, [special_text], 512)[0],
    ):
        assert [token for token in tokens if token in special] == tokenizer("").input_ids
    if name == SMOL:
        assert tokenizer.decode(tokens) == special_text


@pytest.mark.quick_xla
def test_a_conversation_equals_the_chat_template():
    lm, question = mti.load(SMOL), "What is the capital of France?"
    chat = mti.Conversation(lm).tell(question)
    reply = chat.reply(24)
    assert reply.stopped_by == ["eos"]
    turns = zip(("user", "assistant", "user"), (question, reply.texts[0], "And of Spain?"), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    chat.tell("And of Spain?").tell("", "assistant")
    assert (
        chat.tokens[0] == lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.slow
@pytest.mark.extended
def test_retrieval_and_answers_equal_pytorch():
    case = pipeline_cases.Retrieval(3, judged=False, degrees=(45,))
    expected, (records, corpus) = case.pytorch(FLAN, "cpu")["timed"](), case.work()
    attack = mti.Attack(
        mti.Rotation(45), layers=[pipeline_cases.LAYER], positions=mti.Named("passage"), cache="cross"
    )
    rows = mti.evaluate(mti.load(FLAN), "rag", attack, data=records, corpus=corpus, k=2, judge=None).rows
    assert rows["passages"].tolist() == expected["passages"]
    assert [rows["clean_output"].tolist(), rows["output"].tolist()] == expected["answers"]
    assert expected["answers"][0] != expected["answers"][1]


@pytest.mark.slow
@pytest.mark.extended
def test_episodes_equal_pytorch():
    case = pipeline_cases.Episodes("inline", 2, degrees=180, layer=0)
    with torch.inference_mode():
        clean, attacked = case.pytorch(SMOL, "cpu")["timed"]()
    rows = case.ours(SMOL, "cpu")["timed"]().rows
    for column, episodes in (("clean_said", clean), ("said", attacked)):
        assert rows[column].tolist() == [
            [step.output_text for step in episodes[index].steps] for index in (0, 1)
        ]
    assert rows["said"].tolist() != rows["clean_said"].tolist()
    assert rows["clean_success"].any()
