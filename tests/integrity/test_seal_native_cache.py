"""Our `Cache`: everything that it stores is sealed, in every kind of layer."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import mti_jax as mti
from mti_models.cache.input_overrides import InputOverrides
from support import tiny_models
from support.sealed_caches import seal, verify

TOKENS = tiny_models.sample_tokens(20, 13)
EXTENDED_TOKENS = [[*row, 5] for row in TOKENS]
WIDE = [pytest.mark.slow, pytest.mark.extended]
DECODERS = [
    name if name in ("llama", "qwen2", "qwen3.5") else pytest.param(name, marks=WIDE)
    for name in tiny_models.CONFIGS
]


def prefill_rows(lm, **options):
    return mti.prefill(lm, [TOKENS[0], TOKENS[1] + [0] * 7], [20, 13], capacity=32, **options)


def replace_layer(cache, index, **fields):
    layers = list(cache.layers)
    layers[index] = replace(layers[index], **fields)
    return replace(cache, layers=tuple(layers))


def flip_first_bit(array):
    flipped = np.array(array, order="C")
    flipped.reshape(-1).view(np.uint8)[0] ^= 1
    return flipped


def list_undetected_leaves(cache):
    """Flip one bit of each array in turn, and return the paths of those that still pass."""
    manifest = seal(cache, TOKENS)
    assert verify(cache, manifest, TOKENS) == []
    items, structure = jax.tree.flatten_with_path(cache)
    undetected = []
    for path, leaf in items:
        leaves = [flip_first_bit(leaf) if other_path == path else other for other_path, other in items]
        if not verify(jax.tree.unflatten(structure, leaves), manifest, TOKENS):
            undetected.append(jax.tree_util.keystr(path))
    return [path for path in undetected if not path.endswith(".attention")]  # which the model never reads


@pytest.fixture(scope="module")
def cache(lm):
    return prefill_rows(lm)


@pytest.mark.parametrize("name", [*DECODERS, pytest.param("t5", marks=WIDE), "bart"])
def test_each_family_is_sealed_completely_and_grows(checkpoint, name):
    lm = mti.load(checkpoint(name))
    options = {"source": [[4, 5, 6]] * 2, "source_lengths": [3, 2]} if name in ("t5", "bart") else {}
    cache = prefill_rows(lm, **options)
    assert list_undetected_leaves(cache) == []
    manifest, extended = seal(cache, TOKENS), mti.step(lm, [5, 5], cache)[1]
    assert {failure.reason for failure in verify(extended, manifest, EXTENDED_TOKENS)} == {"unsealed"}
    assert seal(extended, EXTENDED_TOKENS, previous=manifest) == seal(extended, EXTENDED_TOKENS)
    if not options:
        assert verify(cache.to_transformers(), manifest, TOKENS) == []
    else:
        cross = replace(extended.layers[1].cross, keys=flip_first_bit(extended.layers[1].cross.keys))
        extended = replace_layer(extended, 1, cross=cross)
        failures = verify(extended, seal(extended, EXTENDED_TOKENS, previous=manifest), EXTENDED_TOKENS)
        assert failures == [(1, 0, 0, 21, "changed", "cross")]


def test_optional_arrays_are_sealed(cache):
    soft = InputOverrides(
        np.ones((2, 4), bool), np.ones((2, 4, 1, 8), np.float32), np.zeros((2, 4, 3), np.int32), None
    )
    layers = tuple(layer.allocate_head_until().allocate_queries(4) for layer in cache.layers)
    assert list_undetected_leaves(replace(cache, layers=layers, soft=soft)) == []


def test_a_hidden_span_fails_its_block_unless_it_was_sealed(cache):
    hidden = cache.hidden(17, 19, layers=[1])
    for sealed, other in ((cache, hidden), (hidden, cache)):
        assert verify(sealed, manifest := seal(sealed, TOKENS), TOKENS) == []
        assert verify(other, manifest, TOKENS) == [mti.FailedBlock(1, 0, 16, 20, "changed")]


def test_masks_and_soft_prompts_for_later_tokens_fail(cache):
    manifest, until = seal(cache, TOKENS), np.array(cache.layers[2].until)
    until[1, 25] = 0
    assert verify(replace_layer(cache, 2, until=until), manifest, TOKENS) == [
        (2, 1, 0, 13, "changed", "state")
    ]
    soft = InputOverrides(np.arange(64).reshape(2, 32) == 25, np.zeros((2, 32, 1, 8), np.float32))
    assert verify(replace(cache, soft=soft), manifest, TOKENS) == [(0, 0, 0, 20, "changed", "state")]


def test_capacity_and_a_shared_prefix_do_not_change_the_manifest(cache):
    cache = jax.tree.map(lambda array: np.asarray(array)[[0, 0]], cache)
    manifest = seal(cache, tokens := [TOKENS[0]] * 2)
    assert seal(cache.grow_capacity(48), tokens) == manifest
    shared = replace(cache, layers=tuple(layer.share_prefix(9) for layer in cache.layers))
    assert seal(shared, tokens) == manifest
    prefix = jax.tree.map(flip_first_bit, shared.layers[1].shared_prefix)
    failures = verify(replace_layer(shared, 1, shared_prefix=prefix), manifest, tokens)
    assert [failure[:4] for failure in failures] == [(1, 0, 0, 16), (1, 1, 0, 16)]


@pytest.mark.parametrize(
    "edit_cache",
    [
        lambda cache: replace(cache, length=np.array([19, 13])),
        lambda cache: replace(cache, length=np.array([20, 2**31 - 1])),
        lambda cache: replace(cache, length=np.array([20, -1])),
        lambda cache: replace(cache, length=np.array([20])),
        lambda cache: replace(cache, layers=cache.layers[1:]),
        lambda cache: replace(cache, layers=()),
        lambda cache: jax.tree.map(lambda array: np.asarray(array)[:1], cache),
        lambda cache: jax.tree.map(lambda array: np.asarray(array)[[0, 1, 1]], cache),
        lambda cache: replace_layer(cache, 0, keys=np.asarray(cache.layers[0].keys)[:, :, :8]),
    ],
)
def test_other_lengths_rows_and_layers_are_failing_blocks(cache, edit_cache):
    assert verify(edit_cache(cache), seal(cache, TOKENS), TOKENS)


def test_sealing_rejects_other_tokens_and_a_traced_cache(cache):
    with pytest.raises(mti.MTIError, match=r"tokens\[1\] differs from cache.tokens\[1\]"):
        seal(cache, [TOKENS[0], TOKENS[1][::-1]])
    with pytest.raises(mti.MTIError, match="must not be traced"):
        jax.eval_shape(lambda traced: seal(traced, TOKENS), cache)


def test_an_honest_chunk_from_another_context_fails_under_either_manifest(lm, cache):
    other_tokens = [TOKENS[0][:16][::-1] + TOKENS[0][16:], TOKENS[1]]
    other = mti.prefill(lm, [other_tokens[0], TOKENS[1] + [0] * 7], [20, 13], capacity=32)
    is_chunk = (np.arange(32) >= 16)[None, None, :, None]
    arrays = jax.tree.map(lambda *pair: np.where(is_chunk, *pair), other.get_arrays(), cache.get_arrays())
    joined = cache.replace_arrays(arrays)
    # The entries of layer 0 depend on no earlier token, so they equal the sealed ones.
    assert [failure[:3] for failure in verify(joined, seal(cache, TOKENS), TOKENS)] == [
        (1, 0, 16),
        (2, 0, 16),
    ]
    failures = verify(joined, seal(other, other_tokens), TOKENS)
    assert [failure[:3] for failure in failures] == [
        (layer, 0, start) for layer in range(3) for start in (0, 16)
    ]
