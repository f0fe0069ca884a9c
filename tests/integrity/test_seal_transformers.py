"""Faults in transformers caches, and the growth of their seals."""

import subprocess
import sys
from itertools import product

import pytest
import torch
from transformers import DynamicCache

import mti_jax as mti
from benchmarks.torch_loop import build_cache_argument
from examples import seal_transformers_cache
from mti_jax.integrity.digests import RowHash
from support import tiny_models
from support.sealed_caches import (
    KEY,
    MODEL_ID,
    WINDOW,
    append_columns,
    build_cache,
    build_tokens,
    flip_bit,
    seal,
    verify,
)

TOKENS = build_tokens(40, 37)


def list_failures(cache, manifest, tokens=TOKENS):
    return [failure[:5] for failure in verify(cache, manifest, tokens)]


@pytest.fixture
def cache():
    return build_cache(40)


@pytest.fixture
def manifest(cache):
    return seal(cache, TOKENS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_flipped_bit_in_any_column_fails_its_block_alone(is_static, dtype):
    cache = build_cache(40, is_static, dtype=dtype)
    manifest = seal(cache, TOKENS)
    assert verify(cache, manifest, TOKENS) == []
    for row, layer, name in product(range(2), (1, 2), ("keys", "values")):
        tensor, length = getattr(cache.layers[layer], name), len(TOKENS[row])
        for column in range(column_count := min(tensor.shape[2], 40)):
            position = length - column_count + column
            start = position if layer == 2 else max(position // 16 * 16, length - 40)
            stop = position + 1 if layer == 2 else min(position // 16 * 16 + 16, length)
            flip_bit(tensor, index := (row, column % 2, column, column % 3))
            assert list_failures(cache, manifest) == [(layer, row, start, stop, "changed")]
            flip_bit(tensor, index)


@pytest.mark.parametrize(("sealed_bits", "other_bits"), [(0, -(2**31)), (0x7FC00001, 0x7FC00002)])
def test_negative_zero_and_nan_payloads_are_compared_by_bits(cache, sealed_bits, other_bits):
    bits = cache.layers[0].keys.view(torch.int32)
    bits[0, 0, 0, 0] = sealed_bits
    manifest = seal(cache, TOKENS)
    assert verify(cache, manifest, TOKENS) == []
    bits[0, 0, 0, 0] = other_bits
    assert list_failures(cache, manifest) == [(0, 0, 0, 16, "changed")]


def test_swapped_and_zeroed_blocks_fail(cache, manifest):
    for tensor in (cache.layers[0].keys, cache.layers[0].values):
        tensor[0, :, :32] = tensor[0, :, :32].roll(16, 1)
    cache.layers[2].values[0] = 0
    assert list_failures(cache, manifest) == [
        (0, 0, 0, 16, "changed"),
        (0, 0, 16, 32, "changed"),
        (2, 0, 34, 40, "changed"),
    ]


@pytest.mark.parametrize(
    "edit_tensor",
    [
        lambda tensor: tensor.view(torch.int32),
        lambda tensor: tensor.reshape(2, 1, 40, -1),
        lambda tensor: tensor.flip(1),
        lambda tensor: tensor[:, :, :-1],
        lambda tensor: torch.cat([tensor, tensor[:, :, :1]], 2),
    ],
)
@pytest.mark.parametrize("name", ["keys", "values"])
def test_another_dtype_or_layout_fails_its_layer(cache, manifest, name, edit_tensor):
    setattr(cache.layers[1], name, edit_tensor(getattr(cache.layers[1], name)))
    assert {failure[:2] for failure in verify(cache, manifest, TOKENS)} == {(1, 0), (1, 1)}


def test_strides_are_not_part_of_the_layout(cache, manifest):
    cache.layers[0].keys = cache.layers[0].keys.mT.contiguous().mT
    assert verify(cache, manifest, TOKENS) == []


def test_a_block_binds_the_model_and_all_tokens_before_it(cache, manifest):
    tokens = build_tokens(40, 37)
    tokens[1][20] += 1
    expected = [(1, start, stop) for start, stop in [(16, 32), (32, 37)] * 2 + [(31, 32), (32, 37)]]
    assert [failure[1:4] for failure in verify(cache, manifest, tokens)] == expected
    assert len(mti.verify_cache(cache, manifest, KEY, tokens=TOKENS, model_id="other")) == 7 + 10


@pytest.mark.parametrize(
    ("tokens", "rows"),
    [
        (build_tokens(39, 37), {0}),
        (build_tokens(40, 38), {1}),
        (build_tokens(40), {1}),
        (build_tokens(40, 37, 0), {2}),
        (TOKENS[::-1], {0, 1}),
        ([], {0, 1}),
    ],
)
def test_other_token_counts_fail_their_rows(cache, manifest, tokens, rows):
    assert {failure.row for failure in verify(cache, manifest, tokens)} == rows


def test_a_shorter_cache_fails_even_with_its_own_tokens(manifest):
    expected = [(0, 0, 32, 40, "missing"), (1, 0, 32, 40, "missing")]
    assert list_failures(build_cache(32), manifest)[:2] == expected
    assert list_failures(build_cache(32), manifest, build_tokens(32, 29))[:2] == expected
    assert {failure.reason for failure in verify(DynamicCache(), manifest, TOKENS)} == {"missing"}


@pytest.mark.parametrize(
    ("edit_cache", "layers", "rows", "reason"),
    [
        (lambda cache: cache.layers.pop(), {2}, {0, 1}, "missing"),
        (lambda cache: cache.layers.append(cache.layers[0]), {3}, {0, 1}, "unsealed"),
        (lambda cache: cache.layers.insert(0, cache.layers.pop(1)), {0, 1}, {0, 1}, "changed"),
        (lambda cache: cache.batch_select_indices([0]), {0, 1, 2}, {1}, "missing"),
        (lambda cache: cache.batch_select_indices([0, 1, 1]), {0, 1, 2}, {2}, "unsealed"),
        (lambda cache: cache.batch_select_indices([1, 0]), {0, 1, 2}, {0, 1}, "changed"),
        (lambda cache: setattr(cache.layers[2], "sliding_window", WINDOW - 1), {2}, {0, 1}, "changed"),
        (lambda cache: setattr(cache.layers[2], "cumulative_length", 10**15), {2}, {0, 1}, "unsealed"),
    ],
)
def test_other_rows_layers_and_windows_are_failing_blocks(cache, manifest, edit_cache, layers, rows, reason):
    edit_cache(cache)
    actual = {(failure.layer, failure.row, failure.reason) for failure in verify(cache, manifest, TOKENS)}
    assert actual == set(product(layers, rows, [reason]))


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("length", [41, 43, 60])
def test_a_longer_cache_fails_only_in_its_unsealed_entries(is_static, length):
    cache = build_cache(40, is_static)
    manifest = seal(cache, TOKENS)
    append_columns(cache, 40, length)
    expected = [
        (layer, row, 40 - 3 * row, length - 3 * row, "unsealed") for row in (0, 1) for layer in range(3)
    ]
    for tokens in (TOKENS, build_tokens(length, length - 3)):
        assert list_failures(cache, manifest, tokens) == expected


def test_the_rest_of_a_partly_dropped_block_is_verified(cache, manifest):
    flip_bit(append_columns(cache, 40, 43).layers[2].keys, (0, 0, 0, 0))
    assert (2, 0, 37, 38, "changed") in list_failures(cache, manifest)


def test_dropping_an_entry_inside_the_window_fails(cache, manifest):
    layer = cache.layers[2]
    layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]
    assert list_failures(cache, manifest) == [(2, 0, 34, 35, "missing"), (2, 1, 31, 32, "missing")]
    with pytest.raises(mti.MTIError, match="layer 2 of cache lacks the positions 34 to 34"):
        seal(cache, TOKENS)


@pytest.mark.parametrize(("length", "fill_value"), [(3, 0.0), (3, 1.0), (40, 1.0)])
@pytest.mark.parametrize("padding", [(1, 0), (0, 1)])
def test_an_entry_inserted_into_a_windowed_layer_fails(length, fill_value, padding):
    cache, tokens = build_cache(length), build_tokens(length, length)
    manifest, layer = seal(cache, tokens), cache.layers[2]
    layer.keys, layer.values = (
        torch.nn.functional.pad(tensor, (0, 0, *padding), value=fill_value)
        for tensor in (layer.keys, layer.values)
    )
    assert {failure.layer for failure in verify(cache, manifest, tokens)} == {2}


@pytest.mark.parametrize("is_static", [False, True])
def test_a_grown_seal_equals_a_new_one(is_static):
    cache = build_cache(4, is_static)
    manifest = seal(cache, build_tokens(4, 1), block_size=8)
    for start, stop in [(4, 5), (5, 8), (8, 8), (8, 9), (9, 30), (30, 33)]:
        if start < stop:
            append_columns(cache, start, stop)
        manifest = seal(cache, tokens := build_tokens(stop, stop - 3), previous=manifest)
        assert manifest == seal(cache, tokens, block_size=8)


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "deepseek-v3", "qwen3.5"])
def test_a_seal_grows_with_a_padded_generation(name):
    model, prompts = tiny_models.build_model(name), tiny_models.sample_tokens(19, 14)
    padded = torch.tensor([prompts[0], [0] * 5 + prompts[1]])
    cache, manifest = DynamicCache(config=model.config), None
    for _ in range(2):
        options = {"attention_mask": torch.ones_like(padded), "eos_token_id": None, "max_new_tokens": 3}
        options["attention_mask"][1, :5] = 0
        padded = model.generate(padded, **options, **build_cache_argument(cache))
        tokens = [padded[0, :-1], padded[1, 5:-1]]
        if manifest:
            assert {failure.reason for failure in verify(cache, manifest, tokens)} == {"unsealed"}
        manifest = seal(cache, tokens, previous=manifest)
        assert manifest == seal(cache, tokens)
    if name == "qwen3.5":
        flip_bit(cache.layers[0].recurrent_states[0], (1, 0, 0, 0))
        resealed = seal(cache, tokens, previous=manifest)
        assert verify(cache, resealed, tokens) == [(0, 1, 0, 19, "changed", "state")]


