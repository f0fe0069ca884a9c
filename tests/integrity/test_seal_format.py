"""The manifest: its pinned format, its protection against edits, and its reader."""

import copy
import gzip
import json
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from blake3 import blake3
from transformers import DynamicCache, EncoderDecoderCache, cache_utils

import mti_jax as mti
from mti_jax.integrity import manifest as manifest_module
from mti_models.cache.input_overrides import InputOverrides
from mti_models.cache.layer_cache import LayerCache
from mti_models.config import LayerConfig
from support.sealed_caches import KEY, MODEL_ID, WINDOW, build_cache, build_tensor, build_tokens, seal, verify

GOLDEN_PATH = Path(__file__).with_name("golden_manifest.json")
TOKENS = build_tokens(10, 5)


def build_golden_cache():
    """Return a cache with padding, a window, bfloat16, cross-attention and a recurrent layer."""
    cache, cross, recurrent = build_cache(10), DynamicCache(), cache_utils.LinearAttentionLayer()
    cache.layers[1] = build_cache(10, dtype=torch.bfloat16).layers[1]
    recurrent.update_conv_state(build_tensor(7, 2, 3, 10), conv_kernel_size=4)
    recurrent.update_recurrent_state(build_tensor(8, 2, 2, 3, 3))
    cache.layers.append(recurrent)
    cross.update(build_tensor(9, 2, 2, 5, 4), build_tensor(10, 2, 2, 5, 4), 0)
    return EncoderDecoderCache(cache, cross)


def encode_json(value):
    return json.dumps(value, separators=(",", ":"), sort_keys=True).encode()


def compute_digest(header, data):
    derived_key = blake3(KEY, derive_key_context="mti-cache-seal/1").digest()
    return blake3(data, key=blake3(encode_json(header), key=derived_key).digest()).hexdigest()


def build_reference_row(cache, row, block_size):
    """Implement docs/integrity.md on PyTorch's tensors, without any code of the library."""
    tokens, length = TOKENS[row], len(TOKENS[row])

    def hash_context(count):
        return compute_digest(["tokens", MODEL_ID.encode().hex()], struct.pack(f"<{count}q", *tokens[:count]))

    def hash_tensors(part, index, window, start, stop, **tensors):
        layout = [[name, str(tensor.dtype)[6:], list(tensor.shape)] for name, tensor in tensors.items()]
        data = b"".join(bytes(tensor.flatten().view(torch.uint8).tolist()) for tensor in tensors.values())
        return compute_digest([part, index, window, start, stop, hash_context(max(stop, 0)), layout], data)

    layers = []
    for index, layer in enumerate(cache.self_attention_cache.layers):
        window, is_recurrent = WINDOW * (index == 2), index == 3
        first = 0 if is_recurrent else length - layer.keys.shape[2]
        sealed = {"window": window, "start": first, "entries": [], "state": None, "cross": None}
        starts = [
            start for start in range(first, length) if start == first or window or not start % block_size
        ]
        for start, stop in zip(starts, [*starts[1:], length], strict=True):
            names = () if is_recurrent else ("keys", "values")
            tensors = {name: getattr(layer, name)[row, :, start - first : stop - first] for name in names}
            sealed["entries"].append(hash_tensors("entries", index, window, start, stop, **tensors))
        if is_recurrent:
            tail, state = layer.conv_states[0][row, :, 1:].T, layer.recurrent_states[0][row]
            sealed["state"] = hash_tensors("state", index, 0, 0, length, convolution_tail=tail, state=state)
        if index == 0:
            cross = cache.cross_attention_cache.layers[0]
            tensors = {"cross_keys": cross.keys[row], "cross_values": cross.values[row]}
            sealed["cross"] = hash_tensors("cross", 0, 0, 0, 0, **tensors)
        layers.append(sealed)
    return {"length": length, "context": hash_context(length), "layers": layers}


def sign_fields(fields):
    fields = {name: value for name, value in fields.items() if name != "mac"}
    return fields | {"mac": compute_digest(["manifest"], encode_json(fields))}


def test_the_manifest_equals_the_golden_file_and_an_independent_implementation():
    cache = build_golden_cache()
    rows = [build_reference_row(cache, row, 4) for row in range(2)]
    expected = sign_fields({"format": "mti-cache-seal", "version": 1, "block_size": 4, "rows": rows})
    assert seal(cache, TOKENS, block_size=4) == expected == json.loads(GOLDEN_PATH.read_text())
    assert verify(cache, GOLDEN_PATH, TOKENS) == []


