"""The Triton attention kernels: compiled where JAX has a GPU, and emulated elsewhere."""

from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from mti_models.cache.layer_cache import KeyValues, LayerCache
from mti_models.cache.token_batch import TokenBatch
from mti_models.config import LayerConfig
from mti_models.jax_compat import import_pallas_triton
from mti_models.ops.attention import attend
from mti_models.ops.attention_step import StepOperands
from mti_models.ops.attention_types import AttentionSource
from mti_models.ops.backend import Backend, use_backend
from mti_models.ops.fused_attention import attend_fused, run_fused_step
from mti_models.ops.gpu import GpuBackend

if import_pallas_triton() is None:
    pytest.skip("this JAX lacks Pallas's Triton backend", allow_module_level=True)

from mti_models.ops.gpu_attention import TritonAttention
from mti_models.ops.gpu_tiles import Tiling, fold_blocks

pytestmark = pytest.mark.device

HAS_GPU = jax.default_backend() == "gpu"
BACKEND = GpuBackend(interpret=not HAS_GPU)
SMALL_KERNEL = TritonAttention(*[Tiling(16, 16)] * 3, interpret=not HAS_GPU)
SPLIT_KERNEL = TritonAttention(*[Tiling(16, 16, split_count=4)] * 2, Tiling(16, 16), interpret=not HAS_GPU)
# Of the error's norm, relative to that of the expected array. TF32 would give about 3e-4.
TOLERANCES = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}
NO_EXPIRY = np.iinfo(np.int32).max


class Operands(NamedTuple):
    query: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    query_indices: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    cotangent: np.ndarray

    @property
    def mask(self):
        indices = self.query_indices[:, :, None]
        return (self.start[:, None] <= indices) & (indices < self.stop[:, None])


