"""Block faults, against block-by-block edits of NumPy arrays and of a transformers cache."""

import json
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import mti_jax as mti
from benchmarks import torch_loop
from support import tiny_models, torch_edits

BLOCK_SIZE = 3
LENGTHS = (14, 7, 11)  # each has a partial last block
TEXTS = tiny_models.sample_tokens(*LENGTHS)
DONORS = tiny_models.sample_tokens(8, 12, 11, seed=1)  # the first is shorter than its text
FAULTS = {
    "zeroed": partial(mti.ZeroedBlocks, block_size=BLOCK_SIZE),
    "stale": partial(mti.StaleBlocks, block_size=BLOCK_SIZE),
    "swapped": partial(mti.SwappedBlocks, block_size=BLOCK_SIZE),
    "foreign": partial(mti.ForeignBlocks, DONORS, block_size=BLOCK_SIZE),
}
BLOCKS = [1, 2, 3, 4]
PARTNERS = {1: 2, 2: 1, 3: 4, 4: 3}
WIDER_MARKS = [pytest.mark.slow, pytest.mark.extended]


def mark_wider(values, default_values):
    return [pytest.param(value, marks=[] if value in default_values else WIDER_MARKS) for value in values]


def compute_faulty_vectors(name, vectors, donor_vectors, first_visible=0):
    """Return the new value of each overwritten entry, by ordinal. Arrays are (heads, slots, dim)."""
    length, updates = vectors.shape[1], {}
    for block in BLOCKS:
        for offset in range(BLOCK_SIZE):
            ordinal = block * BLOCK_SIZE + offset
            source = {"stale": block - 1, "swapped": PARTNERS.get(block)}.get(
                name, block
            ) * BLOCK_SIZE + offset
            if min(ordinal, source) < first_visible or max(ordinal, source) >= length:
                continue
            if name == "foreign":
                updates[ordinal] = donor_vectors[:, ordinal % donor_vectors.shape[1]]
            else:
                updates[ordinal] = vectors[:, source] * (name != "zeroed")
    return updates


def build_torch_edit(name, oracle, donor, targets, window=None):
    """Return an edit that overwrites each faulty entry of layer 1 once."""
    with torch.inference_mode():
        cache = torch_loop.prefill(oracle, torch.tensor([donor]))
    overwritten = set()

    def apply(stored_cache, step):
        for target in targets if stored_cache.get_seq_length() else ():
            vectors, donor_vectors = (getattr(item.layers[1], target)[0] for item in (stored_cache, cache))
            first_visible = vectors.shape[1] - window + 1 if window else 0
            updates = compute_faulty_vectors(name, vectors, donor_vectors, first_visible=first_visible)
            for ordinal, update in updates.items():
                if (target, ordinal) not in overwritten:
                    vectors[:, ordinal] = update
                    overwritten.add((target, ordinal))

    return apply


def list_hit_entries(trace):
    return sorted(map(tuple, trace[["example", "position"]].drop_duplicates().values.tolist()))


@pytest.fixture(scope="module")
def cache(lm):
    return mti.prefill(lm, [row + [5] * (14 - len(row)) for row in TEXTS], LENGTHS, capacity=16)


@pytest.mark.parametrize("name", FAULTS)
def test_corrupt_overwrites_exactly_the_listed_blocks(lm, cache, name):
    corrupted = mti.corrupt(lm, cache, mti.Attack(FAULTS[name](blocks=BLOCKS)))
    donors = mti.prefill(lm, [row + [5] * (14 - len(row)) for row in DONORS], [8, 12, 11], capacity=16)
    for layers in zip(cache.layers, donors.layers, corrupted.layers, strict=True):
        for target in ("keys", "values"):
            before, donor_vectors, after = (np.asarray(getattr(layer, target)) for layer in layers)
            expected = before.copy()
            for row, length in enumerate(LENGTHS):
                donor = donor_vectors[row, :, : len(DONORS[row])]
                for ordinal, update in compute_faulty_vectors(name, before[row, :, :length], donor).items():
                    expected[row, :, ordinal] = update
            np.testing.assert_allclose(after, expected, rtol=0, atol=1e-5 * (name == "foreign"))


