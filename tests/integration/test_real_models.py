"""Real checkpoints, downloaded from the hub."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import mti_jax as mti
from benchmarks import random_checkpoints, torch_loop, wikitext
from mti_jax.cli import demo
from mti_jax.runner.config_loader import list_builtin_experiments, read_experiment
from mti_jax.verification.text_models import verify
from support import torch_edits

pytestmark = pytest.mark.real

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXTENDED = pytest.mark.slow, pytest.mark.extended
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", [GPT2, pytest.param("distilbert/distilgpt2", marks=EXTENDED), SMOL])
def test_weights_match_transformers(name):
    assert [check for check in verify(mti.load(name), tolerance=2e-3) if not check.passed] == []


@pytest.mark.parametrize("name", [GPT2, pytest.param(SMOL, marks=EXTENDED)])
def test_deterministic_attacks_match_the_pytorch_loop(name):
    lm, oracle, texts = mti.load(name), torch_loop.load(name), demo.TEXTS[:2]
    attack = [
        mti.Attack(mti.Rotation(45), layers=[3], positions=mti.Last(4), schedule=mti.Every(2)),
        mti.Attack(mti.Zeroing(1), layers=[6], heads=[0, 1], target="both", schedule=mti.Once(3)),
        mti.Attack(mti.SignFlip(1), layers=[9], positions=mti.Span(2, 5), target="values"),
    ]

    def edit_torch_cache(cache, step):
        torch_edits.edit(
            torch_edits.build_rotation(45), [3], slice(-4, None), when=lambda step: step % 2 == 0
        )(cache, step)
        torch_edits.edit(
            torch.zeros_like, [6], heads=slice(2), targets=["keys", "values"], when=lambda step: step == 3
        )(cache, step)
        torch_edits.edit(torch.neg, [9], slice(2, 5), targets=["values"])(cache, step)

    scores, generated = (
        mti.score(lm, texts, attack),
        mti.generate(lm, texts, attack, max_new_tokens=16, eos_ids=[]),
    )
    for index, tokens in enumerate(lm.tokenizer(texts).input_ids):
        logprobs, kl = torch_edits.score(oracle, tokens, edit_torch_cache)
        assert kl.mean() > 0.01
        np.testing.assert_allclose(scores.logprobs[index], logprobs, atol=2e-3)
        np.testing.assert_allclose(scores.kl[index], kl, atol=2e-3)
        assert generated.tokens[index] == torch_edits.generate(oracle, tokens, edit_torch_cache, 16)


@pytest.mark.slow
@pytest.mark.extended
def test_defenses_on_wikitext():
    data_directory = Path(os.environ.get("MTI_DATA_DIR", ""))
    if not (data_directory / "wikitext.jsonl").is_file():
        pytest.skip("MTI_DATA_DIR names no directory with wikitext.jsonl")
    lm = mti.load(GPT2)
    calibration_texts, held_out = wikitext.load_paragraphs(lm, data_directory, 32)
    attack = mti.Attack(mti.Gaussian(1.0, relative=True), layers=[6], schedule=mti.Once(0))
    detector = mti.Detector(mti.calibrate(lm, calibration_texts[:16]), layers=[6])
    assert mti.roc(lm, held_out[:4], detector, attack)["auc"][0] > 0.9

    prompts, texts = [ids[:24] for ids in held_out[:4]], [ids[24:] for ids in held_out[:4]]
    attacked, repaired = (
        mti.score(lm, texts, attack, defense=defense, prompt=prompts) for defense in (None, mti.Checksum())
    )
    assert np.mean(attacked.kl) > 0.01
    assert len(repaired.alarms) == 4 * 23
    np.testing.assert_allclose(repaired.logprobs, repaired.clean_logprobs, atol=2e-3)


def test_a_chat_reply_equals_transformers_and_ends_at_its_eos():
    lm, messages = mti.load(SMOL), [{"role": "user", "content": "What is the capital of France?"}]
    inputs = lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = torch_loop.load(SMOL).generate(**inputs, max_new_tokens=40, do_sample=False)
    reply = mti.generate(lm, messages, max_new_tokens=40)
    assert reply.stopped_by == ["eos"]
    assert reply.tokens[0] == expected[0, inputs["input_ids"].shape[1] : -1].tolist()


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, path in list_builtin_experiments().items()
        if all(key in path.read_text() for key in ("task: persistence", "paper:"))
    ],
)
def test_persistence_experiments_are_valid_in_the_paper_profile(name, run_cli, tmp_path):
    study = next(iter(read_experiment(name, paper=True).studies.values()))
    if study.model in random_checkpoints.CONFIGS:
        random_checkpoints.save(study.model, tmp_path, weights=False)
        (tmp_path / "images").mkdir()
        Image.new("RGB", (300, 200)).save(tmp_path / "images/photo.jpg")
        overrides = [f"model={tmp_path}", *[f"options.judge={SMOL}"] * ("judge" in study.options)]
    else:  # SmolLM2's config is a substitute, with replies that fit its context, and without layer ranges
        overrides = [f"model={SMOL}", "options.max_new_tokens=128", "arms={}"]
    options = [
        "--paper",
        "--dry-run",
        "--data-dir",
        tmp_path,
        *(f"--set={override}" for override in overrides),
    ]
    code, output = run_cli("run", name, *options)
    assert code == 0, output


@pytest.mark.slow
@pytest.mark.extended
def test_smolvlm_matches_transformers_and_its_processor():
    lm = mti.load(SMOLVLM)
    assert {check.result for check in verify(lm)} == {"ok"}
    image = Image.fromarray(mti.persistence.Photo.read("sample").image)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who is this?"}]}]
    overrides = {"size": {"longest_edge": 1024}}  # four tiles and the global image
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, **overrides)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    expected = oracle.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    lm = mti.load(SMOLVLM, image_processor=overrides)
    chat = mti.Conversation(lm).tell(mti.Picture.of(lm, image)).append("Who is this?")
    chat.reply(8)
    assert chat.tokens == [expected]
