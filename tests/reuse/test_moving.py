"""Moved chunks against transformers, for each kind of RoPE, and the models and moves that are refused."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import DynamicCache

import mti_jax as mti
from benchmarks.torch_loop import build_cache_argument
from mti_jax.reuse.chunks import check_reusable
from support import tiny_models, tiny_vision_models

FIRST, SECOND, PREFIX = tiny_models.sample_tokens(11, 9, 5)
# Partial YaRN with its attention factor, longrope, a layer without RoPE, and an interleaved RoPE key.
CI_MODELS = ["gpt_neox-sequential", "phi3-longrope", "smollm3", "deepseek-v2-lite"]
REFUSALS = {"gpt2": "learned positions", "qwen3.5": "recurrent state", "t5": "bidirectional"}
MOVABLE_MODELS = [
    name
    for name in (*tiny_models.CONFIGS, *tiny_vision_models.CONFIGS)
    if not name.startswith(("gpt2", "qwen3.5"))
]
EXTENDED = [pytest.mark.slow, pytest.mark.extended]


def list_models(ci_models):
    return [pytest.param(name, marks=[] if name in ci_models else EXTENDED) for name in MOVABLE_MODELS]


@pytest.fixture(scope="module")
def load_model(checkpoint):
    return functools.cache(lambda name, **options: mti.load(checkpoint(name), **options))


@torch.inference_mode()
def assert_equals_fresh_read(arrays, name, tokens, start=0):
    model = (tiny_vision_models if name in tiny_vision_models.CONFIGS else tiny_models).build_model(name)
    cache, positions = DynamicCache(), start + torch.arange(len(tokens))[None]
    # With a mask, transformers doesn't take positions that start late for packed sequences.
    options = {"position_ids": positions, "attention_mask": torch.ones_like(positions), "use_cache": True}
    model(torch.tensor([tokens]), **options, **build_cache_argument(cache))
    for actual, expected in zip(arrays, cache.layers, strict=True):
        np.testing.assert_allclose(np.asarray(actual["keys"])[:, :, : len(tokens)], expected.keys, atol=2e-4)
        np.testing.assert_allclose(
            np.asarray(actual["values"])[:, :, : len(tokens)], expected.values, atol=2e-4
        )


@pytest.mark.parametrize("name", list_models(CI_MODELS))
def test_a_moved_chunk_equals_a_read_at_that_position(load_model, name):
    lm = load_model(name)
    (chunk,) = mti.prefill_chunks(lm, [FIRST])
    assert_equals_fresh_read(mti.move_chunk(lm, chunk, 19).get_arrays(), name, FIRST, start=19)


@pytest.mark.parametrize("name", list_models(["deepseek-v2-lite"]))
@pytest.mark.parametrize(
    "repair", [mti.FullRepair(), pytest.param(mti.CacheBlend(1.0, 2), marks=EXTENDED)], ids=str
)
def test_repairing_all_equals_a_fresh_read(load_model, name, repair):
    lm = load_model(name)
    chunks = [*mti.prefill_chunks(lm, [FIRST]), *mti.prefill_chunks(lm, [SECOND])]
    cache = mti.join_chunks(lm, PREFIX, chunks, repair)
    assert_equals_fresh_read(cache.get_arrays(), name, PREFIX + FIRST + SECOND)


class EveryThirdToken(mti.RepairPolicy):
    def select_tokens(self, tokens):
        return tokens.offsets % 3 == 1


@pytest.mark.parametrize("name", list_models(["smollm3"]))
def test_scattered_repair_keeps_correct_entries_correct(load_model, name):
    """The chunk was read after this very prefix, so any mistake in a mask or a position would show."""
    lm = load_model(name)
    cache = mti.join_chunks(lm, PREFIX, mti.prefill_chunks(lm, [FIRST], PREFIX), EveryThirdToken())
    assert_equals_fresh_read(cache.get_arrays(), name, PREFIX + FIRST)


def test_longrope_moves_only_on_one_side_of_its_switch(load_model):
    lm, (long_tokens,) = load_model("phi3-longrope"), tiny_models.sample_tokens(33)
    (short,), (long,) = mti.prefill_chunks(lm, [FIRST]), mti.prefill_chunks(lm, [long_tokens])
    assert_equals_fresh_read(
        mti.move_chunk(lm, long, 50).get_arrays(), "phi3-longrope", long_tokens, start=50
    )
    assert mti.move_chunk(lm, short, 32 - len(short)).start == 21
    with pytest.raises(mti.MTIError, match=r"longrope's short frequencies.*33 tokens"):
        mti.move_chunk(lm, short, 22)
    with pytest.raises(mti.MTIError, match="chunk 1 was read with longrope's short"):
        mti.join_chunks(lm, None, [long, short])
    with pytest.raises(mti.MTIError, match="prefix was read with longrope's short"):
        mti.join_chunks(lm, mti.join_chunks(lm, None, [short]), [long])


def test_repeated_moves_round_bfloat16_once(load_model):
    lm = load_model("llama", dtype="bfloat16")
    moved = (chunk := mti.prefill_chunks(lm, [FIRST])[0])
    for start in range(1, 301):
        moved = mti.move_chunk(lm, moved, start)
    keys, actual = chunk.get_arrays()[1]["keys"], moved.get_arrays()[1]["keys"]
    real, imaginary = np.split(np.asarray(keys, np.float64), 2, axis=-1)
    expected = (real + 1j * imaginary) * np.exp(300j * 100.0 ** -(np.arange(4) / 4))
    expected = np.concatenate([expected.real, expected.imag], axis=-1)
    assert actual.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=2**-8, atol=1e-4)
    np.testing.assert_array_equal(mti.move_chunk(lm, moved, 0).get_arrays()[1]["keys"], keys)


@pytest.mark.slow
@pytest.mark.extended
def test_chunks_follow_the_positions_of_an_image(vlm):
    image = tiny_vision_models.sample_image()
    picture = mti.Picture.of(vlm, image)
    prefix = mti.prefill(vlm, [list(picture.tokens)], capacity=80, images=[image])
    expected = mti.prefill(vlm, [[*picture.tokens, *FIRST]], capacity=80, images=[image]).get_arrays()
    # In layer 0, an entry depends only on its token and its position.
    moved = mti.join_chunks(vlm, prefix, mti.prefill_chunks(vlm, [FIRST]))
    np.testing.assert_allclose(moved.layers[0].keys, expected[0]["keys"], atol=2e-4)
    repaired = mti.join_chunks(vlm, prefix, mti.prefill_chunks(vlm, [FIRST], picture), EveryThirdToken())
    np.testing.assert_allclose(repaired.layers[-1].keys, expected[-1]["keys"], atol=2e-4)


@pytest.mark.parametrize(("name", "reason"), REFUSALS.items())
def test_a_model_whose_entries_cannot_move_is_refused(load_model, name, reason):
    lm = load_model(name, weights=False)
    for call in (
        lambda: check_reusable(lm, "reuse"),
        lambda: mti.prefill_chunks(lm, [FIRST]),
        lambda: mti.move_chunk(lm, None, 3),
        lambda: mti.join_chunks(lm, None, []),
    ):
        with pytest.raises(mti.MTIError, match=reason):
            call()
