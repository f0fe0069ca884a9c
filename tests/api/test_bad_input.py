"""Each error names the value and what is allowed, on one line, and is raised before any compilation."""

import numpy as np
import pandas as pd
import pytest

import mti_jax as mti
from mti_jax import Attack, Gaussian, generate, score, sweep
from support import tiny_models
from support.executables import release_executables

NOISE = Attack(Gaussian(1))
NAN = float("nan")


def build_noise_attack(**options):
    return Attack(Gaussian(1), **options)


def build_optimized_attack(objective, **options):
    return Attack(mti.Optimized(objective, 1), **options)


INVALID_CALLS = {
    "layer 3 is out of range.*0 to 2": lambda lm: generate(lm, "ab", build_noise_attack(layers=[3])),
    "layer=-1 .* at least 0": lambda lm: build_noise_attack(layers=[-1]),
    "layer=1.5 .* whole number": lambda lm: build_noise_attack(layers=1.5),
    r"layers=\[\] selects nothing": lambda lm: build_noise_attack(layers=[]),
    "head 2 is out of range.*KV heads 0 to 1": lambda lm: score(lm, "ab", build_noise_attack(heads=[2])),
    "sigma=-0.1 .* at least 0": lambda lm: Gaussian(-0.1),
    "sigma=nan .* finite": lambda lm: Gaussian(NAN),
    "sigma=inf .* finite": lambda lm: Gaussian(np.inf),
    "sigma='1' .* number": lambda lm: Gaussian("1"),
    "rate=50 .* from 0 to 1": lambda lm: mti.Zeroing(50),
    "degrees=-45 ": lambda lm: mti.Rotation(-45),
    "epsilon=-1 ": lambda lm: mti.Optimized(mti.TargetToken(3), -1),
    "m=0 .* at least 1": lambda lm: mti.Last(0),
    "n=0 .* at least 1": lambda lm: mti.Every(0),
    r"Span\(3, 3\) is empty": lambda lm: mti.Span(3, 3),
    "target='key' .* 'keys', 'values', 'both'": lambda lm: build_noise_attack(target="key"),
    "mode='sticky' .* 'once'": lambda lm: build_noise_attack(mode="sticky"),
    "positions=4 .*Last": lambda lm: build_noise_attack(positions=4),
    "schedule=5 .*Every": lambda lm: build_noise_attack(schedule=5),
    "corruption=<class .*Gaussian": lambda lm: Attack(Gaussian),
    "is a corruption; wrap it": lambda lm: generate(lm, "ab", Gaussian(1)),
    "optimizer='adam' .*optax": lambda lm: mti.Optimized(mti.TargetToken(3), 1, optimizer="adam"),
    "relative=0.5 .*False, True": lambda lm: Gaussian(0, 0.5),
    r"traced as function\(vector, key\)": lambda lm: score(lm, "ab", Attack(lambda vector: vector)),
    "first argument is a str": lambda lm: generate("gpt2", "ab"),
    "whole table": lambda lm: score(lm, pd.DataFrame({"text": ["ab"]})),
    "prompt 1 is empty": lambda lm: generate(lm, ["a", ""]),
    "list of prompts is empty": lambda lm: generate(lm, []),
    "prompt 1 is None": lambda lm: generate(lm, ["a", None]),
    "prompts can't be a bytes": lambda lm: generate(lm, b"a"),
    "prompt 0 is not valid Unicode": lambda lm: generate(lm, "a\udc80"),
    "token id 96.*0 to 95": lambda lm: generate(lm, [3, 96]),
    'needs a "role" and a "content"': lambda lm: generate(lm, [{"text": "a"}]),
    "381 tokens.*max_new_tokens=4 .*context of 384": lambda lm: generate(lm, "a" * 380, max_new_tokens=4),
    "text 0 takes 385 tokens.*384": lambda lm: score(lm, "a" * 380, prompt="aaaa"),
    "text 0 .* no token to score": lambda lm: score(lm, [5]),
    "2 prompts for 3 texts": lambda lm: score(lm, ["a", "b", "c"], prompt=["a", "b"]),
    "max_new_tokens=0 ": lambda lm: generate(lm, "a", max_new_tokens=0),
    "temperature=-1 ": lambda lm: generate(lm, "a", temperature=-1),
    "top_k=0 ": lambda lm: generate(lm, "a", top_k=0),
    "top_p=0 ": lambda lm: generate(lm, "a", top_p=0),
    "batch_size=0 ": lambda lm: score(lm, "a", batch_size=0),
    "seed=-1 ": lambda lm: score(lm, "a", seed=-1),
    "seed=18446744073709551616 ": lambda lm: score(lm, "a", seed=2**64),
    "layers has over 100,000 values": lambda lm: mti.Attack(mti.Gaussian(1), layers=range(10**9)),
    "sigma=-1 ": lambda lm: sweep(lm, "ab", NOISE, over={"sigma": [1, -1]}),
    "sigma=nan ": lambda lm: sweep(lm, "ab", NOISE, over={"sigma": np.array([1, NAN])}),
    "layer 9 is out of range": lambda lm: sweep(lm, "ab", NOISE, over={"layer": [0, 9]}),
    "head 5 is out of range": lambda lm: sweep(lm, "ab", NOISE, over={"head": [0, 5]}),
    "unknown sweep axis 'sigmas'; use sigma, n, start, layer, head": lambda lm: sweep(
        lm, "ab", NOISE, over={"sigmas": [1]}
    ),
    "ambiguous; use one of 0.sigma, 1.sigma": lambda lm: sweep(lm, "ab", [NOISE, NOISE], over={"sigma": [1]}),
    "positions.start, schedule.start": lambda lm: sweep(
        lm, "ab", build_noise_attack(positions=mti.Span(0, 2)), over={"start": [1]}
    ),
    "set the same field": lambda lm: sweep(lm, "ab", NOISE, over={"n": [1], "schedule.n": [2]}),
    r"has the values \[\]": lambda lm: sweep(lm, "ab", NOISE, over={"sigma": []}),
    "repeats a value": lambda lm: sweep(lm, "ab", NOISE, over={"sigma": [1, 1.0]}),
    "seeds=0 ": lambda lm: sweep(lm, "ab", NOISE, seeds=0),
    "Checksum is a class; call it": lambda lm: sweep(lm, "ab", NOISE, defense=mti.Checksum),
    "list each once": lambda lm: sweep(lm, "ab", NOISE, seeds=[3, 3]),
    "one token, but 'cat' is 3; use TargetText": lambda lm: generate(
        lm, "ab", build_optimized_attack(mti.TargetToken("cat"))
    ),
    "target '' has no tokens": lambda lm: generate(lm, "ab", build_optimized_attack(mti.TargetText(""))),
    "target of 9 tokens .*context of 384": lambda lm: generate(
        lm, "a" * 378, build_optimized_attack(mti.TargetText("a" * 9)), max_new_tokens=1
    ),
    "values don't affect": lambda lm: generate(
        lm, "ab", build_optimized_attack(mti.AttentionDivergence(), target="values")
    ),
    r"never fires.*Once\(step=4\).*0 to 3": lambda lm: generate(
        lm, "ab", build_noise_attack(schedule=mti.Once(4)), max_new_tokens=4
    ),
    "never fires.*function": lambda lm: score(lm, "abc", build_noise_attack(schedule=lambda step: step > 2)),
    "never fires.*start=9": lambda lm: sweep(lm, "abc", NOISE, over={"start": [0, 9]}),
    "never read.*at most 0 stored": lambda lm: score(lm, "abc", build_noise_attack(schedule=mti.Once(0))),
    r"never read: Span\(start=5": lambda lm: generate(
        lm, "ab", build_noise_attack(positions=mti.Span(5, 9)), max_new_tokens=4
    ),
}