@pytest.mark.parametrize("name", mark_wider(FAULTS, ["swapped"]))
@pytest.mark.parametrize("model_name", mark_wider(["llama", "mistral"], ["llama"]))
def test_scores_equal_those_of_an_edited_transformers_cache(checkpoint, model_name, name):
    lm, oracle = (
        mti.load(checkpoint(model_name)),
        torch_loop.load(checkpoint(model_name), "eager"),
    )
    window = lm.config.layers[1].window
    target = "values" if name == "swapped" and not window else "both"
    scores = mti.score(lm, TEXTS, mti.Attack(FAULTS[name](blocks=BLOCKS), layers=[1], target=target))
    targets = ["keys", "values"] if target == "both" else [target]
    for logprobs, text, donor in zip(scores.logprobs, TEXTS, DONORS, strict=True):
        expected, _ = torch_edits.score(oracle, text, build_torch_edit(name, oracle, donor, targets, window))
        np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    assert scores.kl[0].max() > 1e-3


def test_stale_blocks_copy_from_age_blocks_earlier_and_outside_the_positions(lm, cache):
    attack = mti.Attack(FAULTS["stale"](age=2), layers=[0], positions=mti.Span(4, 10))
    expected = np.array(cache.layers[0].keys)
    for row, length in enumerate(LENGTHS):
        expected[row, :, 6 : min(length, 10)] = cache.layers[0].keys[row, :, : min(length, 10) - 6]
    np.testing.assert_array_equal(mti.corrupt(lm, cache, attack).layers[0].keys, expected)


@pytest.mark.slow
@pytest.mark.extended
def test_swapping_keys_and_values_together_leaves_the_scores(lm):
    scores = mti.score(lm, TEXTS, mti.Attack(FAULTS["swapped"]()))
    assert (scores.metrics["relative_norm"] > 0.5).all()
    np.testing.assert_allclose(np.hstack(scores.logprobs), np.hstack(scores.clean_logprobs), atol=1e-4)


def test_random_blocks_are_whole_independent_and_equal_in_all_layers_and_steps(lm):
    cache = mti.prefill(lm, tiny_models.sample_tokens(*[128] * 8), capacity=128)

    def find_zeroed_blocks(rate, **options):
        layers = mti.corrupt(lm, cache, mti.Attack(mti.ZeroedBlocks(rate, block_size=2)), **options).layers
        is_zero = np.array([[layer.keys, layer.values] for layer in layers]).reshape(6, 8, 2, 64, -1) == 0
        np.testing.assert_array_equal(is_zero.all((0, 2, 4)), is_zero.any((0, 2, 4)))
        return is_zero.all((0, 2, 4))

    zeroed = find_zeroed_blocks(0.3)
    assert stats.binomtest(zeroed.sum(), zeroed.size, 0.3).pvalue > 0.001
    np.testing.assert_array_equal(find_zeroed_blocks(0.3, step=5), zeroed)
    assert (find_zeroed_blocks(0.6) >= zeroed).all()
    for other in (find_zeroed_blocks(0.3, seed=1), np.roll(zeroed, 1, 0), np.roll(zeroed, 1, 1)):
        assert stats.binomtest((zeroed & other).sum(), zeroed.sum(), 0.3).pvalue > 0.001

    expected = np.array(cache.layers[0].values).reshape(8, 2, 64, -1)
    for row, blocks in enumerate(map(np.flatnonzero, zeroed)):
        for first, second in zip(blocks[::2], blocks[1::2], strict=False):
            expected[row, :, [first, second]] = expected[row, :, [second, first]]
    swapped = mti.corrupt(lm, cache, mti.Attack(mti.SwappedBlocks(0.3, block_size=2), layers=[0]))
    np.testing.assert_array_equal(swapped.layers[0].values.reshape(expected.shape), expected)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("name", FAULTS)
