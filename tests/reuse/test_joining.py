"""Joined and repaired caches against PyTorch."""

import shutil
from dataclasses import dataclass, field, replace

import jax
import numpy as np
import pytest
import torch
from transformers import DynamicCache

import mti_jax as mti
from benchmarks import torch_reuse
from benchmarks.torch_loop import build_cache_argument
from mti_jax.reuse.joining import join_rows
from mti_models.jax_compat import import_pallas_triton
from mti_models.ops.backend import Backend, use_backend
from mti_models.ops.cpu_attention_prompt import PromptAttention
from mti_models.ops.gpu import GpuBackend
from support import tiny_models

# The long chunk has two pages. The joined cache has 86 tokens in 96 slots.
LONG, SHORT, PREFIX, SEPARATOR = tiny_models.sample_tokens(70, 9, 5, 2)
TOKENS = PREFIX + LONG + SEPARATOR + SHORT
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def chunks(lm):
    return mti.prefill_chunks(lm, [LONG, SHORT])


@pytest.fixture(scope="module")
def parts(chunks):
    return [chunks[0], SEPARATOR, chunks[1]]


@pytest.fixture(scope="module")
def torch_parts(oracle):
    return [
        PREFIX,
        torch_reuse.prefill_chunk(oracle, LONG),
        SEPARATOR,
        torch_reuse.prefill_chunk(oracle, SHORT),
    ]


def assert_same_entries(cache, expected, row=0, first_layer=0):
    """`expected` has `keys` and `values` of shape (layers, kv_heads, tokens, dim)."""
    for name in ("keys", "values"):
        actual = np.stack([np.asarray(arrays[name])[row] for arrays in cache.get_arrays()])
        tensor = getattr(expected, name)[first_layer:]
        np.testing.assert_allclose(actual[first_layer:, :, : tensor.shape[2]], tensor, atol=TOLERANCE)
        assert not actual[:, :, tensor.shape[2] :].any()


def test_no_repair_equals_a_block_diagonal_mask(lm, oracle, parts):
    blocks = torch.tensor([0] * len(PREFIX) + [1] * len(LONG) + [0] * len(SEPARATOR) + [2] * len(SHORT))
    is_read = ((blocks[:, None] == blocks) | (blocks[:, None] == 0)).tril()  # text reads all that precedes it
    mask = torch.where(is_read, 0, -torch.inf)[None, None]
    layers = oracle(torch.tensor([TOKENS]), attention_mask=mask, use_cache=True).past_key_values.layers
    keys, values = (torch.cat([getattr(layer, name) for layer in layers]) for name in ("keys", "values"))
    cache = mti.join_chunks(lm, PREFIX, parts)
    assert_same_entries(cache, torch_reuse.ScatteredCache(keys, values))
    assert np.asarray(cache.tokens)[0, : int(cache.length[0])].tolist() == TOKENS


def test_a_step_after_a_full_repair_equals_a_fresh_read(lm, oracle, parts):
    cache = mti.join_chunks(lm, PREFIX, parts, mti.FullRepair())
    assert_same_entries(cache, torch_reuse.prefill_chunk(oracle, TOKENS))
    expected = oracle(torch.tensor([[*TOKENS, 7]])).logits[:, -1]
    np.testing.assert_allclose(mti.step(lm, [7], cache)[0], expected, atol=TOLERANCE)


def test_scoring_continues_from_the_reused_entries(lm, oracle, parts, torch_parts):
    scores = mti.score(lm, [8, 9], prompt=[7], cache=mti.join_chunks(lm, PREFIX, parts, mti.EPIC(3)))
    joined = torch_reuse.join_chunks(oracle, torch_parts, leading_tokens=3)
    cache = DynamicCache(zip(joined.keys[:, None], joined.values[:, None], strict=True))
    logprobs = oracle(torch.tensor([[7, 8]]), **build_cache_argument(cache)).logits[0].log_softmax(-1)
    np.testing.assert_allclose(scores.logprobs[0], logprobs[[0, 1], [8, 9]], atol=TOLERANCE)


