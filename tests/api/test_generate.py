from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from scipy import stats
from transformers import LlamaTokenizer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import mti_jax as mti
from mti_jax.engine.sampling import Sampler
from mti_models.ops.backend import get_backend
from support import tiny_models, torch_edits
from support.executables import release_executables

pytestmark = pytest.mark.device

PROMPTS = tiny_models.sample_tokens(3, 40, 1, 17, 9)
NOISE = mti.Attack(mti.Gaussian(0.5), layers=[1], positions=mti.Random(3))


def test_batching_and_padding_change_neither_samples_nor_tokens(lm):
    options = {"max_new_tokens": 6, "temperature": 0.8, "top_k": 20, "seed": 4, "eos_ids": []}
    batched = mti.generate(lm, PROMPTS, NOISE, **options)
    assert mti.generate(lm, PROMPTS, NOISE, batch_size=1, **options) == batched
    assert mti.generate(lm, PROMPTS, NOISE, trace=True, **options).tokens == batched.tokens
    assert mti.generate(lm, PROMPTS, NOISE, **options | {"seed": 5}) != batched


def test_an_attack_does_not_disturb_the_sampling_stream(lm):
    zero_noise = mti.Attack(mti.Gaussian(0), layers=[1], positions=mti.Random(3))
    sampled = mti.generate(lm, [PROMPTS[0]] * 2, temperature=1.0)
    assert mti.generate(lm, [PROMPTS[0]] * 2, zero_noise, temperature=1.0) == sampled
    assert sampled.tokens[0] != sampled.tokens[1]


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(None, None), (5, None), (None, 0.6), (8, 0.8), (1000, 1.0), (1, None)]
)
def test_sampling_follows_transformers_distribution(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=(1, 20)).astype(np.float32)
    warped = TemperatureLogitsWarper(0.7)(None, torch.tensor(logits))
    warped = TopKLogitsWarper(top_k)(None, warped) if top_k else warped
    expected = (TopPLogitsWarper(top_p)(None, warped) if top_p else warped).double().softmax(-1)[0].numpy()
    samples = Sampler(0.7, top_k, top_p)(
        jax.numpy.tile(logits, (20000, 1)), jax.random.split(jax.random.key(0), 20000)
    )
    counts, kept = np.bincount(samples, minlength=20), expected > 0
    assert (counts > 0).tolist() == kept.tolist()
    assert kept.sum() == 1 or stats.chisquare(counts[kept], 20000 * expected[kept]).pvalue > 0.001


def test_each_row_ends_before_any_eos_and_nothing_fires_after(lm):
    unstopped = mti.generate(lm, PROMPTS, NOISE, max_new_tokens=8, eos_ids=[]).tokens
    eos_ids = (unstopped[0][0], unstopped[1][4])
    expected = [
        next((row[:index] for index, token in enumerate(row) if token in eos_ids), row) for row in unstopped
    ]
    stopped = mti.generate(replace(lm, eos_ids=eos_ids), PROMPTS, NOISE, max_new_tokens=8, trace=True)
    assert stopped.tokens == expected
    assert stopped.stopped_by == ["length" if len(row) == 8 else "eos" for row in expected]
    assert stopped.trace.groupby("example").step.max().tolist() == [min(len(row), 7) for row in expected]


def test_the_loop_stops_when_every_row_has_ended(lm):
    steps = []

    class StepCounter(mti.Intervention):
        def observe(self, state, entries, site):
            jax.debug.callback(steps.append, site.step)

    first_tokens = mti.generate(lm, PROMPTS[0], max_new_tokens=1).tokens[0]
    mti.generate(lm, PROMPTS[0], defense=StepCounter(layers=[0]), max_new_tokens=50, eos_ids=first_tokens)
    jax.effects_barrier()
    assert len(steps) == 1


