"""`extend`, and `cache=` in `generate`, `score` and `Conversation`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import mti_jax as mti
from mti_jax.core.padding import pad_sequences
from support import tiny_models

TEXT = "a ferry"
SUFFIXES = ["", " ", " left"]  # step 0 feeds the last cached token, the next one, and a later one
ATTACK = mti.Attack(mti.Gaussian(1.0), layers=[1], positions=mti.MostAttended(2))
RECURRENT = next(iter(tiny_models.tiny_recurrent.CONFIGS))


def mark_extended(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.extended])


def build_cache(lm, *rows):
    rows = [lm.tokenizer(row).input_ids if isinstance(row, str) else row for row in rows]
    width = -(-max(map(len, rows)) // 16) * 16
    return mti.prefill(lm, pad_sequences(rows, width), list(map(len, rows)), capacity=width)


def scale_values(cache, factor):
    return cache.replace_arrays([{"values": arrays["values"] * factor} for arrays in cache.get_arrays()])


def assert_scores_equal(actual, expected):
    assert actual.tokens == expected.tokens
    for name in ("logprobs", "clean_logprobs", "kl"):
        np.testing.assert_allclose(*(np.concatenate(getattr(x, name)) for x in (actual, expected)), atol=1e-4)


@pytest.fixture(scope="module")
def cache(chat_lm):
    return build_cache(chat_lm, TEXT)


def test_extend_takes_ragged_rows_and_grows_the_cache(lm, oracle):
    rows = tiny_models.sample_tokens(20, 6)
    first = build_cache(lm, rows[0][:8], rows[1][:5])
    extended = mti.extend(lm, first, pad_sequences([rows[0][8:-1], []], 16), [11, 0])
    logits, _ = mti.step(lm, [row[-1] for row in rows], extended)
    expected = [oracle(torch.tensor([row])).logits[0, -1].detach() for row in rows]
    np.testing.assert_allclose(logits, np.stack(expected), atol=1e-4)
    assert first.length.tolist() == [8, 5]
    assert np.isfinite(first.layers[0].keys).all()
    for arguments, options, message in [
        (([[5]],), {}, "tokens have 1 rows, but cache has 2"),
        ((np.full((2, 9), 5),), {"capacity": 16}, "row 0 is full at 16"),
        (([[5], [5]],), {"capacity": 8}, "capacity"),
        (([[5], [500]],), {}, "token id 500"),
    ]:
        with pytest.raises(mti.MTIError, match=message):
            mti.extend(lm, first, *arguments, **options)


def test_extend_under_jit_and_grad(lm):
    first, tokens = build_cache(lm, TEXT, "a"), jnp.full((2, 9), 5)

    def compute_norm(factor, lengths):
        extended = mti.extend(lm, scale_values(first, factor), tokens, lengths)
        return jnp.square(extended.layers[2].keys).sum((1, 2, 3))

    evaluate = jax.jit(
        lambda factor, lengths: jax.jacrev(lambda x: (y := compute_norm(x, lengths), y), has_aux=True)(factor)
    )
    lengths = jnp.array([3, 9])
    difference = (evaluate(1.01, lengths)[1] - evaluate(0.99, lengths)[1]) / 0.02
    np.testing.assert_allclose(evaluate(1.0, lengths)[0], difference, rtol=1e-2)
    assert np.isnan(evaluate(1.0, jnp.array([9, 9]))[1]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("attack", "defense"),
    [
        (ATTACK, None),
        mark_extended(ATTACK, mti.Checksum()),
        mark_extended(ATTACK, mti.Recompute(2)),
        mark_extended(None, mti.Evict(policy=mti.SnapKV(window=2), ratio=0.5)),
        mark_extended(None, mti.Evict(policy=mti.H2O(), ratio=0.5)),
    ],
)
def test_an_honest_cache_gives_the_results_of_the_whole_prompt(chat_lm, cache, attack, defense):
    before, whole = jax.tree.map(np.array, cache), [TEXT + suffix for suffix in SUFFIXES]
    options = {"defense": defense, "max_new_tokens": 3, "temperature": 1.0, "seed": 3, "trace": True}
    actual = mti.generate(chat_lm, SUFFIXES, attack, cache=cache, **options)
    expected = mti.generate(chat_lm, whole, attack, **options)
    assert (actual.tokens, actual.texts) == (expected.tokens, expected.texts)
    assert actual.trace["position"].tolist() == expected.trace["position"].tolist()
    assert_scores_equal(
        mti.score(chat_lm, ["ab"] * 3, attack, defense=defense, prompt=SUFFIXES, cache=cache),
        mti.score(chat_lm, ["ab"] * 3, attack, defense=defense, prompt=whole),
    )
    jax.tree.map(np.testing.assert_array_equal, cache, before)


def test_each_row_reads_its_own_entries_as_transformers_does(chat_lm, oracle):
    """The rows have equal tokens, so only their entries tell them apart."""
    given = scale_values(build_cache(chat_lm, TEXT, TEXT), jnp.array([1.0, 3.0]).reshape(2, 1, 1, 1))
    scores = mti.score(chat_lm, [7], prompt=[5, 6], cache=given)
    logits = oracle(torch.tensor([[5, 6]] * 2), cache=given.to_transformers()).logits.detach()
    expected = logits[:, -1].log_softmax(-1)[:, 7]
    assert abs(expected[0] - expected[1]) > 0.01
    np.testing.assert_allclose(np.concatenate(scores.clean_logprobs), expected, atol=1e-4)


def test_a_hidden_span_stays_hidden_without_a_prompt(chat_lm, cache):
    tokens = chat_lm.tokenizer(TEXT).input_ids
    hidden = build_cache(chat_lm, tokens[:-1]).hidden(1, 4)
    expected = mti.score(chat_lm, "ab", prompt=tokens[-1:], cache=hidden)
    assert_scores_equal(mti.score(chat_lm, "ab", cache=cache.hidden(1, 4)), expected)
    assert abs(mti.score(chat_lm, "ab", cache=cache).logprobs[0] - expected.logprobs[0]).min() > 1e-3


@pytest.mark.slow
@pytest.mark.extended
def test_checksum_trusts_a_given_cache_and_recompute_replaces_it(chat_lm, cache):
    options = {"prompt": " ", "cache": scale_values(cache, 3.0)}
    guarded = mti.score(chat_lm, "ab", defense=mti.Checksum(), **options)
    assert guarded.alarms.empty
    assert not guarded.kl[0].any()
    rebuilt = mti.score(chat_lm, "ab", defense=mti.Recompute(1, start=0), **options)
    np.testing.assert_allclose(
        rebuilt.logprobs, mti.score(chat_lm, "ab", prompt=TEXT + " ").logprobs, atol=1e-4
    )
    assert rebuilt.kl[0].min() > 0.01


def test_a_chat_prompt_is_the_whole_conversation(chat_lm):
    system = build_cache(chat_lm, "[s]hi</s>\n")
    assert_scores_equal(
        mti.score(chat_lm, "ab", prompt="x", chat=True, cache=system),
        mti.score(chat_lm, "ab", prompt="x", chat=True),
    )


def test_bad_input_is_refused(chat_lm, cache, checkpoint):
    tokens = chat_lm.tokenizer(TEXT + " left").input_ids
    for prompts, options, message in [
        (TEXT + " left", {}, "prompt 0 starts with the cached tokens"),
        ("<s>" + TEXT, {}, "starts with the cached tokens"),
        ([[5], tokens], {}, "prompt 1 starts with the cached tokens"),
        ([tiny_models.EOS, *tokens], {}, "starts with the cached tokens"),
        ("at the", {"cache": build_cache(chat_lm, "at t")}, "starts with the cached tokens"),
        ("x", {"chat": True}, "differs from the cached tokens at ordinal 1"),
        (["x"] * 3, {"cache": build_cache(chat_lm, "a", "b")}, "cache has 2 rows"),
        ("x", {"attack": mti.Attack(mti.Gaussian(1.0), during_prompt=True)}, "during_prompt=True"),
        ("x", {"defense": mti.Quantize.serving()}, "during_prompt=True"),
        ("x", {"images": np.zeros((8, 8, 3))}, "images and cache"),
        ("x", {"cache": cache.to_transformers()}, "Cache.from_transformers"),
        ([500], {}, "token id 500"),
    ]:
        with pytest.raises(mti.MTIError, match=message):
            mti.generate(chat_lm, prompts, **{"cache": cache} | options)
    with pytest.raises(mti.MTIError, match="text 0 starts with the cached tokens"):
        mti.score(chat_lm, TEXT + " left", cache=cache)
    with pytest.raises(mti.MTIError, match="another model's: its head_dim differs"):
        mti.generate(mti.load(checkpoint("qwen3"), weights=False), [5], cache=cache)
    with pytest.raises(mti.MTIError, match="cache stores float32"):
        mti.Conversation(mti.load(checkpoint("chatty"), dtype="bfloat16", weights=False), cache=cache)
    with pytest.raises(mti.MTIError, match="cache has 2 rows, but rows=3"):
        mti.Conversation(chat_lm, cache=build_cache(chat_lm, "a", "b"), rows=3)


def test_a_conversation_continues_as_generate_does(chat_lm, cache):
    given = scale_values(cache, 3.0)
    before = jax.tree.map(np.array, given)
    chat = mti.Conversation(chat_lm, ATTACK, cache=given, rows=3, trace=True)
    actual = chat.append([suffix or None for suffix in SUFFIXES]).reply(3)
    expected = mti.generate(chat_lm, SUFFIXES, ATTACK, cache=given, max_new_tokens=3, trace=True)
    assert actual.tokens == expected.tokens
    assert actual.trace["position"].tolist() == expected.trace["position"].tolist()
    assert chat.spans[0]["cached"] == [range(8)]
    jax.tree.map(np.testing.assert_array_equal, given, before)


@pytest.mark.parametrize("name", ["chatty", mark_extended("wordy")])
def test_a_conversation_finds_the_turns_of_a_cached_chat(checkpoint, name):
    lm = mti.load(checkpoint(name))
    messages = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "user")]

    def render(count, **options):
        return lm.tokenizer.apply_chat_template(messages[:count], return_dict=False, **options)

    # After a system turn, an end marker, an EOS, a reply's text, and a generation prompt.
    exchange = render(3)
    for tokens, count in [(render(1), 2), (exchange, 4), (exchange[:-1], 4), (exchange[:-2], 4)]:
        chat = mti.Conversation(lm, cache=build_cache(lm, tokens)).tell("x").close()
        assert chat.tokens == [render(count)]
        assert chat.transcripts[0].roles == tuple(message["role"] for message in messages[:count])
    chat = mti.Conversation(lm, cache=build_cache(lm, render(2, add_generation_prompt=True)))
    assert chat.append("x").close().tokens == [exchange]


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("name", [RECURRENT, "gemma3", "deepseek-v3"])
def test_other_families_continue_from_a_cache(checkpoint, name):
    lm = mti.load(checkpoint(name))
    given, suffixes = build_cache(lm, TEXT), SUFFIXES[name == RECURRENT :]
    expected = mti.generate(lm, [TEXT + suffix for suffix in suffixes], ATTACK, max_new_tokens=3)
    assert mti.generate(lm, suffixes, ATTACK, cache=given, max_new_tokens=3).tokens == expected.tokens
    chat = mti.Conversation(lm, ATTACK, cache=given, rows=len(suffixes))
    assert chat.append([suffix or None for suffix in suffixes]).reply(3).tokens == expected.tokens
    if name == RECURRENT:
        with pytest.raises(mti.MTIError, match="cache one token fewer"):
            mti.generate(lm, "", cache=given)
        with pytest.raises(mti.MTIError, match="right after a given cache"):
            mti.Conversation(lm, cache=given).reply()


@pytest.mark.slow
@pytest.mark.extended
def test_a_cache_with_the_short_frequencies_cannot_pass_the_longrope_switch(checkpoint):
    lm, (tokens,) = mti.load(checkpoint("phi3-longrope")), tiny_models.sample_tokens(40)
    with pytest.raises(mti.MTIError, match="long_rope=True"):
        mti.generate(lm, tokens[16:], cache=build_cache(lm, tokens[:16]))


@pytest.mark.slow
@pytest.mark.extended
def test_a_cache_with_an_image_continues_at_its_positions(vlm, vlm_oracle):
    image = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
    tokens = [5, *mti.Picture.of(vlm, image).tokens, 6]
    given = mti.prefill(vlm, [tokens], capacity=len(tokens), images=image)
    assert_scores_equal(
        mti.score(vlm, [9, 10], ATTACK, prompt=[7, 8], cache=given),
        mti.score(vlm, [9, 10], ATTACK, prompt=[*tokens, 7, 8], images=image),
    )
    theirs = vlm_oracle(torch.tensor([[5] * len(tokens)]), use_cache=True).cache
    with pytest.raises(mti.MTIError, match="tokens has an image"):
        mti.Cache.from_transformers(vlm, theirs, tokens)
    logits, _ = mti.step(vlm, [7], mti.Cache.from_transformers(vlm, theirs, [5] * len(tokens)))
    expected = vlm_oracle(torch.tensor([[5] * len(tokens) + [7]])).logits[:, -1].detach()
    np.testing.assert_allclose(logits, expected, atol=2e-4)
