"""The semantics of a step, against a PyTorch loop that edits its cache directly."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import mti_jax as mti
from benchmarks import torch_loop
from support import tiny_models, torch_edits
from support.torch_edits import build_rotation, edit

pytestmark = pytest.mark.device

TEXTS = tiny_models.sample_tokens(14, 9, 12)
LAST_3 = slice(-3, None)


def chain_edits(*edits):
    return lambda cache, step: [apply(cache, step) for apply in edits]


CASES = {
    "none": (None, torch_edits.skip_edit),
    "defaults": (mti.Attack(mti.Rotation(20)), edit(build_rotation(20), range(3))),
    "head": (
        mti.Attack(
            mti.Rotation(70), layers=[0, 2], heads=[1], positions=mti.Last(3), schedule=mti.Every(3, start=1)
        ),
        edit(build_rotation(70), [0, 2], LAST_3, slice(1, 2), when=lambda step: step % 3 == 1),
    ),
    "span": (
        mti.Attack(
            mti.Zeroing(1), layers=[1], positions=mti.Span(1, 4), schedule=mti.Once(3), target="values"
        ),
        edit(torch.zeros_like, [1], slice(1, 4), targets=["values"], when=lambda step: step == 3),
    ),
    "function": (
        mti.Attack(
            mti.SignFlip(1), layers=[1], schedule=lambda step: step in (2, 5) and step > 0, target="both"
        ),
        edit(torch.neg, [1], targets=["keys", "values"], when=lambda step: step in (2, 5)),
    ),
    "list": (
        [mti.Attack(lambda x, key: x + 0.5, layers=[1]), mti.Attack(mti.Rotation(90), positions=mti.Last(3))],
        chain_edits(edit(lambda x: x + 0.5, [1]), edit(build_rotation(90), range(3), LAST_3)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_scores_and_greedy_tokens_match_the_pytorch_loop(lm, oracle, name):
    attack, reference_edit = CASES[name]
    scores = mti.score(lm, TEXTS, attack)
    generated = mti.generate(lm, TEXTS, attack, max_new_tokens=8, eos_ids=[])
    for index, tokens in enumerate(TEXTS):
        logprobs, kl = torch_edits.score(oracle, tokens, reference_edit)
        np.testing.assert_allclose(scores.logprobs[index], logprobs, atol=1e-4)
        np.testing.assert_allclose(scores.kl[index], kl, atol=1e-4)
        np.testing.assert_allclose(
            scores.clean_logprobs[index],
            torch_edits.score(oracle, tokens, torch_edits.skip_edit)[0],
            atol=1e-4,
        )
        assert generated.tokens[index] == torch_edits.generate(oracle, tokens, reference_edit, 8)
        assert (kl.max() > 0.01) == (attack is not None)


def test_a_prompt_is_prefilled_clean_and_sets_each_rows_step_zero(lm, oracle):
    attack, reference_edit = CASES["head"]
    prompt_lengths = [6, 1, 4]
    prompts, continuations = zip(
        *(
            (text[:prompt_length], text[prompt_length:])
            for text, prompt_length in zip(TEXTS, prompt_lengths, strict=True)
        ),
        strict=True,
    )
    scores = mti.score(lm, continuations, attack, prompt=prompts)
    for index, prompt_length in enumerate(prompt_lengths):
        np.testing.assert_allclose(
            scores.logprobs[index],
            torch_edits.score(oracle, TEXTS[index], reference_edit, prompt_length)[0],
            atol=1e-4,
        )


def test_during_prompt_counts_steps_from_the_first_token(lm, oracle):
    attack = mti.Attack(mti.Rotation(70), positions=mti.Last(3), schedule=mti.Every(2), during_prompt=True)
    reference_edit = edit(build_rotation(70), range(3), LAST_3, when=lambda step: step % 2 == 0)
    scores = mti.score(lm, [text[5:] for text in TEXTS], attack, prompt=[text[:5] for text in TEXTS])
    generated = mti.generate(lm, TEXTS, attack, max_new_tokens=4, eos_ids=[])
    for index, tokens in enumerate(TEXTS):
        np.testing.assert_allclose(
            scores.logprobs[index], torch_edits.score(oracle, tokens, reference_edit)[0][4:], atol=1e-4
        )
        cache, sequence = torch_loop.prefill(oracle, torch.zeros(1, 0)), list(tokens)
        for step in range(len(tokens) + 3):
            if step:
                reference_edit(cache, step)
            next_token = torch_loop.step(oracle, torch.tensor([sequence[step]]), cache).argmax().item()
            sequence += [next_token] if step + 1 == len(sequence) else []
        assert generated.tokens[index] == sequence[len(tokens) :]


def test_once_mode_corrupts_each_entry_once(lm, oracle):
    attack = mti.Attack(mti.Rotation(70), layers=[1], positions=mti.Last(3), mode="once")
    first_edit, later_edit = (edit(build_rotation(70), [1], slice(start, None)) for start in (-3, -1))
    expected, _ = torch_edits.score(
        oracle, TEXTS[0], lambda cache, step: (later_edit if step else first_edit)(cache, step), 6
    )
    np.testing.assert_allclose(
        mti.score(lm, TEXTS[0][6:], attack, prompt=TEXTS[0][:6]).logprobs[0], expected, atol=1e-4
    )


def test_a_transient_change_is_reverted_but_later_attacks_persist(lm, oracle):
    transient_attack = mti.Attack(mti.Rotation(70), layers=[1], positions=mti.Last(3), mode="transient")
    persistent_attack = mti.Attack(lambda x, key: x + 0.2, layers=[1])
    shift, saved_keys = edit(lambda x: x + 0.2, [1]), []

    def reference_edit(cache, step):
        keys = cache.layers[1].keys
        if saved_keys:
            keys[:, :, :-1] = saved_keys.pop()
        saved_keys.append(keys + 0.2)
        chain_edits(edit(build_rotation(70), [1], LAST_3), shift)(cache, step)

    expected, _ = torch_edits.score(oracle, TEXTS[0], reference_edit)
    np.testing.assert_allclose(
        mti.score(lm, TEXTS[0], [transient_attack, persistent_attack]).logprobs[0], expected, atol=1e-4
    )
    saved_keys.clear()
    generated = mti.generate(
        lm, TEXTS[0], [transient_attack, persistent_attack], max_new_tokens=8, eos_ids=[]
    )
    assert generated.tokens[0] == torch_edits.generate(oracle, TEXTS[0], reference_edit, 8)


@pytest.mark.parametrize("skip_first", [False, True])
def test_most_attended_ranks_by_the_attacked_runs_previous_step(lm, oracle, skip_first):
    attack = mti.Attack(mti.SignFlip(1), layers=[1], positions=mti.MostAttended(2, skip_first=skip_first))
    scores = mti.score(
        lm, [text[5:] for text in TEXTS], attack, prompt=[text[:5] for text in TEXTS], trace=True
    )
    for index, tokens in enumerate(TEXTS):
        cache = torch_loop.prefill(oracle, torch.zeros(1, 0))
        input_tokens = tokens[:4]
        expected_positions = []
        for token in tokens[4:-1]:
            weights = (
                oracle(torch.tensor([input_tokens]), cache=cache, output_attentions=True)
                .attentions[1][0, :, -1]
                .mean(0)
            )
            expected_positions.append(
                sorted((weights[int(skip_first) :].topk(2).indices + skip_first).tolist())
            )
            cache.layers[1].keys[:, :, expected_positions[-1]] *= -1
            input_tokens = [token]
        trace = scores.trace.query(f"example == {index} and head == 0")
        assert trace.groupby("step").position.agg(list).tolist() == expected_positions


def test_random_positions_are_distinct_uniform_and_resampled(lm):
    attack = mti.Attack(mti.Gaussian(0.1), layers=[0], heads=[0], positions=mti.Random(3))
    trace = mti.score(lm, tiny_models.sample_tokens(*[12] * 80), attack, trace=True).trace
    counts = trace.groupby(["example", "step"]).position.nunique().reset_index()
    assert (counts.position == np.minimum(counts.step, 3)).all()
    assert (trace.position < trace.step).all()
    frequencies = trace.query("step >= 6 and position < 6").position.value_counts(normalize=True)
    np.testing.assert_allclose(frequencies, 1 / 6, atol=0.04)


def test_selectors_see_only_what_the_query_can_read(checkpoint):
    lm, oracle = mti.load(checkpoint("mistral")), torch_loop.load(checkpoint("mistral"))  # a window of 6
    scores = mti.score(lm, TEXTS[0], mti.Attack(mti.Rotation(30), layers=[1]), trace=True)
    assert scores.trace.query("step == 10 and head == 0").position.tolist() == [5, 6, 7, 8, 9]
    np.testing.assert_allclose(
        scores.logprobs[0], torch_edits.score(oracle, TEXTS[0], edit(build_rotation(30), [1]))[0], atol=1e-4
    )

    cache = mti.prefill(lm, [TEXTS[0][:8]], capacity=9).hidden(6, 7)
    keys = mti.corrupt(lm, cache, mti.Attack(mti.Zeroing(), positions=mti.Last(2))).layers[0].keys
    assert jnp.flatnonzero((keys[0, 0, :8] == 0).all(-1)).tolist() == [5, 7]


def test_the_trace_holds_each_change_as_stored(checkpoint):
    lm = mti.load(checkpoint("llama"), dtype="bfloat16")
    attack = mti.Attack(
        mti.Gaussian(0.004), layers=[2], heads=[1], positions=mti.Span(2, 4), schedule=mti.Every(2)
    )
    trace = mti.generate(lm, TEXTS[0], attack, max_new_tokens=4, eos_ids=[], trace=True).trace
    locations = trace[["example", "step", "attack", "layer", "target", "head", "position"]].values.tolist()
    assert locations == [[0, step, 0, 2, "keys", 1, position] for step in (0, 2) for position in (2, 3)]

    caches = [mti.prefill(lm, [TEXTS[0][:-1]], capacity=32)]
    for step in (0, 2):
        caches.append(mti.corrupt(lm, caches[-1], attack, step=step))
    keys = np.array([cache.layers[2].keys[0, 1, 2:4] for cache in caches], np.float64)
    assert (np.diff(keys, axis=0) == 0).mean() > 0.2  # much of this noise is lost in the cast
    np.testing.assert_allclose(trace.norm, np.linalg.norm(np.diff(keys, axis=0), axis=-1).ravel(), rtol=1e-5)
    np.testing.assert_allclose(
        trace.total_norm, np.linalg.norm(keys[1:] - keys[0], axis=-1).ravel(), rtol=1e-5
    )


def test_a_huge_change_has_a_finite_norm(lm):
    attack = mti.Attack(lambda x, key: x.at[0].set(1e30), layers=[2], schedule=mti.Once(2))
    np.testing.assert_allclose(mti.score(lm, TEXTS[0], attack, trace=True).trace.norm, 1e30, rtol=1e-5)