def test_non_finite_logits_end_a_row_and_are_never_token_zero(lm):
    nan_attack = mti.Attack(
        lambda x, key: x * np.nan, layers=[1], positions=mti.Span(10, 11), schedule=mti.Once(2)
    )
    result = mti.generate(lm, PROMPTS[:2], nan_attack, max_new_tokens=5, eos_ids=[])
    clean = mti.generate(lm, PROMPTS[:2], max_new_tokens=5, eos_ids=[])
    assert result.nonfinite == [False, True]
    assert result.tokens == [clean.tokens[0], clean.tokens[1][:2]]
    assert mti.first_divergence(clean, result) == [None, 2]


def test_text_follows_the_tokenizer_and_a_chat_template_adds_no_second_bos(lm, oracle):
    def generate_reference(text):
        tokens = [tiny_models.BOS, *lm.tokenizer.encode(text, add_special_tokens=False)]
        return [lm.tokenizer.decode(torch_edits.generate(oracle, tokens, torch_edits.skip_edit, 6))]

    options = {"max_new_tokens": 6, "eos_ids": []}
    assert mti.generate(lm, "hello!", **options).texts == generate_reference("hello!")
    assert mti.generate(lm, ["hi"], chat=True, **options).texts == generate_reference("[user]hi[bot]")
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert mti.generate(lm, messages, **options).texts == generate_reference("[system]a[user]b[bot]")


def test_generation_can_fill_the_context_exactly(checkpoint):
    lm, oracle = mti.load(checkpoint("gpt2")), torch_edits.torch_loop.load(checkpoint("gpt2"))
    (prompt,) = tiny_models.sample_tokens(90)
    assert mti.generate(lm, prompt, max_new_tokens=6, eos_ids=[]).tokens == [
        torch_edits.generate(oracle, prompt, torch_edits.skip_edit, 6)
    ]


@pytest.mark.parametrize("relative", [False, True])
def test_new_numbers_layers_heads_and_similar_prompts_do_not_recompile(lm, compilations, relative):
    def run(sigma, layers, head, m, n, length, seed):
        attack = mti.Attack(
            mti.Gaussian(sigma, relative),
            layers=[0] if get_backend().fuses_loops else layers,  # a compiled loop has fixed layers
            heads=[head],
            positions=mti.Last(m),
            schedule=mti.Every(n),
        )
        prompts = tiny_models.sample_tokens(length, 4, seed=seed)
        mti.generate(lm, prompts, attack, max_new_tokens=length // 2, temperature=sigma, top_k=m, seed=seed)

    release_executables()
    run(1, [0], 0, 5, 1, 9, 0)
    assert any("run_" in name for name in compilations)
    compilations.clear()
    run(1.5, [2], 1, 8, 3, 10, 7)
    run(np.float32(2), [0, 1], 0, np.int64(6), 2, 11, 8)
    assert compilations == []


def test_a_schedule_function_is_evaluated_on_this_calls_steps_only(lm):
    attack = mti.Attack(mti.Gaussian(1), schedule=[False, True, False, True].__getitem__)
    trace = mti.generate(lm, PROMPTS[1], attack, max_new_tokens=4, eos_ids=[], trace=True).trace
    assert trace.step.unique().tolist() == [1, 3]


def test_sentencepiece_keeps_the_space_between_prompt_and_continuation(lm):
    subwords = ["<unk>", "<s>", "</s>", *(f"▁w{index}" for index in range(3, tiny_models.VOCAB))]
    tokenizer = LlamaTokenizer(vocab={subword: index for index, subword in enumerate(subwords)}, merges=[])
    result = mti.generate(replace(lm, tokenizer=tokenizer), [5, 6], max_new_tokens=3)
    assert result.texts == ["".join(f" w{token}" for token in result.tokens[0])]


def test_results_are_the_same_with_64_bit_mode_on(lm):
    attack = [NOISE, mti.Attack(mti.Optimized(mti.TargetToken(9), 1, steps=2), layers=[2])]
    expected = mti.generate(lm, PROMPTS[4], attack, max_new_tokens=4, temperature=0.5)
    with jax.enable_x64():
        assert mti.generate(lm, PROMPTS[4], attack, max_new_tokens=4, temperature=0.5) == expected