def test_the_batch_size_does_not_change_the_result(lm, name):
    attack = mti.Attack(FAULTS[name](0.7), layers=[1], target="values")
    batched, single = (mti.score(lm, TEXTS, attack, batch_size=size) for size in (None, 1))
    np.testing.assert_allclose(np.hstack(batched.logprobs), np.hstack(single.logprobs), atol=1e-4)
    assert np.hstack(batched.kl).max() > 1e-3


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("name", FAULTS)
def test_generate_agrees_with_score_and_with_a_conversation(lm, name):
    attack = mti.Attack(FAULTS[name](0.7), layers=[1], target="values")
    generated = mti.generate(lm, TEXTS, attack, max_new_tokens=5, eos_ids=[], trace=True)
    scores = mti.score(lm, generated.tokens, attack, prompt=TEXTS, trace=True)
    assert list_hit_entries(generated.trace) == list_hit_entries(scores.trace) != []
    reply = mti.Conversation(lm, attack, rows=3, capacity=32).append(TEXTS).reply(5)
    assert reply.tokens == generated.tokens != mti.generate(lm, TEXTS, max_new_tokens=5, eos_ids=[]).tokens


@pytest.mark.parametrize("name", mark_wider(FAULTS, ["swapped"]))
def test_checksum_reports_the_faulty_entries_and_restores_the_clean_scores(lm, name):
    attack = mti.Attack(FAULTS[name](0.7), layers=[1])
    scores = mti.score(lm, TEXTS, attack, defense=mti.Checksum(), trace=True)
    assert list_hit_entries(scores.alarms) == list_hit_entries(scores.trace[scores.trace.norm != 0]) != []
    np.testing.assert_allclose(np.hstack(scores.logprobs), np.hstack(scores.clean_logprobs), atol=1e-4)


@pytest.mark.parametrize("name", FAULTS)
def test_verify_cache_names_exactly_the_changed_blocks(lm, cache, name):
    options = {"key": b"a test key of 16 bytes or more", "tokens": TEXTS, "model_id": "tiny"}
    manifest = mti.seal_cache(cache, block_size=BLOCK_SIZE, **options)
    corrupted = mti.corrupt(lm, cache, mti.Attack(FAULTS[name](blocks=[1, 3]), layers=[1, 2]))
    # Row 1 has no block 3, and so no partner for a swap.
    row_blocks = [[1, 3], [] if name == "swapped" else [1], [1, 3]]
    expected = [
        (layer, row, block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, LENGTHS[row]), "changed", "entries")
        for row, blocks in enumerate(row_blocks)
        for layer in (1, 2)
        for block in blocks
    ]
    assert mti.verify_cache(corrupted, manifest, **options) == expected


@pytest.mark.parametrize(
    "axes",
    [
        {"rate": [0.4, 0.8], "block_size": [2, 3]},
        pytest.param({"blocks": [1, 3], "age": [1]}, marks=WIDER_MARKS),
    ],
)
def test_a_sweep_equals_its_settings_scored_alone(lm, axes):
    kl = mti.sweep(lm, TEXTS, mti.Attack(FAULTS["stale"](), layers=[1]), over=axes)["kl"]
    for values in pd.MultiIndex.from_product(axes.values()):
        setting = dict(zip(axes, values, strict=True))
        expected = mti.score(lm, TEXTS, mti.Attack(FAULTS["stale"](**setting), layers=[1])).metrics["kl"]
        np.testing.assert_allclose(kl.sel(setting).values.ravel(), expected, atol=1e-5)


