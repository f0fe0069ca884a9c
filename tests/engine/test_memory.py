"""The memory model, the batch planner, memory limits, and the release of compiled programs."""

import resource
import sys
from contextlib import contextmanager
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import mti_jax as mti
from mti_jax.api import functional
from mti_jax.engine import release
from mti_jax.engine.batching import count_max_rows, plan_batches
from mti_jax.engine.decode_step import create_decode_state
from mti_jax.engine.memory import Workload, count_hook_bytes, estimate_memory
from mti_jax.engine.plan import Plan, StepCounts
from mti_jax.metrics.token_metrics import compare_predictions
from mti_models import device_memory, forward, tape
from mti_models.cache.token_batch import TokenBatch
from mti_models.config import LayerConfig, TransformerConfig
from mti_models.flat_module import flatten_module
from mti_models.layers.token_mixer import LayerOptions
from mti_models.loading.weights import build_abstract_model
from mti_models.ops.backend import get_backend, use_backend
from mti_models.prefill import create_cache
from support.tiny_models import sample_tokens

TOLERANCE = 0.3
LAYER_COUNT = 4

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="concerns the host's memory")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="concerns Linux's limits")


@pytest.fixture(scope="module", params=["gated", "plain"])
def model(request):
    """A model without weights, at sizes where its arrays outweigh XLA's constant overheads."""
    is_gated = request.param == "gated"
    layers = (LayerConfig(8, 2 if is_gated else 8, 64, 0.125),) * LAYER_COUNT
    config = TransformerConfig(32_000, 512, 2048, 4096, layers, "silu", 1e-5, gated_mlp=is_gated)
    return build_abstract_model(config, jnp.float32)


def count_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_allocated_bytes(lowered):
    analysis = lowered.compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes


def build_block_inputs(model, row_count, width, capacity):
    def build():
        ordinals = jnp.zeros((row_count, width), jnp.int32)
        state = model.blocks[0].token_mixer.create_state(row_count, model.dtype).grow_capacity(capacity)
        hidden = jnp.zeros((row_count, width, model.config.hidden_size))
        return hidden, TokenBatch.build(ordinals, ordinals == 0, jnp.zeros(row_count, bool)), state

    return flatten_module(model.blocks[0]), *jax.eval_shape(build)


@pytest.mark.default_xla
@pytest.mark.parametrize(
    ("workload", "width", "writes"),
    [
        (Workload("encode", pass_tokens=1024), 1024, False),
        (Workload("score", 2048, pass_tokens=256), 256, False),
        (Workload("generate", 512, prompt_tokens=256, row_count=16), 256, True),
    ],
    ids=["encode", "score", "prefill"],
)
def test_the_estimate_of_a_block_matches_the_compiled_program(model, workload, width, writes):
    block, hidden, token_batch, state = build_block_inputs(
        model, workload.row_count, width, workload.capacity
    )
    call = forward._BlockCall(LayerOptions(write=writes), skips_padding=writes)
    run_block = forward._run_block_in_place if writes else forward._run_block
    expected = count_allocated_bytes(run_block.lower(call, block, hidden, token_batch, None, state, None))
    if writes:  # a prefill's input is part of `block`, and another pass's of `hidden_states`
        expected += count_bytes(hidden)
    estimate = estimate_memory(model, workload)
    assert estimate.block == pytest.approx(expected, rel=TOLERANCE)
    assert estimate.cache == LAYER_COUNT * count_bytes(state)


@pytest.mark.default_xla
@pytest.mark.parametrize("vocab_chunk_size", [None, 1024])
def test_the_estimate_of_logits_matches_the_compiled_comparison(model, vocab_chunk_size):
    hidden, targets = jax.ShapeDtypeStruct((2, 256, 512), jnp.float32), np.zeros(256, np.int32)
    clean = jax.ShapeDtypeStruct(hidden.shape[1:], jnp.float32)
    with use_backend(replace(get_backend(), max_comparison_rows=256, vocab_chunk_size=vocab_chunk_size)):
        lowered = compare_predictions.lower(model.unembedding, clean, hidden, targets)
        estimate = estimate_memory(model, Workload("score", pass_tokens=256, setting_count=2))
    assert estimate.logits == pytest.approx(count_allocated_bytes(lowered), rel=TOLERANCE)


