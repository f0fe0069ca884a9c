"""The CPU's attention kernels, against PyTorch in float64."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from mti_models.ops.attention import attend
from mti_models.ops.attention_types import AttentionSource
from mti_models.ops.cpu_attention import select_kernel
from mti_models.ops.cpu_attention_decode import DecodeAttention
from mti_models.ops.cpu_attention_prompt import PromptAttention
from mti_models.ops.fused_attention import attend_fused

NO_EXPIRY = np.iinfo(np.int32).max
ENTRY_COUNT = 37
EXTREME_VALUES = [np.nan, np.inf, -np.inf, 1e38]

# (kernel, heads, queries), all on 2 KV heads. Only the kernels with one tile divide their sizes evenly.
CASES = {
    "decode": (DecodeAttention(16), 2, 1),
    "decode_grouped": (DecodeAttention(8), 6, 1),
    "decode_one_tile": (DecodeAttention(ENTRY_COUNT), 2, 1),
    "prompt": (PromptAttention(2, 4, 8), 2, 11),
    "prompt_grouped": (PromptAttention(1, 3, 5), 6, 11),
    "prompt_one_tile": (PromptAttention(2, 11, ENTRY_COUNT), 4, 11),
}
parametrize_cases = pytest.mark.parametrize("case", CASES)


def create_operands(head_count, query_count, entry_count=ENTRY_COUNT, kv_head_count=2, seed=0):
    """Return (query, keys, values), (query_indices, start, stop) and a cotangent.

    The rows are: causal and full, causal and half full, a sliding window, random intervals, and empty.
    """
    random = np.random.default_rng(seed)
    query, keys, values, cotangent = (
        random.standard_normal((5, *shape), np.float32)
        for shape in [
            (head_count, query_count, 16),
            (kv_head_count, entry_count, 16),
            (kv_head_count, entry_count, 16),
            (head_count, query_count, 16),
        ]
    )
    lengths = np.array([entry_count, entry_count // 2, entry_count - 3, entry_count, entry_count])
    query_indices = lengths[:, None] + np.arange(-query_count, 0)
    query_indices[3] = random.permutation(query_indices[3])
    start = np.tile(np.arange(entry_count), (5, 1))
    stop = np.full_like(start, NO_EXPIRY)
    stop[2] = start[2] + 6
    start[3], stop[3] = random.integers(entry_count // 2, entry_count + 8, (2, entry_count))
    start[4] = NO_EXPIRY
    return (query / 2, keys, values), (query_indices, start, stop), cotangent


def compute_mask(query_indices, start, stop):
    return (start[:, None] <= query_indices[..., None]) & (query_indices[..., None] < stop[:, None])


def attend_in_torch(intervals, query, keys, values):
    mask = torch.tensor(compute_mask(*intervals))[:, None]
    keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    return ((query @ keys.mT).masked_fill(~mask, -1e30).softmax(-1) * mask) @ values


def to_torch(arrays):
    return tuple(torch.tensor(np.asarray(x, np.float64)) for x in arrays)


def compute_expected(vectors, intervals, cotangent):
    output, pull_back = torch.func.vjp(partial(attend_in_torch, intervals), *to_torch(vectors))
    return [x.numpy() for x in (output, *pull_back(*to_torch([cotangent])))]


def attend_with(kernel, intervals, query, keys, values):
    source = AttentionSource(keys, values, *intervals[1:])
    if kernel is None:
        return attend(query, intervals[0], [source], 1.0)
    return attend_fused(kernel, query, intervals[0], source)


@partial(jax.jit, static_argnums=0)
def compute_actual(kernel, vectors, intervals, cotangent):
    """Return the output, and the cotangents of the query, the keys and the values."""
    output, pull_back = jax.vjp(partial(attend_with, kernel, intervals), *vectors)
    return [output, *pull_back(cotangent)]


def assert_all_close(actual, expected, rtol=1e-5):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(actual_array, np.float64), expected_array, rtol=rtol, atol=2e-5)


@parametrize_cases
def test_output_and_gradients_match_torch(case):
    kernel, *sizes = CASES[case]
    operands = create_operands(*sizes)
    actual = compute_actual(kernel, *operands)
    assert_all_close(actual, compute_expected(*operands))
    assert not any(np.asarray(x)[-1].any() for x in actual), "the empty row must be exactly zero"


@pytest.mark.parametrize("case", ["decode_grouped", "prompt_grouped"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_entries_round_only_their_cotangents(case, dtype):
    kernel, *sizes = CASES[case]
    (query, keys, values), intervals, cotangent = create_operands(*sizes)
    operands = (query, keys.astype(dtype), values.astype(dtype)), intervals, cotangent
    actual, expected = compute_actual(kernel, *operands), compute_expected(*operands)
    assert [x.dtype for x in actual] == [jnp.float32, jnp.float32, dtype, dtype]
    assert_all_close(actual[:2], expected[:2])
    assert_all_close(actual[2:], expected[2:], rtol=float(jnp.finfo(dtype).eps))


@parametrize_cases
def test_entries_that_no_query_reads_have_no_effect(case):
    kernel, *sizes = CASES[case]
    (query, keys, values), intervals, cotangent = create_operands(*sizes)
    expected = compute_actual(kernel, (query, keys, values), intervals, cotangent)
    is_read = compute_mask(*intervals).any(1)[:, None, :, None]
    for extreme_value in EXTREME_VALUES:
        vectors = query, *(np.where(is_read, x, np.float32(extreme_value)) for x in (keys, values))
        np.testing.assert_equal(
            *jax.device_get([compute_actual(kernel, vectors, intervals, cotangent), expected])
        )


@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("prompt")])
def test_an_entry_affects_only_the_queries_that_read_it(case):
    kernel, *sizes = CASES[case]
    vectors, intervals, cotangent = create_operands(*sizes)
    expected = jax.device_get(compute_actual(kernel, vectors, intervals, cotangent))
    entry = ENTRY_COUNT - 5
    is_masked = ~compute_mask(*intervals)[..., entry]
    assert is_masked[0].any()
    assert not is_masked[0].all()
    for extreme_value in EXTREME_VALUES:
        for operand in (1, 2):
            corrupted = [x.copy() for x in vectors]
            corrupted[operand][:, :, entry] = extreme_value
            actual = jax.device_get(compute_actual(kernel, tuple(corrupted), intervals, cotangent))
            for result in (0, 1):  # the output, and the query's cotangent
                np.testing.assert_array_equal(
                    *(x[result].swapaxes(1, 2)[is_masked] for x in (actual, expected))
                )


@parametrize_cases
@pytest.mark.parametrize(("operand", "extreme_value"), [(1, np.nan), (2, np.nan), (2, np.inf), (2, -np.inf)])
def test_reading_a_non_finite_entry_gives_a_non_finite_output(case, operand, extreme_value):
    kernel, *sizes = CASES[case]
    vectors, intervals, cotangent = create_operands(*sizes)
    entry = ENTRY_COUNT - 6
    vectors[operand][:, :, entry, 3] = extreme_value
    output = np.asarray(compute_actual(kernel, vectors, intervals, cotangent)[0])
    expected = np.broadcast_to(~compute_mask(*intervals)[:, None, :, entry], output.shape[:3])
    np.testing.assert_array_equal(np.isfinite(output).all(-1), expected)


@pytest.mark.parametrize("case", ["decode", "prompt"])
def test_large_scores_do_not_overflow(case):
    kernel, *sizes = CASES[case]
    (query, keys, values), intervals, cotangent = create_operands(*sizes)
    # Integer scores are exact in float32. The first dimension adds about -1000 or 1000 to a row's scores.
    query, keys = np.round(query * 4), np.round(keys * 4)
    query[..., 0], keys[::2, ..., 0], keys[1::2, ..., 0] = 1000, 1, -1
    operands = (query, keys, values), intervals, cotangent
    assert_all_close(compute_actual(kernel, *operands)[:1], compute_expected(*operands)[:1])


@pytest.mark.parametrize("case", ["decode_grouped", "prompt_grouped"])
def test_vmap_of_the_gradient_matches_torch(case):
    kernel, *sizes = CASES[case]
    instances = [create_operands(*sizes, seed=seed) for seed in (0, 1)]
    actual = jax.vmap(partial(compute_actual, kernel))(*jax.tree.map(lambda *x: np.stack(x), *instances))
    for index, operands in enumerate(instances):
        assert_all_close([x[index] for x in actual], compute_expected(*operands))


@pytest.mark.parametrize("case", ["decode_grouped", "prompt_grouped"])
def test_forward_mode_matches_torch(case):
    kernel, *sizes = CASES[case]
    vectors, intervals, _ = create_operands(*sizes)
    tangents = create_operands(*sizes, seed=1)[0]
    actual = jax.jit(partial(jax.jvp, partial(attend_with, kernel, intervals)))(vectors, tangents)
    expected = torch.autograd.functional.jvp(
        partial(attend_in_torch, intervals), to_torch(vectors), to_torch(tangents)
    )
    assert_all_close(actual, [x.numpy() for x in expected])


@pytest.mark.default_xla
@pytest.mark.parametrize(
    ("sizes", "kernel_type"),
    [
        ((12, 1, 333, 12), type(None)),
        ((6, 1, 512, 2), type(None)),
        ((6, 270, 801, 2), PromptAttention),
        ((6, 5, 20, 2), type(None)),
    ],
)
def test_selected_kernel_matches_torch(sizes, kernel_type):
    vectors, intervals, cotangent = create_operands(*sizes)
    assert type(select_kernel(vectors[0], AttentionSource(*vectors[1:], *intervals[1:]))) is kernel_type
    expected = compute_expected(vectors, intervals, cotangent)
    is_read = compute_mask(*intervals).any(1)[:, None, :, None]
    vectors = vectors[0], *(np.where(is_read, x, np.float32(np.nan)) for x in vectors[1:])
    assert_all_close(compute_actual(None, vectors, intervals, cotangent), expected)


@pytest.mark.parametrize("query_count", [1, 7, 256, 2000])
@pytest.mark.parametrize(("head_count", "kv_head_count"), [(12, 12), (9, 3), (16, 1)])
def test_selected_tiles_fit_the_operands(query_count, head_count, kv_head_count):
    for batch_size, entry_count in product([1, 2, 5, 64], [*range(1, 300), 769, 1001, 4097]):
        query = jax.ShapeDtypeStruct((batch_size, head_count, query_count, 64), jnp.float32)
        keys = jax.ShapeDtypeStruct((batch_size, kv_head_count, entry_count, 64), jnp.bfloat16)
        kernel = select_kernel(query, AttentionSource(keys, keys, None, None))
        assert kernel is None or 0 < kernel.tile_entries <= entry_count
        assert not isinstance(kernel, PromptAttention) or kv_head_count % kernel.tile_heads == 0


def test_scores_far_above_those_of_the_last_tile_do_not_overflow():
    kernel, *sizes = CASES["prompt"]
    (query, keys, values), intervals, cotangent = create_operands(*sizes)
    keys[:, :, 0] = 40 * query[:, :, 0]
    assert (query[:, :, 0] * keys[:, :, 0]).sum(-1).max() > 100  # exp(89) is infinite in float32
    operands = (query, keys, values), intervals, cotangent
    assert_all_close(compute_actual(kernel, *operands)[:1], compute_expected(*operands)[:1])
