import numpy as np
import pytest
import torch
from scipy import special

import mti_jax as mti
from benchmarks import torch_loop
from support import tiny_models, torch_edits

pytestmark = pytest.mark.device

TEXTS = tiny_models.sample_tokens(70, 2, 33, 9)


def test_metrics_follow_their_formulas(lm, oracle):
    tokens, edit = TEXTS[2][:4], torch_edits.edit(torch_edits.build_rotation(60), [0, 1])
    tokens += torch_edits.generate(
        oracle, tokens, torch_edits.skip_edit, 20
    )  # so that the clean top-1 is often right
    cache, logits = torch_loop.prefill(oracle, torch.zeros(1, 0)), []
    for step, token in enumerate(tokens[:-1]):
        if step:
            edit(cache, step)
        logits.append(torch_loop.step(oracle, torch.tensor([token]), cache)[0].numpy())
    p, q = (
        special.softmax(np.float64(x), -1) for x in (torch_edits.compute_logits(oracle, tokens)[:-1], logits)
    )
    targets = (np.arange(23), tokens[1:])
    perplexity, clean_perplexity = (np.exp(-np.log(x[targets]).mean()) for x in (q, p))
    expected = {
        "kl": special.rel_entr(p, q).sum(-1).mean(),
        "perplexity": perplexity,
        "clean_perplexity": clean_perplexity,
        "perplexity_change": perplexity / clean_perplexity - 1,
        "top1_drop": np.mean(p.argmax(-1) == targets[1]) - np.mean(q.argmax(-1) == targets[1]),
        "top1_agreement": np.mean(p.argmax(-1) == q.argmax(-1)),
        "probability_shift": np.mean(p[targets] - q[targets]),
        "entropy": special.entr(q).sum(-1).mean(),
        "entropy_change": (special.entr(q) - special.entr(p)).sum(-1).mean(),
    }
    assert all(expected.values())
    metrics = mti.score(lm, tokens, mti.Attack(mti.Rotation(60), layers=[0, 1])).metrics.iloc[0]
    assert metrics[list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)


def test_realized_norms_follow_their_formulas(lm):
    attack = mti.Attack(mti.Rotation(60), layers=[1], positions=mti.Last(2), mode="once")
    scores = mti.score(lm, TEXTS[3], attack, trace=True)
    metrics = scores.metrics.iloc[0]
    assert metrics.hits == len(scores.trace) == 2 * 7
    assert metrics.relative_norm == pytest.approx(2 * np.sin(np.radians(30)), rel=1e-5)
    assert metrics.norm == pytest.approx(np.sqrt(np.mean(scores.trace.norm**2)), rel=1e-5)


def test_accumulated_noise_grows_as_the_square_root_of_the_firing_count(lm):
    attack = mti.Attack(mti.Gaussian(0.5), layers=[1], positions=mti.Span(0, 16))
    trace = mti.score(lm, [TEXTS[0]] * 4, attack, trace=True).trace.query("step > 60")
    per_hit = trace.total_norm**2 / (trace.step - trace.position)
    assert np.sqrt(per_hit.mean()) == pytest.approx(0.5 * 8**0.5, rel=0.06)


def test_batch_size_changes_nothing(lm):
    attack = mti.Attack(mti.Permutation(0.7), layers=[1])
    batched, single = (mti.score(lm, TEXTS, attack, batch_size=size) for size in (None, 1))
    assert [len(values) for values in batched.kl] == [69, 1, 32, 8]
    np.testing.assert_allclose(np.concatenate(batched.logprobs), np.concatenate(single.logprobs), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_change_means_a_kl_of_exactly_zero(checkpoint, dtype):
    lm = mti.load(checkpoint("llama"), dtype=dtype)
    for attack in (None, [], mti.Attack(mti.Gaussian(0))):
        scores = mti.score(lm, TEXTS[0], attack)
        assert not scores.kl[0].any()
        np.testing.assert_array_equal(scores.logprobs, scores.clean_logprobs)
    late_kl = mti.score(lm, TEXTS[0], mti.Attack(mti.Gaussian(1), schedule=mti.Once(5))).kl[0]
    assert (late_kl > 0).tolist() == [False] * 5 + [True] * 64


@pytest.mark.parametrize("target", ["keys", "values"])
def test_non_finite_rows_have_infinite_kl_from_then_on_and_do_not_affect_other_rows(lm, target):
    noise = mti.Attack(mti.Gaussian(0.3), layers=[0])
    nan_attack = mti.Attack(lambda x, key: x * np.nan, layers=[0], schedule=mti.Once(20), target=target)
    diverged, finite = mti.score(lm, TEXTS, [noise, nan_attack]), mti.score(lm, TEXTS, noise)
    assert diverged.metrics.nonfinite.tolist() == [1, 0, 1, 0]
    assert np.isposinf(diverged.kl[0][20:]).all()
    assert np.isneginf(diverged.logprobs[0][20:]).all()
    for actual, expected in zip(diverged.kl, finite.kl, strict=True):
        np.testing.assert_allclose(actual[:20], expected[:20], atol=1e-5)


def test_a_prompt_and_its_text_are_tokenized_together(lm):
    scores = mti.score(lm, ["e cat", " cat"], prompt=["in th", "in the"])
    assert [lm.tokenizer.convert_ids_to_tokens(tokens) for tokens in scores.tokens] == [
        ["the", *" cat"],
        [*" cat"],
    ]
    full_logprobs = mti.score(lm, "in the cat").logprobs[0]
    np.testing.assert_allclose(scores.logprobs[0], full_logprobs[-5:], atol=1e-4)
    np.testing.assert_allclose(scores.logprobs[1], full_logprobs[-4:], atol=1e-4)


def test_a_reply_is_scored_after_the_chat_template(lm):
    expected = mti.score(lm, "yes", prompt="[user]hi[bot]").logprobs
    np.testing.assert_allclose(mti.score(lm, "yes", prompt="hi", chat=True).logprobs, expected, atol=1e-6)


def test_a_conversation_is_scored_without_a_prompt_for_another_turn(lm):
    (tokens,) = mti.score(lm, [{"role": "user", "content": "a"}, {"role": "bot", "content": "b"}]).tokens
    assert lm.tokenizer.decode(tokens) == "[user]a[bot]b"