@pytest.mark.default_xla
@pytest.mark.parametrize("rematerialize", [False, True])
def test_the_estimate_of_a_gradient_matches_the_compiled_tape(model, rematerialize):
    block, hidden, token_batch, state = build_block_inputs(model, 1, 1024, 0)
    static = forward._BlockCall(LayerOptions(), False), None if rematerialize else tape.SAVE_PRODUCTS
    arguments = (block, token_batch, None, state), (hidden, None), None
    outputs, pullback = tape._run_forward.eval_shape(*static, *arguments)
    expected = LAYER_COUNT * count_bytes((outputs, pullback))
    expected += count_allocated_bytes(tape._run_backward.lower(pullback, arguments, outputs))
    estimate = estimate_memory(model, Workload("train", pass_tokens=1024, rematerialize=rematerialize))
    assert estimate.residuals + estimate.block == pytest.approx(expected, rel=TOLERANCE)


def test_the_estimate_of_hook_states_equals_what_init_allocates(lm):
    attack = mti.Attack(mti.Gaussian(1.0), layers=[0, 2], target="both")
    plan = Plan.build(lm, attack, mti.Evict(8, layers=[1, 2]), 0, StepCounts(8, 8))
    state = create_decode_state(plan, create_cache(lm.model, np.zeros(3, np.int32)).grow_capacity(48), True)
    workload = Workload("generate", 48, row_count=3, hook_bytes=count_hook_bytes(lm.model, [plan], True))
    assert estimate_memory(lm.model, workload).hook_states == count_bytes(state.hook_states) > 0


def test_the_estimate_counts_the_vectors_of_images(qwen):
    picture = mti.Picture.of(qwen, np.zeros((64, 64, 3), np.uint8))
    cache = mti.prefill(qwen, np.array([picture.tokens]), capacity=len(picture.tokens), images=picture)
    estimate = estimate_memory(qwen.model, Workload("generate", image_tokens=len(picture.places)))
    assert estimate.image_vectors == 2 * cache.soft.vectors.nbytes  # on the host and on the device


@on_cpu
@pytest.mark.parametrize(
    ("workload", "example_count", "split", "expected"),
    [
        (Workload("generate", 32), 3, "balanced", [(3, 4)]),
        (Workload("generate", 32), 70, "balanced", [(35, 48), (35, 48)]),
        (Workload("score", pass_tokens=32), 5, "balanced", [(5, 6)]),
        (Workload("score", pass_tokens=32, setting_count=9), 16, "balanced", [(8, 8), (8, 8)]),
        (Workload("encode", pass_tokens=32), 35, "full", [(32, 32), (3, 32)]),
        (Workload("generate", 32), 67, "equal", [(34, 34), (33, 34)]),
    ],
)
def test_batches_cover_every_example_once_and_pad_by_repetition(
    model, workload, example_count, split, expected
):
    lengths = np.random.default_rng(0).integers(17, 33, example_count)
    batches = plan_batches(model, lengths, workload, None, split)
    assert [(len(batch.indices), len(batch.padded_indices)) for batch in batches] == expected
    order = np.concatenate([batch.indices for batch in batches])
    assert (sorted(order), list(lengths[order])) == (
        list(range(example_count)),
        sorted(lengths, reverse=True),
    )
    for indices, padded_indices, _ in batches:
        assert (list(padded_indices[: len(indices)]), set(padded_indices)) == (list(indices), set(indices))


def test_the_default_batch_is_the_largest_within_half_of_the_free_memory(lm, monkeypatch):
    workload = Workload("generate", 64, prompt_tokens=48)
    free_bytes = 2 * estimate_memory(lm.model, workload._replace(row_count=11)).total
    monkeypatch.setattr(device_memory, "get_free_memory", lambda: free_bytes)
    assert count_max_rows(lm.model, workload) == 11
    assert count_max_rows(lm.model, workload._replace(cache_copies=5)) < 11


