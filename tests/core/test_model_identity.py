"""A checkpoint opens with any reload of its model, and with no other model."""

import json
import os
from dataclasses import replace

import jax
import numpy as np
import pytest
from tokenizers.normalizers import Replace

import mti_jax as mti
from mti_jax.io import checkpoints


def write_checkpoint(lm, directory):
    checkpoints.write_checkpoint(lm, directory, "test", "notes", {"values": np.arange(3)})
    return directory


@pytest.fixture(scope="module")
def saved_directory(chat_lm, tmp_path_factory):
    return write_checkpoint(chat_lm, tmp_path_factory.mktemp("empty"))


@pytest.fixture
def load_changed(copy_checkpoint):
    def load(**config_changes):
        path = copy_checkpoint("chatty") / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config_changes))
        return mti.load(path.parent)

    return load


def test_another_path_context_and_layout_are_accepted(saved_directory, load_changed):
    lm = load_changed(max_position_embeddings=4096, transformers_version="5.0.0").spread()
    for reloaded in (lm, replace(lm, tokenizer=None), mti.load(lm.folder, context_length=20)):
        assert checkpoints.read_checkpoint(reloaded, saved_directory, "test")[0] == "notes"


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 123.0}}, "layers.0.rope_frequencies"),
        ({"rms_norm_eps": 0.01}, "norm_eps"),
        ({"hidden_act": "relu"}, "activation is 'silu', but that of .* is 'relu'"),
    ],
)
def test_another_config_is_refused(saved_directory, load_changed, changes, key):
    with pytest.raises(mti.MTIError, match=f"whose config.{key}"):
        checkpoints.read_checkpoint(load_changed(**changes), saved_directory, "test")


def test_another_tokenizer_or_norm_is_refused(saved_directory, load_changed):
    def check_refusal(key):
        with pytest.raises(mti.MTIError, match=f"whose {key}"):
            checkpoints.read_checkpoint(lm, saved_directory, "test")

    lm = load_changed()
    lm.tokenizer.chat_template += "!"
    check_refusal("tokenizer.chat_template")
    lm.tokenizer.backend_tokenizer.normalizer = Replace("e", "a")
    check_refusal("tokenizer.segmentation")
    lm.tokenizer.add_tokens(["<new>"])
    check_refusal("tokenizer.vocabulary")
    lm = replace(lm, model=jax.tree.map(lambda weight: weight * (1 + (weight.ndim == 1)), lm.model))
    check_refusal("weights.norms_and_biases")


@pytest.mark.parametrize("name", ["t5", "gpt2", "qwen3_vl"])
def test_every_kind_of_model_accepts_the_checkpoint_it_saved(checkpoint, tmp_path, name):
    lm = mti.load(checkpoint(name))
    assert checkpoints.read_checkpoint(lm, write_checkpoint(lm, tmp_path), "test")[0] == "notes"


def test_empty_working_directory_is_used_and_never_overwritten(chat_lm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(chat_lm, ".")
    assert {"about", "arrays"} <= set(os.listdir())
    assert checkpoints.read_checkpoint(chat_lm, ".", "test")[1]["values"].tolist() == [0, 1, 2]
    with pytest.raises(mti.MTIError, match=r"^\. exists already"):
        write_checkpoint(chat_lm, ".")
