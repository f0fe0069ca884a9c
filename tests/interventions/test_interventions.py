"""The shared protocol, and the equality of the two orders of evaluation."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import mti_jax as mti
from mti_models.cache.indexing import scatter_vectors
from support import tiny_models, torch_edits

pytestmark = pytest.mark.device

TEXTS = tiny_models.sample_tokens(14, 9, 12)
STEP_BY_STEP = mti.Intervention()  # does nothing, and doesn't declare itself local


class Local(mti.Intervention):
    @property
    def local(self):
        return True


class RestoreKeys(Local):
    """Keeps a trusted copy of the keys."""

    def init(self, layer, recording):
        return layer.keys

    def observe(self, state, entries, site):
        return scatter_vectors(state, site.feed.slots, entries.keys)

    def edit(self, state, layer, site):
        return state, replace(layer, keys=state), None


class SlidingWindow(Local):
    """Reads the newest `keep` entries only."""

    keep: int = mti.number(low=1)

    def read(self, state, read, site):
        age = site.feed.ordinals[:, :, None] - jnp.arange(read.mask.shape[-1])[None, None]
        return state, read._replace(mask=read.mask & (age < self.keep))


class UniformAttention(Local):
    def reweigh(self, state, weights, read, site):
        return state, (weights > 0) / (weights > 0).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "attack",
    [
        mti.Attack(mti.Gaussian(0.5), layers=[1], positions=mti.Last(4)),
        mti.Attack(
            mti.Gaussian(0.5, relative=True), target="both", positions=mti.MostAttended(2), mode="once"
        ),
        [
            mti.Attack(mti.Permutation(), layers=[0, 2], positions=mti.Random(3), mode="transient"),
            mti.Attack(mti.Zeroing(0.2), layers=[2], schedule=mti.Every(2), during_prompt=True),
        ],
    ],
)
def test_layer_by_layer_equals_the_step_loop(lm, attack):
    layer_major, step_major = (
        mti.score(lm, TEXTS, attack, defense=defense, prompt=[5, 6, 7], trace=True)
        for defense in (None, STEP_BY_STEP)
    )
    assert np.concatenate(layer_major.kl).mean() > 0.01
    np.testing.assert_allclose(
        np.concatenate(layer_major.logprobs), np.concatenate(step_major.logprobs), atol=1e-4
    )
    pd.testing.assert_frame_equal(layer_major.trace, step_major.trace, atol=1e-4)
    pd.testing.assert_frame_equal(layer_major.metrics, step_major.metrics, rtol=1e-3, atol=1e-5)


def test_a_stateful_defense_runs_after_the_attack_and_before_the_read(lm):
    attack = mti.Attack(mti.Gaussian(2.0), layers=[1])
    assert np.concatenate(mti.score(lm, TEXTS, attack, defense=RestoreKeys()).kl).max() < 1e-5
    assert np.concatenate(mti.score(lm, TEXTS, attack, defense=RestoreKeys(layers=[2])).kl).max() > 0.1
    assert mti.generate(lm, TEXTS, attack, defense=RestoreKeys()).tokens == mti.generate(lm, TEXTS).tokens


def test_a_defense_alone_is_measured_against_the_clean_run_and_can_be_swept(lm, oracle):
    results = mti.sweep(lm, TEXTS[0], None, defense=SlidingWindow(1), over={"defense.keep": [3, 20]})
    age = torch.arange(14)[:, None] - torch.arange(14)
    mask = torch.where((age >= 0) & (age < 3), 0.0, -torch.inf)[None, None]
    clean, windowed = (
        torch.tensor(
            torch_edits.compute_logits(oracle, TEXTS[0], attention_mask=attention_mask)[:-1]
        ).log_softmax(-1)
        for attention_mask in (None, mask)
    )
    expected = (clean.exp() * (clean - windowed)).sum(-1).mean()
    np.testing.assert_allclose(results["kl"].values.ravel(), [expected, 0], atol=1e-5)


def test_uniform_weights_equal_a_model_without_keys(lm, checkpoint):
    from benchmarks import torch_loop

    keyless = torch_loop.load(checkpoint("llama"))
    keyless.model.layers[1].self_attn.k_proj.weight.zero_()
    expected, _ = torch_edits.score(keyless, TEXTS[0], torch_edits.skip_edit)
    np.testing.assert_allclose(
        mti.score(lm, TEXTS[0], defense=UniformAttention(layers=[1])).logprobs[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("defense", [SlidingWindow(2), UniformAttention()])
def test_hooks_do_not_affect_the_prompt_even_when_it_is_stepped(lm, defense):
    prompt, text = TEXTS[0][:6], TEXTS[0][6:]
    expected = mti.score(lm, text, prompt=prompt, defense=defense).kl[0]
    zero_noise = mti.Attack(mti.Gaussian(0), during_prompt=True)
    np.testing.assert_allclose(
        mti.score(lm, text, zero_noise, prompt=prompt, defense=defense).kl[0], expected, atol=1e-5
    )
    np.testing.assert_allclose(
        mti.score_tokens(lm, TEXTS[:1], prompt_lengths=6, defense=defense).kl[0, 5:], expected, atol=1e-5
    )
