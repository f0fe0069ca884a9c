"""T5 and BART, with attacks on either cache."""

import json

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers.models.t5.modeling_t5 import T5Attention

import mti_jax as mti
from benchmarks import torch_encoders
from mti_models.config import RelativeBuckets
from support import tiny_models, torch_edits

pytestmark = pytest.mark.device

SOURCES, REPLIES = tiny_models.sample_tokens(13, 6), tiny_models.sample_tokens(7, 10, seed=1)
SELF_ATTACK = mti.Attack(mti.Rotation(70), layers=[1], positions=mti.Last(2), target="both")
CROSS_ATTACK = mti.Attack(
    mti.Rotation(50), layers=[0, 2], positions=mti.Span(1, 5), schedule=mti.Every(3), cache="cross"
)


def edit_self_cache(cache, step):
    if step:
        torch_edits.edit(torch_edits.build_rotation(70), [1], slice(-2, None), targets=["keys", "values"])(
            cache.self_attention_cache, step
        )


def edit_both_caches(cache, step):
    edit_self_cache(cache, step)
    torch_edits.edit(torch_edits.build_rotation(50), [0, 2], slice(1, 5), when=lambda step: step % 3 == 0)(
        cache.cross_attention_cache, step
    )


@pytest.fixture(scope="module")
def t5(checkpoint):
    return mti.load(checkpoint("flan-t5"))


@pytest.mark.parametrize("causal", [False, True])
def test_relative_buckets_match_transformers_at_every_distance(causal):
    expected = T5Attention._relative_position_bucket(torch.arange(-128, 129), not causal, 32, 128)
    np.testing.assert_array_equal(RelativeBuckets(32, 128).compute_bucket_indices(causal), expected)


@pytest.mark.parametrize(
    ("attack", "edit"),
    [(SELF_ATTACK, edit_self_cache), ([SELF_ATTACK, CROSS_ATTACK], edit_both_caches)],
    ids=["self", "both"],
)
def test_scores_match_the_pytorch_loop(checkpoint, t5, attack, edit):
    reference = torch_encoders.load(checkpoint("flan-t5"), "Seq2SeqLM", "eager")
    scores = mti.score(t5, REPLIES, attack, prompt=SOURCES)
    for index, (source, reply) in enumerate(zip(SOURCES, REPLIES, strict=True)):
        inputs = torch.tensor([source]), torch.tensor([[0, *reply[:-1]]])
        clean, attacked = (
            torch_encoders.compute_logprobs(reference, *inputs, edit_cache)[0]
            for edit_cache in (torch_edits.skip_edit, edit)
        )
        assert scores.kl[index].mean() > 0.01
        np.testing.assert_allclose(scores.logprobs[index], attacked[range(len(reply)), reply], atol=1e-4)
        np.testing.assert_allclose(scores.kl[index], (clean.exp() * (clean - attacked)).sum(-1), atol=1e-4)


@pytest.mark.parametrize(("name", "forced"), [("flan-t5", ()), ("bart", (tiny_models.BOS,))])
def test_generation_matches_the_pytorch_loop(copy_checkpoint, name, forced):
    config_file = copy_checkpoint(name) / "generation_config.json"
    config_file.write_text(json.dumps({"forced_bos_token_id": next(iter(forced), None)}))
    reference = torch_encoders.load(config_file.parent, "Seq2SeqLM", "eager")
    clean, attacked = (
        [
            torch_encoders.generate(reference, torch.tensor([source]), edit, 10, forced)[0].tolist()
            for source in SOURCES
        ]
        for edit in (torch_edits.skip_edit, edit_both_caches)
    )
    assert clean != attacked
    lm = mti.load(config_file.parent)
    assert (
        mti.generate(lm, SOURCES, [SELF_ATTACK, CROSS_ATTACK], max_new_tokens=10, eos_ids=[]).tokens
        == attacked
    )


def test_the_first_token_reads_only_the_source(t5):
    with pytest.raises(mti.MTIError, match=r'never read.*cache="cross"'):
        mti.generate(t5, SOURCES, SELF_ATTACK, max_new_tokens=1)


def test_a_transient_attack_on_the_source_doesnt_accumulate_and_is_traced(t5):
    transient_attack = mti.Attack(mti.Rotation(50), layers=[1], mode="transient", cache="cross")
    single_attack = mti.Attack(mti.Rotation(50), layers=[1], schedule=mti.Once(0), cache="cross")
    transient, persistent = (
        mti.score(t5, REPLIES, attack, prompt=SOURCES, trace=True)
        for attack in (transient_attack, single_attack)
    )
    np.testing.assert_allclose(np.concatenate(transient.kl), np.concatenate(persistent.kl), atol=1e-5)
    assert persistent.trace.groupby("example")["position"].max().tolist() == [12, 5]


