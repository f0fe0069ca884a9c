"""The optimized attack through a defense."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mti_jax as mti
from support import tiny_models

PROMPTS = np.array(tiny_models.sample_tokens(8, 8, 8))
TOKEN, TARGET = PROMPTS[:, -1], (40, 41, 42)
LEARNING_RATE = 1e-2


@pytest.fixture(scope="module")
def cache(lm):
    return mti.prefill(lm, PROMPTS[:, :-1], capacity=8)


def extract_search_gradient(lm, cache, target, defense, **options):
    """One small step of plain gradient ascent exposes the gradient that the search uses."""
    search = mti.Optimized(mti.TargetText(target), 10, steps=1, optimizer=optax.sgd(LEARNING_RATE), **options)
    decoding = mti.begin(lm, cache, mti.Attack(search, layers=[1]), defense=defense)
    keys = mti.advance(lm, TOKEN, decoding)[1].cache.layers[1].keys
    return (keys[:, :, :7] - cache.layers[1].keys[:, :, :7]) / LEARNING_RATE


def compute_true_gradient(lm, cache, target, defense, seed=0):
    def compute_logprob(keys):
        edited_cache = cache.replace(
            layers=(cache.layers[0], cache.layers[1].replace(keys=keys), cache.layers[2])
        )
        decoding = mti.begin(lm, edited_cache.grow_capacity(12), defense=defense, seed=seed)
        token = TOKEN
        total = 0
        for target_id in target:
            logits, decoding = mti.advance(lm, token, decoding)
            total = total + jax.nn.log_softmax(logits)[:, target_id].sum()
            token = np.full_like(TOKEN, target_id)
        return total / len(target)

    return jax.grad(compute_logprob)(cache.layers[1].keys)[:, :, :7]


@pytest.mark.parametrize("target", [TARGET[:1], TARGET])
def test_the_search_differentiates_through_the_defense_only_if_adaptive(lm, cache, target):
    defense = [mti.Evict(6, first=1), mti.AttentionSmoothing(0.6)]
    defended, undefended = (compute_true_gradient(lm, cache, target, variant) for variant in (defense, None))
    assert np.abs(defended - undefended).max() > 0.05
    np.testing.assert_allclose(extract_search_gradient(lm, cache, target, defense), defended, atol=1e-3)
    np.testing.assert_allclose(
        extract_search_gradient(lm, cache, target, defense, adaptive=False), undefended, atol=1e-3
    )


def test_the_search_averages_over_samples_and_never_uses_the_actual_one(lm, cache):
    defense, target = mti.DropoutMask(0.5, layers=[1]), TARGET[:1]
    seed_gradients = jax.jit(jax.vmap(lambda seed: compute_true_gradient(lm, cache, target, defense, seed)))(
        jnp.arange(1024)
    )
    actual = extract_search_gradient(lm, cache, target, defense, draws=1024)
    # A row keeps its initial point if other samples score the step lower.
    is_updated = np.asarray(actual).any((1, 2, 3))
    assert is_updated.any()
    standard_error = 2**0.5 * seed_gradients.std(0) / 32
    assert (np.abs(actual - seed_gradients.mean(0)) < 5 * standard_error + 1e-3)[is_updated].all()
    assert np.abs(seed_gradients[0] - seed_gradients.mean(0))[is_updated].max() > 10 * standard_error.max()

    single_sample_gradient = extract_search_gradient(lm, cache, target, defense, draws=1)
    assert (np.asarray(single_sample_gradient).any((1, 3)) & ~np.asarray(seed_gradients[0]).any((1, 3))).any()


def test_divergences_use_the_defended_attention(lm):
    def compute_kl(adaptive):
        search = mti.Optimized(mti.AttentionDivergence(), 1, steps=5, adaptive=adaptive)
        attack = mti.Attack(search, layers=[1], schedule=mti.Once(0))
        return mti.score(lm, [[5]] * 3, attack, prompt=PROMPTS, defense=mti.DropoutMask(0)).kl

    np.testing.assert_allclose(compute_kl(True), compute_kl(False), atol=1e-4)


@pytest.mark.parametrize("defense", [mti.Checksum(), mti.Recompute(1)], ids=repr)
@pytest.mark.slow
def test_a_zero_gradient_is_reported(lm, defense):
    attack = mti.Attack(mti.Optimized(mti.TargetToken(40), 2), layers=[1], schedule=mti.Once(1))
    with pytest.warns(mti.ZeroGradientWarning, match="zero in 3 of"):
        scores = mti.score(lm, PROMPTS, attack, defense=defense)
    assert scores.metrics["zero_gradients"].tolist() == [1, 1, 1]
    with pytest.warns(mti.ZeroGradientWarning, match="zero in 3 of"):
        mti.generate(lm, PROMPTS, attack, defense=defense, max_new_tokens=3, eos_ids=[])


def test_a_working_search_does_not_warn_and_looks_past_the_last_slot(lm):
    attack = mti.Attack(mti.Optimized(mti.TargetText(TARGET), 1, steps=3), layers=[1])
    prompts = tiny_models.sample_tokens(14, 14)  # with three new tokens, these fill a padded length
    with warnings.catch_warnings():
        warnings.simplefilter("error", mti.ZeroGradientWarning)
        undefended, defended = (
            mti.score(lm, [TARGET] * 2, attack, prompt=prompts, defense=variant)
            for variant in (None, mti.AttentionSmoothing(0))
        )
    np.testing.assert_allclose(defended.logprobs, undefended.logprobs, atol=1e-3)


def test_the_budget_counts_from_the_rounded_or_rebuilt_entry(lm):
    attack = mti.Attack(mti.Optimized(mti.TargetToken(40), 0.1, steps=2, adaptive=False), layers=[1, 2])
    trace = mti.score(lm, PROMPTS, attack, defense=[mti.Quantize(2), mti.Recompute(3)], trace=True).trace
    assert 0.09 < trace.total_norm.median() <= trace.total_norm.max() <= 0.1


def test_leaving_the_exact_window_does_not_reset_the_budget(lm, cache):
    attack = mti.Attack(mti.Optimized(mti.TargetToken(40), 0.5, steps=2, adaptive=False), layers=[0])
    decoding = mti.begin(lm, cache.grow_capacity(16), attack, defense=mti.Quantize(16, window=7))
    for _ in range(8):
        _, decoding = mti.advance(lm, TOKEN, decoding)
    change = decoding.cache.layers[0].keys[:, :, :7] - cache.layers[0].keys[:, :, :7]
    assert np.linalg.norm(change, axis=-1).max() == pytest.approx(0.5, abs=1e-3)