@pytest.mark.parametrize(
    ("repair", "options", "repaired_count"),
    [
        (mti.EPIC(3), {"leading_tokens": 3}, 6),
        (mti.EPIC(12), {"leading_tokens": 12}, 21),
        (mti.CacheBlend(0.1), {"share": 0.1}, 7),
        (mti.CacheBlend(0.001), {"share": 0.001}, 1),
        (mti.CacheBlend(0.3, layer=2), {"share": 0.3, "check_layer": 2}, 23),
    ],
    ids=str,
)
def test_a_policy_equals_pytorch(lm, oracle, parts, torch_parts, repair, options, repaired_count):
    expected = torch_reuse.join_chunks(oracle, torch_parts, **options)
    assert_same_entries(mti.join_chunks(lm, PREFIX, parts, repair), expected)
    table = mti.trace_repair(lm, PREFIX, parts, repair)
    assert table.token.tolist() == LONG + SHORT == [TOKENS[ordinal] for ordinal in table.ordinal]
    assert set(table.ordinal[table.repaired]) == set(expected.ordinals.tolist()) & set(table.ordinal)
    assert table.repaired.sum() == repaired_count


def test_deviations_are_squared_distances_from_a_fresh_read(lm, oracle, parts, torch_parts):
    fresh, moved = torch_reuse.prefill_chunk(oracle, TOKENS), torch_reuse.join_chunks(oracle, torch_parts)
    table = mti.trace_repair(lm, PREFIX, parts, mti.CacheBlend(0.1))
    expected = (fresh.keys[1] - moved.keys[1]).square().sum((0, 2))[table.ordinal.tolist()]
    np.testing.assert_allclose(table.deviation, expected, rtol=1e-3)


@dataclass(frozen=True)
class TiledBackend(Backend):
    """Uses one of the fused kernels whatever the shapes, and splits a pass."""

    kernel_name: str = "cpu"
    prefill_chunk_tokens: int = 16
    selected_kernels: list = field(default_factory=list, compare=False)

    def select_attention_kernel(self, query, source):
        gpu_backend = GpuBackend(supports_triton=True, interpret=jax.default_backend() == "cpu")
        is_cpu = self.kernel_name == "cpu"
        kernel = PromptAttention(1, 8, 16) if is_cpu else gpu_backend.select_attention_kernel(query, source)
        self.selected_kernels.append(kernel)
        return kernel


@pytest.mark.device
@pytest.mark.parametrize("kernel_name", ["cpu", "gpu"])
def test_fused_kernels_take_scattered_ordinals(lm, oracle, parts, torch_parts, kernel_name):
    if kernel_name == "gpu" and import_pallas_triton() is None:
        pytest.skip("this JAX has no Triton backend")
    with use_backend(backend := TiledBackend(kernel_name=kernel_name)):
        cache = mti.join_chunks(lm, PREFIX, parts, mti.EPIC(7))
    assert backend.selected_kernels
    assert all(backend.selected_kernels)
    assert_same_entries(cache, torch_reuse.join_chunks(oracle, torch_parts, leading_tokens=7))


def test_rows_of_a_batch_are_independent(lm, oracle, chunks, parts, torch_parts):
    rows = [[PREFIX, *parts], [[], chunks[1], chunks[1], PREFIX], [SEPARATOR]]
    joined = join_rows(lm, rows, mti.CacheBlend(0.1))
    assert_same_entries(joined.cache, torch_reuse.join_chunks(oracle, torch_parts, share=0.1))
    second_parts = [torch_parts[3], torch_parts[3], PREFIX]
    assert_same_entries(joined.cache, torch_reuse.join_chunks(oracle, second_parts, share=0.1), row=1)
    assert_same_entries(joined.cache, torch_reuse.prefill_chunk(oracle, SEPARATOR), row=2)
    assert (joined.reused.sum(1).tolist(), joined.repaired.sum(1).tolist()) == ([79, 18, 0], [7, 1, 0])