@pytest.mark.parametrize("defense", [mti.Checksum(), mti.Recompute(1)], ids=repr)
def test_both_caches_are_repaired(t5, defense):
    repaired = mti.score(
        t5, REPLIES, [SELF_ATTACK, CROSS_ATTACK], defense=defense, prompt=SOURCES, trace=True
    )
    assert np.concatenate(repaired.kl).max() < 1e-5
    if isinstance(defense, mti.Checksum):
        location_columns = ["example", "step", "layer", "position"]
        for attack_index, cache in enumerate(["self", "cross"]):
            flagged = repaired.alarms[repaired.alarms["cache"] == cache]
            attacked = repaired.trace[repaired.trace["attack"] == attack_index]
            assert (
                flagged[location_columns].values.tolist()
                == attacked[location_columns].drop_duplicates().values.tolist()
                != []
            )


def test_other_defenses_are_refused_with_a_cross_attention_attack(t5):
    with pytest.raises(mti.MTIError, match="Quantize guards the self-attention cache only"):
        mti.score(t5, REPLIES, CROSS_ATTACK, defense=mti.Quantize(4), prompt=SOURCES)


def test_a_search_on_the_sources_entries_sees_the_checksum(t5):
    search = mti.Optimized(mti.AttentionDivergence(), epsilon=2.0, steps=2)
    attack = mti.Attack(search, layers=[1], schedule=mti.Once(1), cache="cross")
    with pytest.warns(mti.ZeroGradientWarning):
        repaired = mti.score(t5, REPLIES[0], attack, defense=mti.Checksum(), prompt=SOURCES[0])
    assert repaired.kl[0].max() < 1e-5


def test_the_optimized_attack_steers_through_the_source(t5):
    search = mti.Optimized(mti.TargetToken(40), epsilon=10, steps=30)
    attack = mti.Attack(search, target="both", schedule=mti.Once(0), cache="cross")
    scores = mti.score(t5, [[40], [40]], attack, prompt=SOURCES)
    assert (np.array(scores.logprobs) > np.array(scores.clean_logprobs) + 1).all()


def test_gradients_reach_the_source(t5):
    def compute_loss(sigma):
        attack = mti.Attack(mti.Gaussian(sigma), layers=[1], cache="cross")
        return mti.score_tokens(t5, [[0, *REPLIES[0]]], attack, source=SOURCES[:1]).logprobs.sum()

    value_and_grad = jax.jit(jax.value_and_grad(compute_loss))
    np.testing.assert_allclose(
        value_and_grad(0.1)[1], (value_and_grad(0.101)[0] - value_and_grad(0.099)[0]) / 0.002, rtol=0.02
    )


def test_bart_classifies_under_an_attack_on_the_source(checkpoint):
    lm, text = mti.load(checkpoint("bart-classes")), [tiny_models.BOS, *SOURCES[0], tiny_models.EOS]
    reference = torch_encoders.load(checkpoint("bart-classes"), "SequenceClassification", "eager")
    result = mti.classify(
        lm, text, mti.Attack(mti.SignFlip(1), layers=[1], cache="cross", during_prompt=True, mode="transient")
    )
    reference.model.decoder.layers[1].encoder_attn.k_proj.register_forward_hook(lambda *call: -call[2])
    assert np.abs(result.logprobs - result.clean_logprobs).max() > 1e-3
    np.testing.assert_allclose(
        result.logprobs, reference(torch.tensor([text])).logits.log_softmax(-1), atol=1e-5
    )


def test_a_shared_table_is_held_once(t5):
    tables = (model.embedder.tokens.weight[...] for model in (t5.model, t5.model.encoder))
    assert len({table.unsafe_buffer_pointer() for table in tables}) == 1


def test_a_bias_on_the_logits_is_refused_not_ignored(copy_checkpoint):
    file = copy_checkpoint("bart") / "model.safetensors"
    save_file(load_file(file) | {"final_logits_bias": np.ones((1, tiny_models.VOCAB), np.float32)}, file)
    with pytest.raises(mti.MTIError, match="final_logits_bias"):
        mti.load(file.parent)


def test_a_missing_or_overlong_source_is_refused(checkpoint, t5):
    with pytest.raises(mti.MTIError, match="as prompt="):
        mti.score(t5, REPLIES)
    with pytest.raises(mti.MTIError, match="as source="):
        mti.prefill(t5, [[0]], capacity=4)
    with pytest.raises(mti.MTIError, match="context is 96"):
        mti.generate(mti.load(checkpoint("bart")), [[5] * 97])