def test_a_traced_block_size_may_exceed_the_cache(lm, cache):
    @jax.jit
    def swap_values(block_size):
        attack = mti.Attack(mti.SwappedBlocks(block_size=block_size), layers=[0])
        return mti.corrupt(lm, cache, attack).layers[0].values

    np.testing.assert_array_equal(swap_values(2**31 - 1), cache.layers[0].values)
    np.testing.assert_array_equal(swap_values(2)[:, :, :2], cache.layers[0].values[:, :, 2:4])


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning")
def test_the_command_line_and_an_experiment_file_equal_the_python_api(lm, run_cli, tmp_path):
    notation = "ForeignBlocks('a boat', 0.7, blocks=range(1, 4), block_size=2)"
    attack = mti.Attack(mti.ForeignBlocks("a boat", 0.7, blocks=[1, 2, 3], block_size=2))
    code, output = run_cli(
        "generate", lm.name, "so wet, so", "--attack", notation, "--max-new-tokens", 5, "--json"
    )
    assert code == 0, output
    clean, attacked = (
        mti.generate(lm, "so wet, so", item, max_new_tokens=5).texts[0] for item in (None, attack)
    )
    assert attacked != clean
    assert json.dumps(attacked) in output

    pd.DataFrame({"sentence": ["a gull", "so wet, so"], "label": [0, 1]}).to_csv(tmp_path / "sst2.csv")
    (path := tmp_path / "faults.yaml").write_text(f"model: {lm.name}\ntask: sst2\nattack: {notation}")
    for options in (["--dry-run"], ["--out", tmp_path / "out"]):
        code, output = run_cli("run", path, "--data-dir", tmp_path, *options)
        assert code == 0, output
    expected = mti.evaluate(lm, "sst2", attack, data=tmp_path / "sst2.csv").rows
    assert (expected["kl"] > 0).all()
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out/rows.parquet")[expected.columns], expected)


@pytest.mark.parametrize(
    ("build_fault", "options", "message"),
    [
        (lambda: mti.ZeroedBlocks(1.5), {}, "rate=1.5 is not allowed"),
        (lambda: mti.ZeroedBlocks(block_size=0), {}, "block_size=0 is not allowed"),
        (lambda: mti.ZeroedBlocks(blocks=[]), {}, r"blocks=\[\] selects nothing"),
        (lambda: mti.ZeroedBlocks(blocks=[-1]), {}, "block=-1 is not allowed"),
        (lambda: mti.ZeroedBlocks(blocks=[2**31 - 1]), {}, "block_size=16 it finds only blocks 0 to 0"),
        (lambda: FAULTS["zeroed"](blocks=[0]), {"positions": mti.Span(3, 7)}, "finds only blocks 1 to 2"),
        (lambda: mti.ZeroedBlocks(), {"target": "state"}, 'target="state" is not allowed with ZeroedBlocks'),
        (lambda: mti.StaleBlocks(), {}, "never read: StaleBlocks needs block 1 or a later one"),
        (lambda: mti.StaleBlocks(blocks=[1], age=2), {}, "block 1 has no source"),
        (lambda: mti.SwappedBlocks(blocks=[1, 1]), {}, "an even number of distinct indices"),
        (lambda: mti.SwappedBlocks(blocks=[0, 1]), {}, r"never read: SwappedBlocks needs blocks=\[0, 1\]"),
        (lambda: mti.ForeignBlocks(DONORS[:2]), {}, "example 2 has no donor: ForeignBlocks has 2"),
    ],
)
def test_an_invalid_fault_is_refused(lm, build_fault, options, message):
    with pytest.raises(mti.MTIError, match=message):
        mti.score(lm, TEXTS, mti.Attack(build_fault(), **options))


def test_a_fault_is_refused_on_weights(lm):
    with pytest.raises(mti.MTIError, match=r"ZeroedBlocks .* can't corrupt weights"):
        mti.WeightAttack(mti.ZeroedBlocks()).applied(lm)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("model_name", ["gpt2", "gemma3", "gpt_oss", "deepseek-v2-lite", "qwen3.5", "t5"])
def test_each_kind_of_cache_runs_the_faults(checkpoint, model_name):
    lm = mti.load(checkpoint(model_name))
    faults = [mti.Attack(FAULTS[name](0.5), target="values") for name in FAULTS]
    if model_name == "t5":
        with pytest.raises(mti.MTIError, match="ForeignBlocks needs a decoder"):
            mti.score(lm, TEXTS, faults.pop(), prompt=DONORS)
    scores = mti.score(lm, TEXTS, faults, prompt=DONORS)
    assert 1e-5 < np.hstack(scores.kl).max() < np.inf