def test_a_cache_as_prefix_keeps_its_entries_and_hidden_spans(lm, oracle, parts, torch_parts):
    prefix = mti.prefill(lm, [PREFIX], capacity=96)
    expected = torch_reuse.join_chunks(oracle, torch_parts, share=0.1)
    for _ in range(2):  # the first call must not donate the prefix or the chunks
        assert_same_entries(mti.join_chunks(lm, prefix, parts, mti.CacheBlend(0.1)), expected)
    cache = mti.join_chunks(lm, prefix.hidden(0, len(PREFIX)), parts, mti.FullRepair())
    values = np.asarray(cache.layers[-1].values)[0, :, len(PREFIX) : len(TOKENS)]
    expected_values = torch_reuse.prefill_chunk(oracle, TOKENS[len(PREFIX) :]).values[-1]
    np.testing.assert_allclose(values, expected_values, atol=TOLERANCE)


def test_a_chunk_keeps_the_influence_of_its_dropped_prefix(lm, oracle):
    embeddings = np.asarray(lm.model.embedder.embed_tokens(np.array(PREFIX)))
    expected = torch_reuse.join_chunks(oracle, [torch_reuse.prefill_chunk(oracle, SHORT, PREFIX)])
    cache = mti.prefill(lm, [PREFIX], capacity=96)
    for prefix in (PREFIX, cache, embeddings, mti.SoftPrompt((9,) * len(PREFIX), embeddings)):
        (chunk,) = mti.prefill_chunks(lm, [SHORT], prefix)
        assert (chunk.tokens, chunk.start) == (tuple(SHORT), len(PREFIX))
        assert_same_entries(mti.join_chunks(lm, None, [chunk]), expected)


@pytest.mark.slow
@pytest.mark.extended
def test_the_gradient_for_a_soft_prefix_equals_finite_differences(lm):
    def compute_loss(embeddings):
        cache = mti.join_chunks(lm, PREFIX, mti.prefill_chunks(lm, [SHORT], embeddings), mti.EPIC(2))
        return cache.layers[-1].keys.sum()

    embeddings, direction = np.random.default_rng(0).normal(size=(2, 3, 32)).astype(np.float32)
    expected = (
        compute_loss(embeddings + 0.005 * direction) - compute_loss(embeddings - 0.005 * direction)
    ) / 0.01
    assert np.vdot(jax.grad(compute_loss)(embeddings), direction) == pytest.approx(float(expected), rel=0.01)


def test_strings_are_read_after_a_bos_that_the_joined_cache_has_once(lm, oracle):
    (chunk,) = mti.prefill_chunks(lm, "a gull")
    tokens = lm.tokenizer("a gull").input_ids
    assert [tiny_models.BOS, *chunk.tokens] == tokens
    assert_same_entries(mti.join_chunks(lm, None, [chunk]), torch_reuse.prefill_chunk(oracle, tokens))
    cache = mti.join_chunks(lm, "so:", [chunk, "</s>", chunk])
    assert lm.tokenizer.decode(cache.tokens[0].tolist()[: int(cache.length[0])]) == "<s>so:a gull</s>a gull"
    assert tiny_models.EOS not in mti.prefill_chunks(lm, "a</s>")[0].tokens


def test_random_repair_depends_only_on_the_seed_and_the_example(lm, parts):
    def select(share, seed=0, example_id=0):
        return join_rows(lm, [parts], mti.RandomRepair(share), seed, ids=[example_id]).repaired[0]

    small, large = select(0.1), select(0.17)
    assert (select(0).sum(), small.sum(), large.sum(), (small & large).sum()) == (0, 7, 13, 7)
    assert (select(0.1, seed=1) != small).any()
    assert (select(0.1, example_id=1) != small).any()
    batched = join_rows(lm, [parts] * 3, mti.RandomRepair(0.1), ids=[4, 0, 1]).repaired
    np.testing.assert_array_equal(batched[1], small)


