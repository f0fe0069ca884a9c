"""Encoders: their heads, and attacks within their single pass."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import mti_jax as mti
from benchmarks import torch_encoders
from mti_jax.verification.text_models import verify
from support import tiny_models, torch_edits

TEXTS = tiny_models.sample_tokens(14, 5, 9, 12)


@pytest.fixture(scope="module")
def encoder(checkpoint):
    return mti.load(checkpoint("bert-classes"))


@pytest.fixture(scope="module")
def reference(checkpoint):
    return torch_encoders.load(checkpoint("bert-classes"), "SequenceClassification", "eager")


def compute_reference_logprobs(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


@pytest.mark.default_xla
@pytest.mark.parametrize("name", tiny_models.ENCODER_CONFIGS)
def test_every_family_and_head_matches_transformers(checkpoint, name):
    checks = verify(mti.load(checkpoint(name)), tokens=40, tolerance=1e-4)
    assert len(checks) >= 2
    assert [check for check in checks if not check.passed] == []


def test_verify_detects_a_wrong_head(checkpoint):
    lm = mti.load(checkpoint("bert-span"))
    lm.model.head.span.bias[...] += 0.01
    assert {check.check for check in verify(lm, tokens=40) if not check.passed} == {
        "span",
        "span, ragged batch",
    }


def test_attacks_match_hooks_on_the_projections(encoder, reference):
    def zero_selected(vectors):
        vectors[:, [0, 2], -3:] = 0
        return vectors

    attack = [
        mti.Attack(mti.Rotation(60), layers=[0, 2], target="both"),
        mti.Attack(mti.Zeroing(1), layers=[1], heads=[0, 2], positions=mti.Last(3), target="values"),
    ]
    result = mti.classify(encoder, TEXTS, attack)
    np.testing.assert_allclose(
        result.clean_logprobs, [compute_reference_logprobs(reference, text) for text in TEXTS], atol=1e-5
    )
    with ExitStack() as hooks:
        for layer in (0, 2):
            hooks.enter_context(
                torch_encoders.hook_projections(
                    reference, layer, torch_edits.build_rotation(60), ("keys", "values")
                )
            )
        hooks.enter_context(torch_encoders.hook_projections(reference, 1, zero_selected, ("values",)))
        expected = np.array([compute_reference_logprobs(reference, text) for text in TEXTS])
        means = [reference.bert(torch.tensor([text])).last_hidden_state[0].mean(0) for text in TEXTS]
    assert np.abs(expected - result.clean_logprobs).max() > 0.05
    np.testing.assert_allclose(result.logprobs, expected, atol=1e-5)
    np.testing.assert_allclose(mti.embed(encoder, TEXTS, attack), means, atol=1e-5)
    assert result.predictions == [f"LABEL_{index}" for index in expected.argmax(1)]


def test_pairs_get_their_token_types(encoder, reference):
    expected = reference(**encoder.tokenizer("the cat", "a dog sat", return_tensors="pt")).logits.log_softmax(
        -1
    )
    np.testing.assert_allclose(
        mti.classify(encoder, "the cat", pairs="a dog sat").logprobs, expected, atol=1e-5
    )


def test_noise_ignores_batching_and_none_changes_nothing(encoder):
    noise, zero_noise = (mti.Attack(mti.Gaussian(sigma), layers=[1]) for sigma in (2, 0))
    batched, rebatched = (mti.classify(encoder, TEXTS, noise, batch_size=size).logprobs for size in (None, 3))
    np.testing.assert_allclose(batched, rebatched, atol=1e-5)
    assert np.abs(batched - mti.classify(encoder, TEXTS, noise, seed=1).logprobs).max() > 1e-3
    unchanged = mti.classify(encoder, TEXTS, zero_noise)
    np.testing.assert_array_equal(unchanged.logprobs, unchanged.clean_logprobs)


def test_a_schedule_can_count_examples(encoder):
    attack = mti.Attack(mti.Gaussian(2), layers=[1], schedule=mti.Every(2, start=1), clock="examples")
    result = mti.classify(encoder, TEXTS, attack)
    assert (result.logprobs != result.clean_logprobs).any(1).tolist() == [False, True, False, True]


def test_the_optimized_attack_outperforms_noise_of_the_same_norm(encoder):
    def compute_kl(corruption):
        result = mti.classify(encoder, TEXTS, mti.Attack(corruption, layers=[1]))
        return (np.exp(result.clean_logprobs) * (result.clean_logprobs - result.logprobs)).sum(1)

    assert (
        compute_kl(mti.Optimized(mti.OutputDivergence(), 0.5, steps=5))
        > 10 * compute_kl(mti.Gaussian(0.5 / 8**0.5))
    ).all()


def test_corrupted_weights_match_pytorch_and_leave_the_model_unchanged(checkpoint, encoder):
    reference = torch_encoders.load(checkpoint("bert-classes"), "SequenceClassification", "eager")
    before = mti.classify(encoder, TEXTS).logprobs
    for module in reference.bert.encoder.layer[1].modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(torch_edits.build_rotation(40)(module.weight))
    rotated_model = mti.WeightAttack(mti.Rotation(40), layers=[1]).applied(encoder)
    expected = [compute_reference_logprobs(reference, text) for text in TEXTS]
    np.testing.assert_allclose(mti.classify(rotated_model, TEXTS).logprobs, expected, atol=1e-5)
    np.testing.assert_array_equal(mti.classify(encoder, TEXTS).logprobs, before)


def test_old_names_for_norms_load(copy_checkpoint, encoder):
    directory = copy_checkpoint("bert-classes")
    tensors = load_file(directory / "model.safetensors")
    legacy_tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
    save_file(legacy_tensors, directory / "model.safetensors")
    np.testing.assert_array_equal(mti.embed(mti.load(directory), TEXTS), mti.embed(encoder, TEXTS))


@pytest.mark.parametrize("change", [{"position_embedding_type": "relative_key"}, {"is_decoder": True}])
def test_unimplemented_config_is_refused(copy_checkpoint, change):
    config = copy_checkpoint("bert-classes") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(mti.MTIError, match=f"{next(iter(change))}.*not implemented"):
        mti.load(config.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": mti.Every(5)}, 'one step.*clock="examples"'),
        ({"schedule": mti.Once(4), "clock": "examples"}, "never fires.*examples 0 to 3"),
        ({"positions": mti.MostAttended(2)}, "MostAttended.*is an encoder"),
        ({"positions": mti.Span(14, 20)}, "never read"),
        ({"during_prompt": True}, "during_prompt"),
        ({"cache": "cross"}, "needs an encoder-decoder"),
    ],
)
def test_inapplicable_attacks_are_refused(encoder, options, message):
    with pytest.raises(mti.MTIError, match=message):
        mti.classify(encoder, TEXTS, mti.Attack(mti.Gaussian(1), **options))


def test_calls_that_need_another_kind_of_model_are_refused(checkpoint, encoder, lm):
    invalid_calls = {
        "generate needs a decoder": lambda: mti.generate(encoder, "a"),
        "scoring needs a decoder": lambda: mti.score(encoder, "a b"),
        "a cache needs a decoder": lambda: mti.prefill(encoder, [[3]], capacity=4),
        "embed needs an encoder": lambda: mti.embed(lm, "a"),
        "Checksum acts on a cache": lambda: mti.classify(encoder, "a", defense=mti.Checksum()),
        "no trained head": lambda: mti.classify(mti.load(checkpoint("roberta-masked")), "a"),
        "context is 96": lambda: mti.classify(encoder, "a" * 95),
        "changes the model": lambda: mti.generate(lm, "a", mti.WeightAttack(mti.Gaussian(1))),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(mti.MTIError, match=message):
            call()