def test_growing_hashes_only_the_last_block_and_new_entries(cache, manifest, monkeypatch):
    spans, hash_arrays = set(), RowHash.hash_arrays
    monkeypatch.setattr(RowHash, "hash_arrays", lambda *args: spans.add(args[4:6]) or hash_arrays(*args))
    seal(append_columns(cache, 40, 41), build_tokens(41, 38), previous=manifest)
    assert spans == {(32, 40), (32, 41), (40, 41), (32, 37), (32, 38), (37, 38)}


def test_growing_never_seals_a_changed_block(cache, manifest):
    tokens = build_tokens(42, 39)
    append_columns(cache, 40, 42)
    flip_bit(cache.layers[0].keys, (0, 0, 3, 0))
    flip_bit(cache.layers[2].keys, (0, 0, 0, 0))
    extended = seal(cache, tokens, previous=manifest)
    assert list_failures(cache, extended, tokens) == [(0, 0, 0, 16, "changed"), (2, 0, 36, 37, "changed")]
    flip_bit(cache.layers[1].keys, (0, 0, 39, 0))
    with pytest.raises(mti.MTIError, match="positions 32 to 39 of row 0 in layer 1 have changed"):
        seal(cache, tokens, previous=manifest)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": "secret"}, "^key is a str; give secret bytes, such as secrets.token_bytes.32.$"),
        ({"key": b""}, "key is empty"),
        ({"cache": ()}, "cache is a tuple"),
        ({"cache": DynamicCache()}, "tokens has 2 rows, but cache has 0"),
        ({"model_id": None}, "model_id=None"),
        ({"tokens": None}, "tokens=None"),
        ({"tokens": ["text", "text"]}, "give a list of integers"),
        ({"tokens": [[2**63]] * 2}, "64-bit"),
        ({"tokens": build_tokens(41, 41)}, "41 ids, but layer 0 of cache holds 40"),
        ({"tokens": build_tokens(39, 36)}, "39 ids, but layer 0 of cache holds 40"),
        ({"block_size": 0}, "block_size=0"),
        ({"block_size": 2.5}, "block_size=2.5"),
        ({"block_size": 8}, "differs from the 16 of previous"),
        ({"key": b"other"}, "previous was edited or sealed with another key"),
        ({"model_id": "other"}, "previous has another model_id"),
        ({"tokens": [[1] * 40] * 2}, "40 tokens don't start"),
        ({"cache": build_cache(39), "tokens": build_tokens(39, 36)}, "40 tokens don't start"),
        ({"cache": build_cache(40, row_count=1), "tokens": TOKENS[:1]}, "previous has 2 rows"),
        ({"cache": DynamicCache([(torch.ones(2, 2, 40, 4),) * 2] * 3)}, r"windows \[0, 0, 0\]"),
    ],
)
def test_sealing_rejects_bad_arguments(cache, manifest, changes, message):
    arguments = {"cache": cache, "key": KEY, "tokens": TOKENS, "model_id": MODEL_ID, "previous": manifest}
    with pytest.raises(mti.MTIError, match=message):
        mti.seal_cache(**arguments | changes)


def test_the_example_generates_the_same_tokens_from_an_intact_and_a_corrupted_file(oracle, tmp_path):
    tokens, question = list(range(3, 23)), [30, 31]
    expected = oracle.generate(torch.tensor([tokens + question]), max_new_tokens=8)[0, 22:].tolist()
    seal_transformers_cache.store_cache(oracle, tokens, KEY, tmp_path)
    for failures in ([], [mti.FailedBlock(2, 0, 16, 20, "changed")]):
        result = seal_transformers_cache.generate_from_storage(oracle, tokens, question, KEY, tmp_path)
        assert result == (expected, failures)
        seal_transformers_cache.flip_stored_bit(tmp_path)


@pytest.mark.slow
def test_a_transformers_cache_needs_no_jax(build_cpu_environment):
    script = (
        "import sys; from support.sealed_caches import *; "
        "cache, tokens = build_cache(9, dtype=torch.bfloat16), build_tokens(9, 9); "
        "assert verify(cache, seal(cache, tokens), tokens) == [] and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=build_cpu_environment(1))