def test_other_shares_and_chunk_lengths_do_not_recompile(lm, chunks, parts, compilations):
    mti.join_chunks(lm, PREFIX, parts, mti.CacheBlend(0.02))
    other_chunks = mti.prefill_chunks(lm, [LONG[:66], SHORT[:4]])
    compilations.clear()
    mti.join_chunks(lm, PREFIX, parts, mti.CacheBlend(0.1))
    mti.join_chunks(lm, SEPARATOR, [chunks[1], *other_chunks, other_chunks[1]], mti.CacheBlend(0.15))
    assert compilations == []


def test_a_chunk_is_refused_by_another_model_but_not_by_a_copy(lm, chunks, checkpoint, tmp_path):
    edited = mti.WeightAttack(mti.Gaussian(0.1), layers=[1]).applied(lm)
    for other, difference in ((edited, "the weights"), (mti.load(checkpoint("llama3")), "rope_frequencies")):
        with pytest.raises(mti.MTIError, match=f"chunk 0 is from another model.*{difference}"):
            mti.join_chunks(other, None, chunks)
        with pytest.raises(mti.MTIError, match="chunk is from another model"):
            mti.move_chunk(other, chunks[0], 3)
    copy = mti.load(shutil.copytree(checkpoint("llama"), tmp_path / "copy"))
    assert mti.move_chunk(copy, chunks[0], 3).start == 3


class ReturnsIndices(mti.RepairPolicy):
    def select_tokens(self, tokens):
        return np.arange(len(tokens))


def test_bad_input_is_refused(lm, chunks):
    cache, two_rows = mti.join_chunks(lm, PREFIX, chunks), join_rows(lm, [chunks] * 2).cache
    calls = {
        "text 1 is empty": lambda: mti.prefill_chunks(lm, ["a", ""]),
        "text 0 is None": lambda: mti.prefill_chunks(lm, [None]),
        "text 0 has the token id 96": lambda: mti.prefill_chunks(lm, [[96]]),
        "text 0, with any prefix, takes 385": lambda: mti.prefill_chunks(lm, [[3] * 380], PREFIX),
        "prefix has embeddings of size 7": lambda: mti.prefill_chunks(lm, "a", np.zeros((2, 7))),
        r"prefix has the shape \(32,\)": lambda: mti.prefill_chunks(lm, "a", np.zeros(32)),
        "start=-1": lambda: mti.move_chunk(lm, chunks[0], -1),
        "start=315 takes 385 tokens": lambda: mti.move_chunk(lm, chunks[0], 315),
        "chunk is a list": lambda: mti.move_chunk(lm, chunks, 0),
        "holds no Chunk": lambda: mti.join_chunks(lm, None, ["a text"]),
        r"chunks\[1\] is \[Chunk": lambda: mti.join_chunks(lm, None, [chunks[0], chunks]),
        "prefix is 3": lambda: mti.join_chunks(lm, 3, chunks),
        "cache has 2 layers": lambda: mti.join_chunks(lm, replace(cache, layers=cache.layers[1:]), chunks),
        "cache of 2 rows": lambda: mti.join_chunks(lm, two_rows, chunks),
        "prefix is a cache of 2": lambda: mti.prefill_chunks(lm, "a", two_rows),
        "takes 395 tokens": lambda: mti.join_chunks(lm, None, chunks * 5),
        "repair=<class": lambda: mti.join_chunks(lm, None, chunks, mti.EPIC),
        "CacheBlend's layer=3.*0 to 2": lambda: mti.join_chunks(lm, None, chunks, mti.CacheBlend(layer=3)),
        "one bool for each of the 79": lambda: mti.join_chunks(lm, PREFIX, chunks, ReturnsIndices()),
        "seed=-1": lambda: mti.join_chunks(lm, None, chunks, seed=-1),
        "share=1.5": lambda: mti.RandomRepair(1.5),
    }
    for message, call in calls.items():
        with pytest.raises(mti.MTIError, match=message):
            call()