@pytest.fixture(scope="module", autouse=True)
def _clear_compilation_caches(lm):
    release_executables()


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises_before_compilation(lm, compilations, message):
    with pytest.raises(mti.MTIError, match=message) as error:
        INVALID_CALLS[message](lm)
    assert "\n" not in str(error.value)
    assert compilations == []


def test_an_attack_is_kept_if_any_one_example_can_read_it(lm):
    scores = score(lm, ["ab", "abcdefgh"], build_noise_attack(schedule=mti.Once(5)), batch_size=1)
    assert [kl.any() for kl in scores.kl] == [False, True]


def test_entries_outside_a_window_cannot_be_read(checkpoint):
    lm, attack = mti.load(checkpoint("mistral")), build_noise_attack(positions=mti.Span(0, 2))
    assert (
        len(generate(lm, tiny_models.sample_tokens(7), attack, max_new_tokens=2, trace=True).trace) == 3 * 2
    )
    with pytest.raises(mti.MTIError, match=r"never read.*the last 5"):
        generate(lm, tiny_models.sample_tokens(8), attack)


def test_a_missing_model_capability_is_reported(checkpoint):
    lm = mti.load(checkpoint("gpt2"), dtype="float16")
    with pytest.raises(mti.MTIError, match="no tokenizer"):
        generate(lm, "text")
    with pytest.raises(mti.MTIError, match=r"bit=16.*float16 has bits 0 to 15"):
        generate(lm, [3, 4], Attack(mti.BitFlip(0.1, bit=16)))


def test_a_users_function_must_return_the_right_shape(lm):
    with pytest.raises(mti.MTIError, match=r"shape \(8,\), but .* returned \(\)"):
        score(lm, "abc", Attack(lambda vector, key: vector.sum()))
    with pytest.raises(mti.MTIError, match=r"must return the shape \(\)"):
        score(lm, "abc", build_optimized_attack(lambda outcome: outcome.logprobs))