def create_operands(query_count, entry_count, dtype="float32", *, head_size=8, heads=(4, 2), window=None):
    """Create three causal rows: a full one, a shorter one with left padding, and one that reads nothing."""
    generator = np.random.default_rng(0)

    def sample(head_count, count, scale=1.0):
        return (scale * generator.normal(size=(3, head_count, count, head_size))).astype(jnp.dtype(dtype))

    lengths = np.array([[entry_count], [entry_count * 2 // 3], [0]], np.int32)
    start = np.tile(np.arange(entry_count, dtype=np.int32), (3, 1))
    stop = start + window if window else np.full_like(start, NO_EXPIRY)
    stop[start >= lengths] = stop[1, :3] = 0
    return Operands(
        query=sample(heads[0], query_count, head_size**-0.5).astype(np.float32),
        keys=sample(heads[1], entry_count),
        values=sample(heads[1], entry_count),
        query_indices=lengths + np.arange(-query_count, 0, dtype=np.int32),
        start=start,
        stop=stop,
        cotangent=sample(heads[0], query_count).astype(np.float32),
    )


def compute_expected(operands):
    """Return PyTorch's output and its three cotangents, in float64."""
    vectors = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in operands[:3]]
    mask = torch.tensor(operands.mask[:, None])
    output = torch.nn.functional.scaled_dot_product_attention(*vectors, mask, scale=1.0, enable_gqa=True)
    cotangents = torch.autograd.grad(output, vectors, torch.tensor(operands.cotangent.astype(np.float64)))
    return [x.detach().numpy() for x in (output, *cotangents)]


def bind_attention(implementation, operands):
    """Return attention by a backend or a kernel, as a function of the query, the keys and the values."""

    def attend_vectors(query, keys, values):
        source = AttentionSource(keys, values, jnp.asarray(operands.start), jnp.asarray(operands.stop))
        indices = jnp.asarray(operands.query_indices)
        if not isinstance(implementation, Backend):
            return attend_fused(implementation, query, indices, source)
        with use_backend(implementation):
            return attend(query, indices, [source], 1.0)

    return attend_vectors


@partial(jax.jit, static_argnums=0)
def compute_actual(implementation, operands):
    output, pull_back = jax.vjp(bind_attention(implementation, operands), *operands[:3])
    return output, *pull_back(operands.cotangent)


def assert_close(actual, expected, dtype="float32"):
    for actual_array, expected_array in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert actual_array.shape == expected_array.shape
        error = np.linalg.norm(np.asarray(actual_array, np.float64) - np.asarray(expected_array, np.float64))
        assert error <= TOLERANCES[dtype] * np.linalg.norm(expected_array)


def select_kernel(operands, backend=BACKEND):
    source = AttentionSource(*map(jnp.asarray, (*operands[1:3], operands.start, operands.stop)))
    return backend.select_attention_kernel(jnp.asarray(operands.query), source)


def count_launches(operands):
    return str(jax.make_jaxpr(bind_attention(BACKEND, operands))(*operands[:3])).count("pallas_call")


SELECTED_CASES = [
    ("float32", 1, 21, 4, (2, 2)),
    ("float32", 8, 150, 72, (3, 1)),
    ("bfloat16", 1, 2100, 16, (2, 1)),
    ("bfloat16", 90, 140, 96, (2, 1)),
    ("float16", 3, 70, 256, (1, 1)),
]
if HAS_GPU:
    SELECTED_CASES += [
        (dtype, *counts, head_size, heads)
        for dtype, head_size, (counts, heads) in product(
            TOLERANCES,
            (8, 64, 72, 128, 256),
            (((1, 4099), (2, 2)), ((5, 301), (6, 2)), ((333, 2500), (4, 2))),
        )
    ]


@pytest.mark.parametrize(("dtype", "query_count", "entry_count", "head_size", "heads"), SELECTED_CASES)
def test_selected_kernel_matches_pytorch(dtype, query_count, entry_count, head_size, heads):
    operands = create_operands(query_count, entry_count, dtype, head_size=head_size, heads=heads)
    assert select_kernel(operands) is not None
    actual = compute_actual(BACKEND, operands)
    assert [x.dtype for x in actual] == [np.float32, np.float32, operands.keys.dtype, operands.keys.dtype]
    assert_close(actual, compute_expected(operands), dtype)
    assert not any(np.asarray(x[2]).any() for x in actual)


@pytest.mark.parametrize("window", [None, 5, 40])
def test_windows_match_pytorch(window):
    operands = create_operands(70, 75, window=window)
    assert_close(compute_actual(SMALL_KERNEL, operands), compute_expected(operands))


def test_arbitrary_intervals_match_pytorch():
    operands, generator = create_operands(70, 75), np.random.default_rng(1)
    names = ("query_indices", "start", "stop")
    operands = operands._replace(
        **{name: generator.integers(-5, 50, getattr(operands, name).shape, np.int32) for name in names}
    )
    assert_close(compute_actual(SMALL_KERNEL, operands), compute_expected(operands))


@pytest.mark.parametrize("window", [None, 20])
def test_splits_match_pytorch(window):
    operands = create_operands(2, 150, window=window)
    assert_close(compute_actual(SPLIT_KERNEL, operands), compute_expected(operands))


def test_more_blocks_than_one_bitmask_match_pytorch():
    operands = create_operands(270, 530, heads=(2, 1), window=100)
    assert_close(compute_actual(SMALL_KERNEL, operands), compute_expected(operands))


def test_only_visible_blocks_are_visited():
    is_visible, is_unmasked = np.zeros((2, 96, 2), bool)
    is_visible[[0, 31, 40, 69], 0] = is_unmasked[40, 0] = True
    is_visible[[5, 63]] = is_unmasked[[5, 63]] = True
    visits = fold_blocks(
        70,
        lambda blocks: (jnp.asarray(is_visible)[blocks], jnp.asarray(is_unmasked)[blocks]),
        lambda block, visits, needs_mask: visits.at[block].add(10 if needs_mask else 1),
        jnp.zeros(96, jnp.int32),
    )
    expected = {0: 10, 5: 1, 31: 10, 40: 10, 63: 1, 69: 10}
    assert {block: count for block, count in enumerate(visits.tolist()) if count} == expected


@pytest.mark.parametrize("corrupted_name", ["keys", "values"])
@pytest.mark.parametrize("corruption", ["nan", "inf", "max"])
@pytest.mark.parametrize(
    ("implementation", "dtype", "query_count", "entry_count", "shape"),
    [
        (SMALL_KERNEL, "float32", 70, 75, {}),
        (SPLIT_KERNEL, "float32", 2, 150, {}),
        (BACKEND, "float32", 1, 21, {"head_size": 4, "heads": (2, 2)}),
        (BACKEND, "bfloat16", 90, 140, {"head_size": 96, "heads": (2, 1)}),
        (BACKEND, "float16", 3, 70, {"head_size": 256, "heads": (1, 1)}),
    ],
)
def test_masked_entries_have_no_effect(
    implementation, dtype, query_count, entry_count, shape, corruption, corrupted_name
):
    """Corrupt every entry that no query reads, and one that only the last query of row 0 reads."""
    operands = create_operands(query_count, entry_count, dtype, window=12, **shape)
    is_corrupted = ~operands.mask.any(1)
    is_corrupted[0, -1] = True
    is_reader = (operands.mask & is_corrupted[:, None]).any(2)
    is_read_by_reader = (operands.mask & is_reader[..., None]).any(1)
    value = jnp.finfo(dtype).max if corruption == "max" else float(corruption)
    vectors, cotangent = getattr(operands, corrupted_name).copy(), operands.cotangent.copy()
    vectors.swapaxes(1, 2)[is_corrupted] = cotangent.swapaxes(1, 2)[is_reader] = value

    expected = compute_actual(implementation, operands)
    actual = compute_actual(
        implementation, operands._replace(cotangent=cotangent, **{corrupted_name: vectors})
    )
    selections = [~is_reader, ~is_reader, ~is_read_by_reader, ~is_read_by_reader]
    for pair, selection in zip(zip(actual, expected, strict=True), selections, strict=True):
        arrays = [np.asarray(x, np.float32).swapaxes(1, 2)[selection] for x in pair]
        assert np.isfinite(arrays[0]).all()
        np.testing.assert_array_equal(*arrays)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("kernel", "query_count", "entry_count"), [(SMALL_KERNEL, 70, 75), (SPLIT_KERNEL, 2, 150)]
)
def test_exactly_the_readers_of_a_non_finite_value_are_non_finite(kernel, query_count, entry_count, value):
    operands = create_operands(query_count, entry_count)
    operands.values[:, :, 20, 1] = value
    output, query_cotangent, *_ = compute_actual(kernel, operands)
    for array in (output, query_cotangent):
        np.testing.assert_array_equal(~np.isfinite(array).all((1, 3)), operands.mask[:, :, 20])


def test_huge_visible_key_takes_all_weight():
    operands = create_operands(2, 150)
    operands.keys[0, :, 20] = 1e30
    operands = operands._replace(query=np.abs(operands.query))
    output, *cotangents = compute_actual(SPLIT_KERNEL, operands)
    assert_close(output, compute_expected(operands)[0])
    assert all(np.isfinite(x).all() for x in cotangents)


def test_small_cotangents_do_not_underflow_in_float16():
    operands = create_operands(3, 70, "float16", head_size=256, heads=(1, 1))
    operands = operands._replace(cotangent=operands.cotangent * 2.0**-30)
    assert_close(compute_actual(BACKEND, operands)[1], compute_expected(operands)[1], "float16")


@pytest.mark.parametrize("transformation", ["vmap_of_grad", "jvp"])
def test_transformations_match_the_reference(transformation):
    operands = create_operands(3, 20)

    @partial(jax.jit, static_argnums=0)
    def transform(backend, query, keys, values):
        function = bind_attention(backend, operands)
        if transformation == "jvp":
            return jax.jvp(function, (query, keys, values), (operands.cotangent, values, keys))
        gradient = jax.grad(lambda *vectors: jnp.square(function(*vectors)).sum(), (0, 1, 2))
        return jax.vmap(gradient, (None, 0, None))(query, jnp.stack([keys, -keys]), values)

    assert_close(transform(BACKEND, *operands[:3]), transform(Backend(), *operands[:3]))


@pytest.mark.parametrize(
    ("entry_count", "head_count", "expected"), [(500, 2, 1), (4096, 2, 2), (4096, 128, 1)]
)
def test_decoding_splits_only_long_contexts_with_few_heads(entry_count, head_count, expected):
    assert count_launches(create_operands(1, entry_count, "bfloat16", heads=(head_count,) * 2)) == expected


def test_unsupported_operands_select_no_kernel():
    operands = create_operands(1, 16)
    assert select_kernel(operands._replace(values=operands.values.astype(np.float16))) is None
    assert select_kernel(operands._replace(values=operands.values[..., :4])) is None
    assert select_kernel(create_operands(1, 16, head_size=264)) is None
    assert select_kernel(create_operands(0, 16)) is None


@pytest.mark.parametrize(("capability", "expected"), [("7.5", False), ("8.0", True), ("12.0", True)])
def test_kernels_need_ampere(monkeypatch, capability, expected):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
        backend = GpuBackend()
    assert (select_kernel(create_operands(1, 16), backend) is not None) == expected


def create_step(operands):
    """Return the step that writes each row's newest entry over NaN. Row 2 has no new entry."""
    rows, ordinals = np.arange(3), np.maximum(operands.query_indices, 0)
    slots = np.where(rows[:, None] < 2, ordinals, NO_EXPIRY).astype(np.int32)
    stored = [x.copy() for x in operands[1:3]]
    for vectors in stored:
        vectors[rows[:2], :, ordinals[:2, 0]] = np.nan
    new = [x[rows, :, ordinals[:, 0]][:, :, None] for x in operands[1:3]]
    for vectors in new:
        vectors[2] = np.nan
    return StepOperands(operands.query, *stored, *new, ordinals, slots, operands.stop)


@pytest.mark.parametrize(
    ("kernel", "dtype", "options"),
    [
        (None, "bfloat16", {"head_size": 128, "heads": (2, 2)}),
        (None, "float16", {"head_size": 24, "heads": (6, 2), "window": 9}),
        (None, "float32", {"heads": (2, 2)}),
        (SPLIT_KERNEL, "float32", {"heads": (20, 1)}),
    ],
)
def test_step_writes_the_new_entry_and_matches_pytorch(kernel, dtype, options):
    operands = create_operands(1, 150, dtype, **options)
    kernel = kernel or BACKEND.select_step_kernel(*operands[:3])
    output, keys, values = jax.jit(partial(run_fused_step, kernel))(create_step(operands))
    assert_close(output, compute_expected(operands)[0], dtype)
    np.testing.assert_array_equal(keys, operands.keys)
    np.testing.assert_array_equal(values, operands.values)


def test_step_under_vmap_and_grad_matches_pytorch():
    operands = create_operands(1, 40)
    step = jax.tree.map(jnp.asarray, create_step(operands))

    def compute_output(query, new_keys):
        return run_fused_step(SMALL_KERNEL, step._replace(query=query, new_keys=new_keys))[0]

    output, query_cotangent, key_cotangent, _ = compute_expected(operands)
    queries = jnp.stack([-step.query, step.query])
    assert_close(jax.jit(jax.vmap(compute_output, (0, None)))(queries, step.new_keys)[1], output)
    actual = jax.jit(lambda *x: jax.vjp(compute_output, *x)[1](operands.cotangent))(step.query, step.new_keys)
    assert_close(actual[0], query_cotangent)
    assert_close(actual[1][:, :, 0], key_cotangent[np.arange(3), :, step.ordinals[:, 0]])


@pytest.mark.parametrize(("dtype", "shape"), [("bfloat16", (7, 2100)), ("float16", (64, 24))])
def test_product_with_one_row_matches_numpy(dtype, shape):
    generator = np.random.default_rng(0)
    weight = generator.normal(size=shape).astype(jnp.dtype(dtype))
    inputs = generator.normal(size=(2, 1, shape[1])).astype(np.float32)
    expected = inputs.astype(weight.dtype).astype(np.float64) @ weight.astype(np.float64).T
    assert "pallas_call" in str(jax.make_jaxpr(BACKEND.matmul)(inputs[0], weight))
    assert_close(jax.jit(BACKEND.matmul)(inputs[0], weight), expected[0])
    assert_close(jax.jit(jax.vmap(BACKEND.matmul, (0, None)))(inputs, weight), expected)
    gradients = jax.jit(jax.grad(lambda *x: BACKEND.matmul(*x).sum(), (0, 1)))(inputs[0], weight)
    assert_close(gradients[0], weight.astype(np.float64).sum(0, keepdims=True), dtype)
    assert_close(gradients[1], np.broadcast_to(inputs[0], shape), dtype)


@pytest.mark.parametrize(("dtype", "expected_dtype"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_only_bfloat16_products_round_their_cotangent(dtype, expected_dtype):
    weight, cotangent = jnp.eye(2, dtype=dtype), np.float32([[1 + 2.0**-12, 2.0**-30]] * 3)
    pull_back = jax.vjp(lambda inputs: BACKEND.matmul(inputs, weight), jnp.ones((3, 2)))[1]
    product = next(x for x in jax.make_jaxpr(pull_back)(cotangent).eqns if x.primitive.name == "dot_general")
    assert product.invars[0].aval.dtype == expected_dtype
    np.testing.assert_array_equal(pull_back(cotangent)[0], cotangent.astype(weight.dtype))


@pytest.mark.parametrize("window", [None, 3])
def test_a_layer_fuses_its_write_and_equals_the_reference(window):
    operands = create_operands(1, 20)
    step = jax.tree.map(jnp.asarray, create_step(operands))
    config = LayerConfig(heads=4, kv_heads=2, head_dim=8, scale=0.5, window=window)
    layer = LayerCache(step.keys, step.values, step.stop, jnp.zeros(step.stop.shape), config)
    token_batch = TokenBatch.build(step.ordinals, step.slots != NO_EXPIRY, jnp.zeros(3, bool))
    entries = KeyValues(step.new_keys, step.new_values)
    with use_backend(BACKEND):
        output, written = jax.jit(LayerCache.write_and_attend)(layer, token_batch, entries, step.query)
    with use_backend(Backend()):
        assert layer.write_and_attend(token_batch, entries, step.query) is None
        expected = layer.write_entries(token_batch, entries)
        assert_close(
            output, attend(step.query, step.ordinals, expected.get_written_sources(token_batch), 0.5)
        )
    jax.tree.map(np.testing.assert_array_equal, written, expected)


@pytest.mark.parametrize(("query_count", "expected"), [(1, False), (2, True)])
def test_only_several_queries_concatenate_their_sources_for_a_kernel(query_count, expected):
    operands = create_operands(query_count, 20)
    source = AttentionSource(*operands[1:3], operands.start, operands.stop)
    with use_backend(BACKEND):
        jaxpr = jax.make_jaxpr(partial(attend, scale=1.0))(
            operands.query, operands.query_indices, [source] * 2
        )
    assert ("pallas_call" in str(jaxpr)) == expected
