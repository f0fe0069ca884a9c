"""A stored source is reused only for the same loss, model and library."""

from dataclasses import replace

import numpy as np
import pytest

import mti_jax as mti
from mti_jax.persistence import CrossEntropy, Trained, train
from mti_jax.persistence.training import storage
from support.persistence_fixtures import RECIPE, SETUP

OPTIONS = RECIPE | {"updates": 1, "training_turns": 0, "progress": False}
SETTINGS = {}


class Scaled(CrossEntropy):
    def loss(self, logprobs, clean, tokens):
        return SETTINGS["scale"] * super().loss(logprobs, clean, tokens)


def test_source_is_trained_again_after_its_loss_changes(chat_lm, tmp_path):
    (reference,) = train(chat_lm, SETUP, terms=CrossEntropy("target"), **OPTIONS)
    for SETTINGS["scale"], directory_count in [(2.0, 1), (3.0, 2), (2.0, 2)]:
        (source,) = train(chat_lm, SETUP, terms=Scaled("target"), checkpoints=tmp_path, **OPTIONS)
        assert source.losses[0] == pytest.approx(SETTINGS["scale"] * reference.losses[0], rel=1e-5)
        assert len(list(tmp_path.iterdir())) == directory_count


def test_source_of_another_version_or_stop_token_is_not_reused_and_still_opens(
    chat_lm, tmp_path, monkeypatch
):
    def train_source(lm):
        return train(lm, SETUP, terms=CrossEntropy("target"), checkpoints=tmp_path, **OPTIONS)[0]

    first, other_stop = train_source(chat_lm), train_source(replace(chat_lm, eos_ids=(5,)))
    monkeypatch.setattr(storage, "compute_library_digest", lambda: "another version")
    assert len({first.folder, other_stop.folder, train_source(chat_lm).folder}) == 3
    np.testing.assert_array_equal(Trained.load(chat_lm, first.folder).losses, first.losses)


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("loss", lambda self, logprobs, *_: logprobs.mean(), r"loss returned losses with the shape \(\)"),
        ("loss", lambda self, logprobs, *_: logprobs[:, 0] * np.random.rand(), " is not pure"),
        (
            "weights",
            lambda self, transcript, *_: np.ones(3),
            r"weights returned weights with the shape \(3,\)",
        ),
        (
            "weights",
            lambda self, transcript, *_: np.random.rand(len(transcript)),
            "weights is not pure.*draws",
        ),
    ],
)
def test_faulty_term_is_rejected(chat_lm, name, method, message):
    with pytest.raises(mti.MTIError, match=f"Faulty.*{message}"):
        train(chat_lm, SETUP, terms=type("Faulty", (CrossEntropy,), {name: method})("target"), **OPTIONS)