def test_the_digests_of_masks_and_soft_prompts_are_pinned():
    keys, until = build_tensor(0, 1, 2, 8, 4).numpy(), np.full((1, 8), 2**31 - 1, np.int32)
    until[0, [1, 7]] = 5
    layer = LayerCache(keys, -keys, until, np.ones((1, 8), np.float32), LayerConfig(2, 2, 4, 1.0))
    layer = replace(layer, head_until=np.stack([until, until - 1], 1))
    soft = InputOverrides(np.array([[True, False]]), build_tensor(1, 1, 2, 1, 4).numpy())
    cache = mti.Cache((layer,), np.arange(8, dtype=np.int32)[None], np.array([6]), np.array([True]), soft)
    expected = "1a1502f7da5a4aa9354e30a29a4954b54b619144e4847490e484c4e8d9209196"
    assert seal(cache, build_tokens(6), block_size=4)["mac"] == expected


def list_edits(value):
    """Yield each variant of a JSON value with one changed number or digest, or one changed list."""
    if isinstance(value, dict):
        for name in value.keys() - {"format", "version"}:
            yield from (value | {name: edited} for edited in list_edits(value[name]))
    elif isinstance(value, list):
        yield from (value[1:], value[:-1], value[::-1], value + value[-1:])
        for index, item in enumerate(value):
            yield from ([*value[:index], edited, *value[index + 1 :]] for edited in list_edits(item))
    else:
        yield from (value + 1, 2**31 - 1) if isinstance(value, int) else ("0" * 64,)


def test_every_edit_of_a_manifest_fails():
    cache, manifest = build_golden_cache(), json.loads(GOLDEN_PATH.read_text())
    edits = list(list_edits(manifest))
    assert len(edits) > 100
    for edited in edits:
        assert {failure.reason for failure in verify(cache, edited, TOKENS)} == {"manifest"}


def test_a_manifest_cut_to_match_a_truncated_cache_fails():
    manifest = seal(build_cache(32), build_tokens(32, 32))
    shorter = seal(build_cache(16), build_tokens(16, 16)) | {"mac": manifest["mac"]}
    assert verify(build_cache(16), shorter, build_tokens(16, 16))


@pytest.mark.parametrize("key", [KEY[:-1], KEY + b"\0"])
@pytest.mark.parametrize("cache", [build_golden_cache(), DynamicCache()])
def test_another_key_fails(key, cache):
    failures = mti.verify_cache(cache, GOLDEN_PATH, key, tokens=TOKENS, model_id=MODEL_ID)
    assert {failure.reason for failure in failures} == {"manifest"}


def test_a_manifest_is_read_as_text_or_from_a_file(tmp_path):
    cache, manifest = build_golden_cache(), json.loads(GOLDEN_PATH.read_text())
    text = json.dumps(dict(reversed(manifest.items())), indent="\t").replace("\n", "\r\n")
    contents = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    for source in (text, *contents):
        assert verify(cache, source, TOKENS) == []
    for content in (*contents, gzip.compress(contents[0])):
        (tmp_path / "manifest").write_bytes(content)
        assert verify(cache, tmp_path / "manifest", TOKENS) == []


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda _: None, "manifest is a NoneType"),
        (lambda _: {}, "without the format"),
        (lambda _: "manifest.json", "not valid JSON.*Path"),
        (lambda _: b"\xff\xfe\xfd", "not valid JSON"),
        (lambda _: "[" * 100_000, "not valid JSON"),
        (lambda _: "1" * 100_000, "not valid JSON"),
        (lambda _: " " * 200_001, "over the limit"),
        (lambda _: Path("absent.json"), "can't read absent.json"),
        (lambda fields: json.dumps(fields)[:-9], "not valid JSON"),
        (lambda fields: fields | {"version": 2, "rows": 0}, "version 2, but this release reads version 1"),
        (lambda fields: fields | {"version": True}, "malformed at 'version'"),
        (lambda fields: fields | {"block_size": 0}, "malformed at 'block_size'"),
        (lambda fields: fields | {"block_size": 10**30}, "malformed at 'block_size'"),
        (lambda fields: fields | {"mac": "é" * 64}, "malformed at 'mac'"),
        (lambda fields: fields | {"note": "unsigned"}, "malformed at 'note'"),
        (lambda fields: fields | {"rows": [{}]}, "malformed at 'rows.0.length'"),
        (lambda fields: sign_fields(fields | {"block_size": 1}), "3 digests in a layer that needs 10"),
    ],
)
def test_a_malformed_manifest_is_an_error(edit_manifest, message, monkeypatch):
    monkeypatch.setattr(manifest_module, "MAX_MANIFEST_BYTES", 200_000)
    with pytest.raises(mti.MTIError, match=message):
        verify(build_golden_cache(), edit_manifest(json.loads(GOLDEN_PATH.read_text())), TOKENS)


def test_growing_does_not_modify_the_previous_manifest():
    manifest = seal(build_cache(10), TOKENS)
    original = copy.deepcopy(manifest)
    seal(build_cache(12), build_tokens(12, 7), previous=manifest)
    assert manifest == original