def test_training_batches_depend_on_total_memory_and_not_on_free_memory(lm, monkeypatch):
    workload = Workload("train", pass_tokens=64)
    total_bytes = lm.model.nbytes + 3 * estimate_memory(lm.model, workload._replace(row_count=5)).total
    monkeypatch.setattr(device_memory, "get_total_memory", lambda: total_bytes)
    for free_bytes in (1000, 10**12):
        monkeypatch.setattr(device_memory, "get_free_memory", lambda free_bytes=free_bytes: free_bytes)
        assert count_max_rows(lm.model, workload) == 5


def test_rows_of_padding_do_not_reach_the_table_of_bounds(lm):
    texts, attack = sample_tokens(*[3] * 5), mti.Attack(mti.Gaussian(1.0), layers=[1])
    row_count = 2 * 3 * (4 * 4 + 1)  # steps, layers, and four quantities per head plus the layer's output
    assert mti.bounds(lm, texts, attack)["example"].tolist() == np.repeat(range(5), row_count).tolist()


def test_rows_of_padding_do_not_change_a_calibration(lm):
    texts = sample_tokens(*[12] * 5)
    padded, unpadded = (mti.calibrate(lm, texts, batch_size=size) for size in (5, 1))
    for actual, expected in zip(jax.tree.leaves(padded), jax.tree.leaves(unpadded), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


@on_cpu
@pytest.mark.parametrize(
    ("membership", "mount", "names", "unlimited"),
    [
        ("0::", "cgroup2 cgroup2 rw", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "4:cpu,memory:",
            "cgroup cgroup rw,cpu,memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**63 - 4096,
        ),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize("mount_root", ["/", "/job"])
def test_the_limit_of_an_ancestor_cgroup_applies(
    tmp_path, monkeypatch, membership, mount, names, unlimited, mount_root
):
    (tmp_path / "cgroup").write_text(f"1:pids:/other\n{membership}/job/step\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {mount_root} {tmp_path}/fs rw shared:9 - {mount}\n")
    job = tmp_path / "fs" / ("job" if mount_root == "/" else "")
    for directory, limit in ((job, 5_000_000), (job / "step", unlimited)):
        directory.mkdir(parents=True)
        (directory / names[0]).write_text(f"{limit}\n")
        (directory / names[1]).write_text("3000000\n")
        (directory / "memory.stat").write_text(f"anon 2500000\n{names[2]} 500000\n")
    monkeypatch.setattr(device_memory, "_PROC_DIRECTORY", tmp_path)
    assert (device_memory.get_total_memory(), device_memory.get_free_memory()) == (5_000_000, 2_500_000)


@contextmanager
def limit_process(kind, extra_bytes):
    usage = psutil.Process().memory_info()
    limit, previous = (
        (usage.vms if kind == resource.RLIMIT_AS else usage.data) + extra_bytes,
        resource.getrlimit(kind),
    )
    resource.setrlimit(kind, (limit, previous[1]))
    try:
        yield limit
    finally:
        resource.setrlimit(kind, previous)


@on_cpu
@on_linux
@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA], ids=["as", "data"])
def test_process_limits_apply(kind):
    host_bytes = device_memory.get_total_memory()
    with limit_process(kind, 2**28) as limit:
        assert device_memory.get_total_memory() == min(limit, host_bytes)
        assert device_memory.get_free_memory() == pytest.approx(2**28, rel=0.1)


@on_cpu
@on_linux
@pytest.mark.parametrize("token_count", [0, 4], ids=["in the result", "in a dependent computation"])
def test_a_failed_allocation_is_an_error_that_names_the_setting(lm, token_count):
    tokens = np.ones((8, token_count), np.int32)
    expected = pytest.raises(
        mti.MTIError, match=r"out of memory \(.* bytes\); use fewer rows, or a lower capacity"
    )
    with limit_process(resource.RLIMIT_AS, 2**31), expected:
        mti.prefill(lm, tokens, capacity=2**27)
    assert mti.prefill(lm, tokens, capacity=8).capacity == 8


def test_the_outermost_call_names_the_remedy_and_other_errors_pass(lm, monkeypatch):
    def raise_error(*arguments, **options):
        raise error

    cache = mti.prefill(lm, np.ones((1, 0), np.int32), capacity=8)
    monkeypatch.setattr(functional, "apply_edits_once", raise_error)
    corrupt = release.guard_memory("lower batch_size")(lambda: mti.corrupt(lm, cache, None))
    error = MemoryError()
    with pytest.raises(mti.MTIError, match=r"^out of memory \(MemoryError\); lower batch_size$"):
        corrupt()
    error = jax.errors.JaxRuntimeError("INTERNAL: a kernel failed")
    with pytest.raises(jax.errors.JaxRuntimeError):
        corrupt()


def test_a_reply_needs_memory_for_its_copy_of_the_cache(chat_lm, monkeypatch):
    chat = mti.Conversation(chat_lm, rows=4, capacity=128).tell("well?").read()
    cache_bytes = count_bytes(chat.cache.layers)
    monkeypatch.setattr(device_memory, "get_free_memory", lambda: cache_bytes // 2)
    with pytest.raises(mti.MTIError, match="use fewer rows"):
        chat.reply(2)


@pytest.fixture
def grow_cache(lm, monkeypatch):
    """A public call that compiles new programs for each capacity, starting from none."""
    jax.clear_caches()
    counts = release._Counts(0, release.count_programs(), release.count_memory_maps())
    monkeypatch.setattr(release, "_counts", counts)
    return lambda capacity: mti.prefill(lm, np.ones((1, 0), np.int32), capacity=capacity)


@pytest.mark.parametrize(
    ("name", "value"),
    [("_MAX_PROGRAM_COUNT", 16), pytest.param("get_total_memory", lambda: 192_000_000, marks=on_cpu)],
)
def test_programs_are_released_when_there_are_too_many(grow_cache, monkeypatch, name, value):
    monkeypatch.setattr(release, name, value)
    baseline, counts = release.count_programs(), []
    for capacity in range(1, 21):
        grow_cache(capacity)
        counts.append(release.count_programs() - baseline)
    assert max(counts) <= 16 + counts[0] < counts[0] + 19 * (counts[1] - counts[0])


@on_cpu
@on_linux
def test_programs_are_released_before_the_limit_on_memory_maps(grow_cache, monkeypatch):
    limit = release.count_memory_maps() + 150
    monkeypatch.setattr(release, "_read_map_limit", lambda: limit)
    with release.retain_programs():
        for capacity in range(1, 21):
            grow_cache(capacity)
    assert release.count_memory_maps() > limit
    for capacity in range(1, 21):
        grow_cache(capacity)
        assert release.count_memory_maps() < limit


def test_repeated_calls_below_the_limits_compile_nothing(grow_cache, compilations):
    for _ in range(2):
        compilations.clear()
        for capacity in range(1, 9):
            grow_cache(capacity)
    assert compilations == []


def test_nothing_is_released_while_an_enclosing_jit_traces(grow_cache, monkeypatch):
    grow_cache(1)
    program_count = release.count_programs()
    monkeypatch.setattr(release, "_MAX_PROGRAM_COUNT", 0)
    jax.eval_shape(release.release_excess_programs)
    assert release.count_programs() == program_count
    release.release_excess_programs()
    assert release.count_programs() < program_count


@pytest.mark.parametrize(("free_ratio", "expected_count"), [(2, 0), (0.5, 1)])
def test_the_heap_is_trimmed_once_the_process_holds_more_than_is_free(
    monkeypatch, free_ratio, expected_count
):
    free_bytes, calls = free_ratio * psutil.Process().memory_info().rss, []
    monkeypatch.setattr(device_memory, "_get_free_host_memory", lambda: free_bytes)
    monkeypatch.setattr(device_memory, "trim_heap", lambda: calls.append(None))
    device_memory.require_host_memory(1, "one byte", "")
    assert len(calls) == expected_count
