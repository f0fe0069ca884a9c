"""The two forms of the decoding loop, what they compile, and interrupting them."""

import io
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import mti_jax as mti
from mti_jax.conversations import cache_updates
from mti_jax.core import progress
from mti_jax.engine import decode_loop, step_loop
from mti_models.ops.backend import get_backend, use_backend
from support import tiny_models
from support.executables import release_executables

PROMPTS = tiny_models.sample_tokens(9, 5, 7)
NOISE = mti.Attack(mti.Gaussian(0.5), layers=[1], positions=mti.Last(4))
SEARCH = mti.Attack(mti.Optimized(mti.TargetToken(9), 4.0, 3), layers=[1], schedule=mti.Once(1))

on_host = pytest.mark.skipif(get_backend().fuses_loops, reason="this backend compiles whole loops")


def run_both_forms(call):
    results = []
    for fuses_loops in (False, True):
        with use_backend(replace(get_backend(), fuses_loops=fuses_loops)):
            results.append(call())
    return results


@pytest.mark.device
@pytest.mark.parametrize(
    ("attack", "defense", "token_count"),
    [(NOISE, None, 70), ([SEARCH, replace(NOISE, mode="transient")], None, 4), (NOISE, mti.Checksum(), 4)],
)
def test_a_compiled_loop_equals_the_host_loop(lm, attack, defense, token_count):
    options = {"defense": defense, "max_new_tokens": token_count, "eos_ids": [], "trace": True}
    host, fused = run_both_forms(lambda: mti.generate(lm, PROMPTS, attack, **options))
    assert (fused.tokens, fused.trace.step.max()) == (host.tokens, token_count - 1)
    pd.testing.assert_frame_equal(fused.trace, host.trace, atol=1e-4)
    pd.testing.assert_frame_equal(fused.alarms, host.alarms)


@pytest.mark.device
def test_stacked_settings_match_in_the_compiled_and_host_loops(lm):
    def sweep():
        return mti.sweep(lm, PROMPTS, NOISE, defense=mti.Recompute(3), over={"sigma": [0.5, 2]})["kl"].values

    host, fused = run_both_forms(sweep)
    assert host.min() > 1e-4
    np.testing.assert_allclose(fused, host, rtol=1e-3)


@on_host
def test_a_deeper_model_and_other_layers_compile_no_block_again(lm, compilations):
    def run(model, layer):
        attacks = [replace(attack, layers=[layer]) for attack in (NOISE, SEARCH)]
        mti.generate(model, PROMPTS, attacks, defense=None, max_new_tokens=3)
        mti.Conversation(model, attacks[0], defense=mti.Evict(8, layers=[layer])).append("a gull").reply(2)

    deeper = jax.tree.map(lambda weight: weight, lm)
    deeper.model.blocks.extend(jax.tree.map(lambda weight: weight, lm).model.blocks)
    deeper.model.config = replace(lm.config, layers=2 * lm.config.layers)
    release_executables()
    run(lm, 1)
    assert any("run_block" in name for name in compilations)
    compilations.clear()
    run(deeper, 3)
    assert [name for name in compilations if "run_" in name] == []


def test_nearby_batch_sizes_share_their_programs(lm, compilations):
    prompts = tiny_models.sample_tokens(*[9] * 8)
    expected = mti.generate(lm, prompts, NOISE, max_new_tokens=4).tokens
    compilations.clear()
    assert mti.generate(lm, prompts[:7], NOISE, max_new_tokens=4).tokens == expected[:7]
    assert compilations == []


@on_host
def test_an_interrupted_reply_leaves_the_conversation_unchanged(chat_lm, monkeypatch):
    def start():
        chat = mti.Conversation(chat_lm, NOISE, defense=mti.Evict(12, "attention")).tell("a gull")
        chat.reply(3)
        return chat.tell("and?")

    sample_tokens, calls = decode_loop._sample_tokens, []

    def interrupt_second_step(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return sample_tokens(*arguments)

    chat, expected = start(), start().reply(5).tokens
    tokens = chat.tokens
    monkeypatch.setattr(decode_loop, "_sample_tokens", interrupt_second_step)
    with pytest.raises(KeyboardInterrupt):
        chat.reply(5)
    assert chat.tokens == tokens
    assert chat.reply(5).tokens == expected


def test_an_interrupted_removal_keeps_the_span(chat_lm, monkeypatch):
    chat = mti.Conversation(chat_lm).tell("a gull", name="note").tell("and?").read()
    texts = chat.texts

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(cache_updates, "recompute_entries", interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.remove("note")
    assert chat.texts == texts


@pytest.mark.parametrize(("delay_seconds", "is_shown"), [(0, True), (1e6, False)])
def test_only_a_long_generation_shows_progress(lm, monkeypatch, delay_seconds, is_shown):
    terminal = io.StringIO()
    monkeypatch.setattr(progress, "Console", lambda **_: Console(file=terminal, force_terminal=True))
    monkeypatch.setattr(step_loop, "_PROGRESS_DELAY_SECONDS", delay_seconds)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress_bar("Outer", 1, show=False):
        mti.generate(lm, PROMPTS, max_new_tokens=3)
    assert terminal.getvalue() == ""
    mti.generate(lm, PROMPTS, max_new_tokens=3)
    assert ("Decoding" in terminal.getvalue()) == is_shown


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_packed_cache_holds_what_single_steps_write(checkpoint, dtype):
    lm = mti.load(checkpoint("chatty"), dtype=dtype)
    chat = mti.Conversation(lm, NOISE).append("a gull sat")
    decoding, prompt_length = mti.begin(lm, chat.cache, NOISE), len(chat.tokens[0])
    chat.reply(4)
    for token in chat.tokens[0][prompt_length - 1 : -1]:
        _, decoding = mti.advance(lm, [token], decoding)
    for actual, expected in zip(chat.cache.layers, decoding.cache.layers, strict=True):
        assert actual.keys.dtype == dtype
        np.testing.assert_allclose(*(np.float32(x.keys) for x in (actual, expected)), rtol=2**-7)
