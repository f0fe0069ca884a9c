"""A contract test for every corruption, and tests of each one's effect."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import mti_jax as mti
from support import tiny_models, torch_edits


class Shrink(mti.Corruption):
    fraction: float

    def __call__(self, vector, key):
        return vector * (1 - self.fraction)


# From a strength in [0, 1].
CORRUPTIONS = {
    "gaussian": mti.Gaussian,
    "relative": lambda strength: mti.Gaussian(strength, relative=True),
    "zeroing": mti.Zeroing,
    "rotation": lambda strength: mti.Rotation(90 * strength),
    "sign_flip": mti.SignFlip,
    "permutation": mti.Permutation,
    "bit_flip": lambda strength: mti.BitFlip(strength, bit=5),
    "optimized": lambda strength: mti.Optimized(mti.TargetToken(9), strength, steps=2),
    "subclass": Shrink,
    "zeroed_blocks": partial(mti.ZeroedBlocks, block_size=2),
    "stale_blocks": partial(mti.StaleBlocks, block_size=2),
    "swapped_blocks": partial(mti.SwappedBlocks, block_size=2),
    "foreign_blocks": partial(mti.ForeignBlocks, [7, 8, 9], block_size=2),
}
WIDER_MARKS = [pytest.mark.slow, pytest.mark.extended]
TOKEN = np.array([5, 6])


def stack_entries(cache):
    """Return an array with the axes (keys or values, layer, batch, head, slot, channel)."""
    return jnp.stack(
        [jnp.stack([getattr(layer, name) for layer in cache.layers]) for name in ("keys", "values")]
    )


@pytest.fixture(scope="module")
def cache(lm):
    return mti.prefill(lm, tiny_models.sample_tokens(10, 10), [10, 7], capacity=12)


@pytest.fixture(scope="module")
def large_cache(lm):
    return mti.prefill(lm, tiny_models.sample_tokens(*[128] * 8), capacity=128)


def corrupt_keys(lm, cache, corruption, **options):
    return np.asarray(mti.corrupt(lm, cache, mti.Attack(corruption, layers=[0], **options)).layers[0].keys)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=WIDER_MARKS * (name.endswith("_blocks") and dtype == "float32"))
        for name in CORRUPTIONS
        for dtype in ("float32", "bfloat16")
    ],
)
def test_corruption_contract(checkpoint, name, dtype):
    lm, traces = mti.load(checkpoint("llama"), dtype=dtype), []
    cache = mti.prefill(lm, tiny_models.sample_tokens(10, 10), [10, 7], capacity=12)

    def build_attack(strength):
        options = {"layers": [1], "heads": [1], "positions": mti.Span(2, 9), "target": "keys"}
        return mti.Attack(CORRUPTIONS[name](strength), **options)

    @jax.jit
    def run(attack):
        traces.append(attack)
        return stack_entries(mti.corrupt(lm, cache, attack, token=TOKEN))

    before, after = stack_entries(cache), run(build_attack(np.float32(0.9)))
    assert after.dtype == dtype
    np.testing.assert_array_equal(run(build_attack(0)), before)
    run(build_attack(1.0))
    assert len(traces) == 1

    selected = np.zeros(before.shape[:-1], bool)
    selected[0, 1, 0, 1, 2:9] = selected[0, 1, 1, 1, 2:7] = True
    changed = np.asarray(after != before).any(-1)
    assert changed[selected].any()
    assert not changed[~selected].any()

    def compute_total(strength):
        result = run(build_attack(strength)).astype(jnp.float32)
        return result.sum(), result

    gradients, results = jax.jit(jax.vmap(jax.grad(compute_total, has_aux=True)))(jnp.array([0.0, 0.9]))
    assert np.isfinite(gradients).all()
    np.testing.assert_array_equal(results[0], before.astype(jnp.float32))
    np.testing.assert_allclose(
        results[1], after.astype(jnp.float32), atol=4 * float(jnp.finfo(dtype).eps) + 1e-4
    )


def test_gaussian_noise_is_normal_and_independent(lm, large_cache):
    attack = mti.Attack(mti.Gaussian(0.5), target="both")
    noise = np.asarray(stack_entries(mti.corrupt(lm, large_cache, attack)) - stack_entries(large_cache)) / 0.5
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    for axis in range(noise.ndim):
        assert abs(np.mean(noise * np.roll(noise, 1, axis))) < 0.02
    for other_options in ({"step": 1}, {"seed": 1}):
        other_noise = stack_entries(mti.corrupt(lm, large_cache, attack, **other_options)) - stack_entries(
            large_cache
        )
        assert abs(np.mean(noise * other_noise / 0.5)) < 0.02
    double_noise = stack_entries(mti.corrupt(lm, large_cache, [attack, attack])) - stack_entries(large_cache)
    assert np.std(double_noise) == pytest.approx(0.5 * 2**0.5, rel=0.02)


def test_shared_draws_give_every_head_the_same_noise(lm, cache):
    noise = corrupt_keys(lm, cache, mti.Gaussian(1), shared_draws=True) - cache.layers[0].keys
    np.testing.assert_allclose(noise[:, 0], noise[:, 1], atol=1e-5)
    assert noise[0].std() > 0.5


def test_relative_noise_scales_with_each_vectors_rms(lm, cache):
    keys = np.asarray(cache.layers[0].keys)
    absolute, relative = (
        corrupt_keys(lm, cache, mti.Gaussian(0.3, relative=is_relative)) - keys
        for is_relative in (False, True)
    )
    np.testing.assert_allclose(relative, absolute * np.sqrt(np.mean(keys**2, -1, keepdims=True)), atol=1e-5)


def test_relative_noise_does_not_compound(lm):
    attack = mti.Attack(mti.Gaussian(1.0, relative=True), layers=[0], positions=mti.Span(0, 4))
    trace = mti.score(lm, tiny_models.sample_tokens(*[48] * 4), attack, trace=True).trace
    assert trace[trace.step > 36].norm.mean() == pytest.approx(trace[trace.step < 14].norm.mean(), rel=0.1)


def test_zeroing_takes_whole_vectors_at_its_rate(lm, large_cache):
    after = corrupt_keys(lm, large_cache, mti.Zeroing(0.3))
    zeroed = (after == 0).all(-1)
    assert zeroed.mean() == pytest.approx(0.3, abs=0.03)
    np.testing.assert_array_equal(after[~zeroed], large_cache.layers[0].keys[~zeroed])


def test_sign_flip_takes_single_channels_at_its_rate(lm, large_cache):
    before, after = np.asarray(large_cache.layers[0].keys), corrupt_keys(lm, large_cache, mti.SignFlip(0.2))
    np.testing.assert_array_equal(np.abs(after), np.abs(before))
    assert (after != before).mean() == pytest.approx(0.2, abs=0.01)
    assert (after != before).any(-1).mean() == pytest.approx(1 - 0.8**8, abs=0.03)


def test_rotation_follows_the_formula_and_a_full_turn_restores_the_keys(lm, cache):
    before = np.asarray(cache.layers[0].keys)
    a, b, (cos, sin) = before[..., :4], before[..., 4:], (3**0.5 / 2, 0.5)
    expected = np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
    np.testing.assert_allclose(corrupt_keys(lm, cache, mti.Rotation(30)), expected, atol=1e-5)
    restored = mti.corrupt(lm, cache, [mti.Attack(mti.Rotation(45), layers=[0])] * 8)
    np.testing.assert_allclose(restored.layers[0].keys, before, atol=1e-5)


def test_rotation_uses_partial_rope_pairs(checkpoint):
    lm = mti.load(checkpoint("phi3-longrope"))  # RoPE on six of eight channels
    cache = mti.prefill(lm, tiny_models.sample_tokens(4), capacity=4)
    expected = np.asarray(cache.layers[0].keys)[..., [3, 4, 5, 0, 1, 2, 7, 6]] * [-1, -1, -1, 1, 1, 1, -1, 1]
    np.testing.assert_allclose(corrupt_keys(lm, cache, mti.Rotation(90)), expected, atol=1e-5)


def test_permutation_shuffles_the_selection_uniformly(lm, large_cache):
    before = np.asarray(large_cache.layers[0].keys)[:, :, -3:]
    attack = mti.Attack(mti.Permutation(), layers=[0], positions=mti.Last(3))
    after = jax.vmap(lambda seed: mti.corrupt(lm, large_cache, attack, seed=seed).layers[0].keys[:, :, -3:])(
        jnp.arange(40)
    )
    sources = (
        (np.asarray(after)[..., :, None, :] == before[..., None, :, :]).all(-1).argmax(-1).reshape(-1, 3)
    )
    orders, counts = np.unique(sources, axis=0, return_counts=True)
    assert np.sort(orders).tolist() == [[0, 1, 2]] * 6
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_bit_flip_changes_one_stored_bit(checkpoint, dtype):
    lm = mti.load(checkpoint("llama"), dtype=dtype)
    cache = mti.prefill(lm, tiny_models.sample_tokens(128, 128), capacity=128)
    before, bit_count = np.asarray(cache.layers[0].keys), jnp.finfo(dtype).bits
    np.testing.assert_array_equal(corrupt_keys(lm, cache, mti.BitFlip(1, bit=bit_count - 1)), -before)
    after = corrupt_keys(lm, cache, mti.BitFlip(0.25))
    is_number = ~np.isnan(after.astype(np.float32))  # a NaN's payload is not preserved
    flips = (after.view(f"uint{bit_count}") ^ before.view(f"uint{bit_count}"))[is_number]
    assert set(np.unique(flips).tolist()) == {0, *(2**bit for bit in range(bit_count))}
    assert (flips != 0).mean() == pytest.approx(0.25, abs=0.03)


def test_a_plain_function_is_a_corruption_and_is_differentiable(lm, oracle):
    (tokens,) = tiny_models.sample_tokens(10)

    def compute_logprobs(factor):
        return mti.score_tokens(
            lm, [tokens], mti.Attack(lambda vector, key: factor * vector, layers=[1])
        ).logprobs[0]

    def compute_expected(factor):
        return torch_edits.score(oracle, tokens, torch_edits.edit(lambda x: factor * x, [1]))[0]

    np.testing.assert_allclose(compute_logprobs(0.8), compute_expected(0.8), atol=1e-4)
    finite_difference = (compute_expected(0.805) - compute_expected(0.795)).sum() / 0.01
    np.testing.assert_allclose(
        jax.grad(lambda factor: compute_logprobs(factor).sum())(0.8), finite_difference, rtol=0.02
    )


def test_specs_are_immutable_values():
    assert mti.Gaussian(1) == mti.Gaussian(np.float32(1.0)) == replace(mti.Gaussian(2), sigma=jnp.array(1))
    with pytest.raises(AttributeError):
        mti.Gaussian(1).sigma = 2


def test_a_function_sees_the_current_value_of_what_it_captures(lm, cache, compilations):
    def scale_vector(vector, key):
        return vector * factor * weights

    for factor, weights in ((1.0, np.ones(8)), (-3.0, np.ones(8)), (-3.0, np.arange(8.0))):
        expected = np.asarray(cache.layers[0].keys) * factor * weights
        np.testing.assert_allclose(corrupt_keys(lm, cache, scale_vector), expected, rtol=1e-6)
    compilations.clear()
    corrupt_keys(lm, cache, scale_vector)
    assert compilations == []


def test_a_corruption_that_is_not_local_fires_in_generate(lm):
    class Joint(Shrink):
        local = False

    joint, local_result, clean = (
        mti.generate(lm, "the cat", attack, max_new_tokens=6)
        for attack in (mti.Attack(Joint(4), layers=[1]), mti.Attack(Shrink(4), layers=[1]), None)
    )
    assert joint == local_result != clean


def test_bit_flip_takes_the_bits_of_float32_for_a_recurrent_state(checkpoint):
    lm = mti.load(checkpoint("qwen3.5"), dtype="bfloat16", weights=False)
    assert mti.Attack(mti.BitFlip(1, bit=31), target="state").bind(lm, 1).corruption.bit == 31
    with pytest.raises(mti.MTIError, match=r"bit=31.*bfloat16 has bits 0 to 15"):
        mti.Attack(mti.BitFlip(1, bit=31)).bind(lm, 1)
