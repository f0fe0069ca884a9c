"""Seeded results, stored formats and checkpoint fingerprints equal those of the first release.

Each file in `golden/` is the output of one function here under that release. To add one, run
`python tests/integration/test_golden.py NAME` with the release on `PYTHONPATH`. Never regenerate one.
"""

import json
import sys
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mti_jax as mti
from mti_jax.core import model_identity
from mti_jax.io import checkpoints
from support import persistence_fixtures, tiny_models, tiny_vision_models

pytestmark = pytest.mark.device

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
TEXTS = tiny_models.sample_tokens(14, 9, 12)
NOISE = mti.Attack(mti.Gaussian(0.5), layers=[1], positions=mti.Last(4))
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


@cache
def load_model(name):
    """A tiny model whose weights depend only on their tensors' names, not on PyTorch's generator."""
    directory = Path(TEMPORARY_DIRECTORY.name, name)
    (tiny_vision_models if name in tiny_vision_models.CONFIGS else tiny_models).save(name, directory)
    tensors = load_file(path := directory / "model.safetensors")
    for key, tensor in tensors.items():
        if key != "final_logits_bias":
            rng = np.random.RandomState(zlib.crc32(key.encode()))
            is_gain = tensor.ndim == 1 and not key.endswith("bias")
            tensors[key] = (rng.randint(-100, 101, tensor.shape) / 256 + is_gain).astype(np.float32)
    save_file(tensors, path, {"format": "pt"})
    return mti.load(directory)


def flatten_logprobs(scores):
    return np.concatenate(scores.logprobs).tolist()


def compute_fingerprints():
    names = ["gpt2", "llama", "llama3", "qwen3", "bert-classes", "t5", "bart", *tiny_vision_models.CONFIGS]
    return {name: model_identity.compute_weights_fingerprint(load_model(name)) for name in names}


def compute_attack_scores():
    attacks = [
        mti.Attack(mti.Gaussian(0.3, relative=True), layers=[0, 2], target="both", positions=mti.Random(3)),
        mti.Attack(mti.Zeroing(0.3), layers=[1], positions=mti.MostAttended(2), mode="once"),
        mti.Attack(mti.SignFlip(0.2), layers=[1], heads=[1], mode="transient", shared_draws=True),
        mti.Attack(mti.Permutation(0.7), layers=[2], schedule=mti.Every(3, start=1)),
        mti.Attack(mti.BitFlip(0.05, bit=22), layers=[0], positions=mti.Span(1, 5)),
    ]
    scores = mti.score(load_model("llama"), TEXTS, attacks, seed=7)
    return {"logprobs": flatten_logprobs(scores), **scores.metrics.to_dict("list")}


def compute_defended_scores():
    defenses = {
        "local": [mti.DropoutMask(0.3), mti.AttentionSmoothing(0.5), mti.Evict(7, "attention", first=1)],
        "recompute": mti.Recompute(4),
    }
    return {
        name: flatten_logprobs(mti.score(load_model("llama"), TEXTS, NOISE, defense=defense, seed=3))
        for name, defense in defenses.items()
    }


def compute_sampled_tokens():
    options = {"max_new_tokens": 8, "temperature": 0.9, "top_k": 20, "top_p": 0.9, "seed": 5, "eos_ids": []}
    generation = mti.generate(load_model("gpt2"), TEXTS, NOISE, trace=True, **options)
    return {"tokens": generation.tokens, "norms": generation.trace["norm"].tolist()}


def compute_optimized_scores():
    attack = mti.Attack(mti.Optimized(mti.OutputDivergence(), 1.0, 3), layers=[1], schedule=mti.Once(4))
    return {
        name: flatten_logprobs(mti.score(load_model("llama"), TEXTS, attack, defense=defense, seed=2))
        for name, defense in {"undefended": None, "adaptive": mti.DropoutMask(0.2)}.items()
    }


def compute_encoder_outputs():
    weight_attack = mti.WeightAttack(mti.Gaussian(0.05), layers=[1])
    cross_attack = mti.Attack(mti.Gaussian(0.5), layers=[0], cache="cross")
    bart = weight_attack.applied(load_model("bart"), seed=4)
    return {
        "bert": mti.classify(load_model("bert-classes"), TEXTS, NOISE, seed=1).logprobs.tolist(),
        "bart": flatten_logprobs(mti.score(bart, TEXTS, cross_attack, prompt=TEXTS[::-1], seed=1)),
    }


def read_checkpoint_layout(lm, directory, kind):
    notes, arrays = checkpoints.read_checkpoint(lm, directory, kind)
    return notes, {name: f"{np.asarray(array).dtype}{np.shape(array)}" for name, array in arrays.items()}


def compute_saved_conversation():
    lm, directory = load_model("chatty"), Path(TEMPORARY_DIRECTORY.name, "conversation")
    chat = mti.Conversation(lm, NOISE, rows=2, seed=6, capacity=64).tell(["a gull", "the tide"], name="note")
    replies = chat.reply(4, temperature=1.0).tokens + chat.hide("note").tell("and?").reply(3).tokens
    chat.save(directory)
    notes, layout = read_checkpoint_layout(lm, directory, "conversation")
    for mapping, added_key in ((notes, "template_variables"), *((row, "tail") for row in notes["rows"])):
        del mapping[added_key]  # optional in format 1
    return {"replies": json.dumps(replies), "notes": json.dumps(notes, sort_keys=True), **layout}


def compute_trained_source():
    lm, directory = load_model("chatty"), Path(TEMPORARY_DIRECTORY.name, "sources")
    (source,) = mti.persistence.train(
        lm, persistence_fixtures.SETUP, checkpoints=directory, **persistence_fixtures.RECIPE
    )
    (checkpoint,) = directory.iterdir()
    return {"losses": np.ravel(source.losses).tolist(), "directory": checkpoint.name[:-12]}


CASES = {name.removeprefix("compute_"): case for name, case in globals().items() if name[:8] == "compute_"}


@pytest.mark.parametrize("name", CASES)
def test_output_equals_the_first_release(name):
    expected, actual = json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text()), CASES[name]()
    if "directory" in expected:  # its last 12 characters hash the library's source
        expected["directory"] = expected["directory"][:-12]
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, str):
            assert actual[key] == value, key
        else:
            np.testing.assert_allclose(actual[key], value, rtol=1e-4, atol=1e-4, err_msg=key)


if __name__ == "__main__":
    for case_name in sys.argv[1:]:
        with (GOLDEN_DIRECTORY / f"{case_name}.json").open("x") as file:
            json.dump(CASES[case_name](), file, indent=0)
