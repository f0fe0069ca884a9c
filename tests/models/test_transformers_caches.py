"""Caches converted from and to transformers. The oracle is transformers' own pass over the whole row."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import Fp8QuantizedLayer

import mti_jax as mti
from mti_jax.core.padding import pad_sequences
from support import tiny_models

ROWS = tiny_models.sample_tokens(14, 9)  # both pass the tiny models' windows
NEXT_TOKENS = [11, 12]


def mark_extended(*values):
    return [pytest.param(value, marks=[pytest.mark.slow, pytest.mark.extended]) for value in values]


RECURRENT = next(iter(tiny_models.tiny_recurrent.CONFIGS))
FAMILIES = ["qwen2", *mark_extended(*(name for name in tiny_models.CONFIGS if name != "qwen2"))]
LAYOUTS = ["qwen2", *mark_extended("deepseek-v3", "gpt_oss", "gpt_neox", "llama3")]


@pytest.fixture(scope="module")
def load_pair(checkpoint):
    return functools.cache(
        lambda name: (mti.load(checkpoint(name)), tiny_models.build_model(name).requires_grad_(False))
    )


def pad_batch(side):
    ids = torch.tensor(pad_sequences([row[:: 1 if side == "right" else -1] for row in ROWS], 14)).long()
    ids = ids if side == "right" else ids.flip(1)
    return ids, (ids > 0).long()


def fill_cache(model, side, skips_padding=True, cache=None):
    ids, mask = pad_batch(side)
    positions = (mask.cumsum(1) - 1).clamp(min=0) if skips_padding else None
    cache = DynamicCache(config=model.config) if cache is None else cache
    model(ids, attention_mask=mask, position_ids=positions, cache=cache)
    return cache


def compute_expected_logits(model, rows):
    pairs = zip(rows, NEXT_TOKENS, strict=True)
    return np.stack([model(torch.tensor([[*row, token]])).logits[0, -1].float() for row, token in pairs])


def assert_continues(lm, model, cache, rows=ROWS):
    assert cache.length.tolist() == list(map(len, rows))
    logits, _ = mti.step(lm, NEXT_TOKENS, cache)
    np.testing.assert_allclose(logits, compute_expected_logits(model, rows), atol=2e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_we_continue_from_their_cache(load_pair, name):
    lm, model = load_pair(name)
    assert_continues(lm, model, mti.Cache.from_transformers(lm, fill_cache(model, "left"), ROWS))


@pytest.mark.parametrize("name", FAMILIES)
def test_they_continue_from_our_cache(load_pair, name):
    lm, model = load_pair(name)
    cache = mti.prefill(lm, pad_sequences(ROWS, 16), [14, 9], capacity=64).to_transformers()
    mask = torch.nn.functional.pad(pad_batch("left")[1], (0, 1), value=1)
    arguments = {"attention_mask": mask, "position_ids": torch.tensor([[14], [9]]), "cache": cache}
    logits = model(torch.tensor(NEXT_TOKENS)[:, None], **arguments).logits[:, -1]
    np.testing.assert_allclose(logits, compute_expected_logits(model, ROWS), atol=2e-4)
    assert cache.get_seq_length() == 15


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(("side", "skips_padding"), [("left", True), ("left", False), ("right", False)])
def test_padding_and_positions_are_found_with_and_without_a_mask(
    load_pair, name, is_static, side, skips_padding
):
    lm, model = load_pair(name)
    torch_cache = fill_cache(model, side, skips_padding, StaticCache(model.config, 20) if is_static else None)
    for arguments in [(ROWS,), pad_batch(side), (ROWS, pad_batch(side)[1])]:
        assert_continues(lm, model, mti.Cache.from_transformers(lm, torch_cache, *arguments))


@pytest.mark.parametrize("name", ["qwen2", *mark_extended(RECURRENT, "gpt2")])
def test_the_last_token_of_generate_is_read(load_pair, name):
    lm, model = load_pair(name)
    (ids, mask), torch_cache = pad_batch("left"), DynamicCache(config=model.config)
    sequences = model.generate(
        ids, attention_mask=mask, cache=torch_cache, min_new_tokens=2, max_new_tokens=2
    )
    rows = [row + new for row, new in zip(ROWS, sequences[:, 14:].tolist(), strict=True)]
    for arguments in [(sequences, mask), (rows,)]:
        assert_continues(lm, model, mti.Cache.from_transformers(lm, torch_cache, *arguments), rows)


def test_dropped_entries_and_attention_weights_equal_those_of_a_prefill(load_pair):
    lm, model = load_pair("qwen2")
    torch_cache = fill_cache(model, "left")
    assert torch_cache.layers[1].keys.shape[2] == 4
    actual = mti.Cache.from_transformers(lm, torch_cache, ROWS)
    expected = mti.prefill(lm, pad_sequences(ROWS, 16), [14, 9], capacity=64)
    for layer, expected_layer in zip(actual.layers, expected.layers, strict=True):
        for name in ("keys", "values", "attention"):
            np.testing.assert_allclose(getattr(layer, name), getattr(expected_layer, name), atol=1e-4)


def test_changed_entries_survive_a_round_trip_and_share_no_memory(load_pair):
    lm, model = load_pair("qwen2")
    torch_cache = fill_cache(model, "left")
    for layer in torch_cache.layers:
        layer.values[:, :, -1] += 0.05
    expected = [(layer.keys.clone(), layer.values.clone()) for layer in torch_cache.layers]
    ours = mti.Cache.from_transformers(lm, torch_cache, *pad_batch("left"))
    for layer in (*torch_cache.layers, *ours.to_transformers().layers):
        layer.keys.zero_()
    for layer, (keys, values) in zip(ours.to_transformers().layers, expected, strict=True):
        assert torch.equal(layer.keys[0], keys[0])
        assert torch.equal(layer.values[1, :, -4:], values[1, :, -4:])


def test_bfloat16_is_converted_bit_for_bit(load_pair):
    lm, model = load_pair("qwen2")
    torch_cache = fill_cache(model, "left")
    for layer in torch_cache.layers:
        layer.keys, layer.values = layer.keys.bfloat16(), layer.values.bfloat16()
    ours = mti.Cache.from_transformers(lm, torch_cache, ROWS)
    np.testing.assert_array_equal(ours.layers[0].keys[0, :, :14], torch_cache.layers[0].keys[0].float())
    narrowed = replace(ours.layers[0], keys=ours.layers[0].keys.astype("bfloat16"))
    keys = replace(ours, layers=(narrowed,)).to_transformers().layers[0].keys
    assert keys.dtype == torch.bfloat16
    assert torch.equal(keys[0], torch_cache.layers[0].keys[0])


def test_hidden_and_evicted_entries_are_refused_unless_the_window_has_passed_them(load_pair):
    lm, _ = load_pair("qwen2")
    cache = mti.prefill(lm, pad_sequences(ROWS, 16), [14, 9], capacity=64)
    cache.hidden(0, 5, layers=[1]).to_transformers()
    with pytest.raises(mti.MTIError, match="ordinal 5 of row 1 is hidden or evicted in layer 1"):
        cache.hidden(0, 6, layers=[1]).to_transformers()
    layer = cache.layers[0].allocate_head_until()
    layer = replace(layer, head_until=layer.head_until.at[0, 1, 3].set(14))
    with pytest.raises(mti.MTIError, match="ordinal 3 of row 0"):
        replace(cache, layers=(layer,)).to_transformers()


def test_bad_input_is_refused(load_pair):
    lm, model = load_pair("qwen2")
    torch_cache, (ids, mask) = fill_cache(model, "left"), pad_batch("left")
    quantized, truncated = fill_cache(model, "left"), fill_cache(model, "left")
    quantized.layers[0] = Fp8QuantizedLayer()
    truncated.layers[0].crop(-1)
    for arguments, message in [
        ((lm, [], ROWS), "cache is a list"),
        ((lm, DynamicCache(), ROWS), "cache is empty"),
        ((lm, quantized, ROWS), "Fp8QuantizedLayer"),
        ((lm, truncated, ROWS), r"hold \[13, 14\] tokens"),
        ((lm, torch_cache, ROWS[:1]), "for the 1 rows of tokens"),
        ((lm, torch_cache, ids[:, :10]), r"lengths \[10, 10\]"),
        ((lm, torch_cache, "text"), "a list of integers"),
        ((lm, torch_cache, ids + 90, mask), "has the token id"),
        ((lm, torch_cache, ids, mask[:1]), "attention_mask has 1 rows"),
        ((lm, torch_cache, ids.masked_fill(mask == 0, tiny_models.EOS)), "give the batch's attention_mask"),
        ((lm, torch_cache, [ROWS[0], ROWS[1][::-1]]), "don't match tokens"),
        ((load_pair("mistral")[0], torch_cache, ROWS), "layer 0 of cache has the shapes"),
        ((model, torch_cache, ROWS), "mti.load"),
    ]:
        with pytest.raises(mti.MTIError, match=message):
            mti.Cache.from_transformers(*arguments)


@pytest.mark.slow
@pytest.mark.extended
def test_what_padding_has_changed_and_encoder_decoders_are_refused(load_pair):
    for name, side, message in [
        (RECURRENT, "right", "pad the batch on the left"),
        ("gpt2", "left", "position_ids"),
    ]:
        lm, model = load_pair(name)
        with pytest.raises(mti.MTIError, match=message):
            mti.Cache.from_transformers(lm, fill_cache(model, side, skips_padding=False), *pad_batch(side))
    lm = load_pair("t5")[0]
    with pytest.raises(mti.MTIError, match="needs a decoder"):
        mti.Cache.from_transformers(lm, DynamicCache(), ROWS)
    with pytest.raises(mti.MTIError, match="encoder-decoder"):
        mti.prefill(lm, [[0]], capacity=4, source=[[5, 6]]).to_transformers()
