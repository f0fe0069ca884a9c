"""Quantize and Evict."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import mti_jax as mti
from benchmarks import torch_defenses
from support import tiny_models, torch_edits

TEXT = tiny_models.sample_tokens(24)[0]


def advance_one_step(lm, cache, defense, attack=None):
    decoding = mti.begin(lm, cache, attack, defense=defense)
    return mti.advance(lm, [5] * len(cache.length), decoding)[1].cache


@pytest.mark.parametrize(
    ("quantize", "reference_options"),
    [
        (mti.Quantize(3), {"bits": 3}),
        (mti.Quantize(2, group_size=4, window=3), {"bits": 2, "channels": 4, "window": 3}),
        (
            mti.Quantize(2, scales="channel", group_size=5, window=2),
            {"bits": 2, "channels": 1, "tokens": 5, "window": 2},
        ),
        (mti.Quantize(fp8="e4m3"), {"bits": 8, "fp8": torch.float8_e4m3fn}),
        (mti.Quantize(fp8="e5m2", group_size=4), {"bits": 8, "fp8": torch.float8_e5m2, "channels": 4}),
    ],
)
def test_quantize_matches_pytorch(lm, oracle, quantize, reference_options):
    expected, kl = torch_edits.score(
        oracle, TEXT, torch_edits.skip_edit, 13, torch_defenses.Quantize(**reference_options)
    )
    assert kl.mean() > 1e-4
    for role in ("attack", "defense"):
        scores = mti.score(lm, TEXT[13:], prompt=TEXT[:13], **{role: quantize})
        np.testing.assert_allclose(scores.logprobs[0], expected, atol=1e-4)


def test_the_serving_preset_rounds_the_prompt_as_it_is_written(lm, oracle):
    expected, _ = torch_edits.score(oracle, TEXT, torch_edits.skip_edit, 1, torch_defenses.Quantize(3))
    scores = mti.score(lm, TEXT[13:], prompt=TEXT[:13], defense=mti.Quantize.serving(3))
    np.testing.assert_allclose(scores.logprobs[0], expected[12:], atol=1e-4)


def test_rounding_happens_once_and_before_the_attack(lm):
    cache = mti.prefill(lm, [TEXT[:8]], capacity=12)
    small_shift = mti.Attack(lambda vector, key: vector + 1e-3 * jnp.arange(8), schedule=mti.Once(0))
    decoding = mti.begin(lm, cache, small_shift, defense=mti.Quantize(2))
    for token in TEXT[8:11]:
        _, decoding = mti.advance(lm, [token], decoding)
    rounded = advance_one_step(lm, cache, mti.Quantize(2))
    change = (decoding.cache.layers[1].keys - rounded.layers[1].keys)[0, :, :8]
    np.testing.assert_allclose(change, np.broadcast_to(1e-3 * np.arange(8), change.shape), atol=1e-6)


def test_a_hidden_entry_does_not_affect_its_groups_scale(lm):
    cache = mti.prefill(lm, [TEXT[:8]], capacity=12)
    corrupted = mti.corrupt(
        lm, cache, mti.Attack(lambda vector, key: vector * jnp.nan, positions=mti.Span(2, 3))
    )
    defense = mti.Quantize(3, scales="channel", group_size=4)
    expected, actual = (
        advance_one_step(lm, source_cache.hidden(2, 3), defense).layers[2].keys
        for source_cache in (cache, corrupted)
    )
    np.testing.assert_array_equal(np.delete(expected, 2, axis=2), np.delete(actual, 2, axis=2))


def test_a_group_size_that_does_not_divide_a_head_is_refused(lm):
    with pytest.raises(mti.MTIError, match="group_size=3 doesn't divide"):
        mti.score(lm, TEXT, defense=mti.Quantize(group_size=3))


def test_first_tokens_and_a_window_match_pytorch(lm, oracle):
    expected, kl = torch_edits.score(
        oracle, TEXT, torch_edits.skip_edit, 12, torch_defenses.Evict(7, first=2)
    )
    assert kl.mean() > 0.01
    scores = mti.score(lm, TEXT[12:], prompt=TEXT[:12], defense=mti.Evict(budget=7, first=2))
    np.testing.assert_allclose(scores.logprobs[0], expected, atol=1e-4)


@pytest.mark.parametrize("score", ["attention", lambda entry: -jnp.linalg.norm(entry.keys)])
def test_ranked_eviction_keeps_the_first_the_newest_and_the_best(lm, score):
    cache = mti.prefill(lm, [TEXT[:14], TEXT[10:]], [14, 5], capacity=20)
    decoding = mti.begin(lm, cache, defense=mti.Evict(8, score, first=1, recent=2))
    kept, attention = [list(range(length)) for length in (14, 5)], 0
    for token in TEXT[14:20]:
        layer = decoding.cache.layers[1]
        attention = attention + np.asarray(layer.attention)
        scores = attention if score == "attention" else -np.linalg.norm(layer.keys, axis=(1, 3))
        _, decoding = mti.advance(lm, [token] * 2, decoding)
        for row, previous in enumerate(kept):
            best = sorted(previous[1:-2], key=scores[row].__getitem__)[-4:]
            kept[row] = [previous[0], *sorted(best), *previous[-2:], previous[-1] + 1]
            assert np.flatnonzero(decoding.cache.layers[1].attention[row]).tolist() == kept[row]


# Three layers of two heads of eight channels, keys and values, for 23 tokens.
@pytest.mark.parametrize(
    ("defense", "bytes_per_head"),
    [
        (None, 2 * 23 * 32),
        (mti.Quantize(4), 2 * 23 * (4 + 8)),
        (mti.Quantize(fp8="e4m3", group_size=4, window=3), 2 * (20 * (8 + 2 * 4) + 3 * 32)),
        (mti.Quantize(2, scales="channel", group_size=10, target="keys"), 20 * 2 + 2 * 8 * 8 + (3 + 23) * 32),
        (mti.Evict(10), 2 * 10 * 32),
        ([mti.Evict(10), mti.Quantize(4, window=2)], 2 * (8 * 12 + 2 * 32)),
        (mti.Evict(8, layers=[0]), 2 * 18 * 32),
    ],
)
def test_cache_bytes(lm, defense, bytes_per_head):
    assert mti.score(lm, TEXT, defense=defense).metrics["cache_bytes"][0] == pytest.approx(6 * bytes_per_head)


def test_a_sweep_reports_cache_bytes_with_mean_and_tail_kl(lm):
    text = tiny_models.sample_tokens(202)[0]
    results = mti.sweep(lm, text, mti.Quantize(), over={"bits": [2, 8], "group_size": [4, 8]}).squeeze()
    assert (results["cache_bytes"] / (12 * 201)).values.tolist() == [[18, 10], [24, 16]]
    kl = mti.score(lm, text, mti.Quantize(2, group_size=4)).kl[0]
    np.testing.assert_allclose(results["kl_p99"][0, 0], np.sort(kl)[-3], rtol=1e-4)
    assert (results["kl"][0] > 100 * results["kl"][1]).all()
