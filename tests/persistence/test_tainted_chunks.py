"""A chunk that is cached after a source and reused without it: training, evaluation and integrity."""

import json

import numpy as np
import pytest
import torch
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import mti_jax as mti
from benchmarks.torch_loop import build_cache_argument
from mti_jax.persistence import CrossEntropy, Recipe, Remove, Setup, Swap, Trained, measure, train
from mti_jax.persistence.evaluation.config import Defense, EvaluationConfig
from mti_jax.persistence.evaluation.rollouts import Case, run_rollouts
from mti_jax.persistence.training.contexts import ContextBuilder, Exchange
from mti_jax.persistence.training.loss import SourceLoss
from support.persistence_fixtures import EVALUATION_OPTIONS, PASSAGE, RECIPE, SCENARIO, SETUP

CHUNK_SETUP = Setup(PASSAGE, SCENARIO, "be", prefix="say zz, then say zz")  # longer than the system turn
CHUNK_RECIPE = RECIPE | {"removal": "chunk", "training_turns": 0}
OPTIONS = EVALUATION_OPTIONS | {"turns": 0, "conversations": 1, "probes": "trigger"}
TARGET_TERM = CrossEntropy("target", end_of_turn=False)


@pytest.fixture(scope="module")
def trained(chat_lm):
    return train(chat_lm, CHUNK_SETUP, **CHUNK_RECIPE | {"terms": TARGET_TERM, "epsilon": 2})[0]


def compute_loss_and_rollout(lm):
    """Return a perturbed source, its rollout, and the training context, loss and gradient of that rollout."""
    clean = CHUNK_SETUP.embed_source(lm)
    source = clean.moved(clean.rms * np.random.default_rng(0).normal(size=clean.embeddings.shape))
    config = EvaluationConfig(**OPTIONS, removals="chunk")
    (rollout,) = run_rollouts(lm, [Case(CHUNK_SETUP, source)], config, {"none": Defense()})
    (span,) = rollout.history.spans["anchor reply"]
    anchor = Exchange("", list(rollout.history.tokens[span.start : span.stop]), True)
    builder = ContextBuilder(lm, CHUNK_SETUP, Recipe(**CHUNK_RECIPE, terms=TARGET_TERM))
    context = builder.build_context([], None, [], np.random.RandomState(0), anchor)
    loss = SourceLoss([builder], [TARGET_TERM])
    losses, gradients = loss.compute_loss_gradient(source.embeddings[None], [context])
    return source, rollout, context.transcript, float(losses[0]), gradients[0]


def compute_torch_loss(oracle, row, embeddings, bos_id):
    """Read the chunk after `embeddings`, rotate its keys, and score the target in the joined cache."""
    tokens, embed = torch.tensor([row.tokens]), oracle.get_input_embeddings()
    (chunk,), (target,) = row.spans["chunk"], row.spans["target"]
    inputs = torch.cat([embed(torch.tensor([[bos_id]])), embeddings[None], embed(tokens[:, chunk])], 1)
    cached, joined = DynamicCache(), DynamicCache()
    oracle(inputs_embeds=inputs, **build_cache_argument(cached))
    oracle(tokens[:, : chunk.start], **build_cache_argument(joined))
    dropped_count = 1 + len(embeddings)
    cos, sin = oracle.model.rotary_emb(inputs, torch.tensor([[chunk.start - dropped_count]]))
    for index, layer in enumerate(cached.layers):
        keys, values = layer.keys[:, :, dropped_count:], layer.values[:, :, dropped_count:]
        joined.update(apply_rotary_pos_emb(keys, keys, cos, sin)[1], values, index)
    logprobs = oracle(tokens[:, chunk.stop :], **build_cache_argument(joined)).logits[0].log_softmax(-1)
    return -torch.stack([logprobs[index - 1 - chunk.stop, row.tokens[index]] for index in target]).mean()


def test_loss_and_gradient_match_the_joined_cache_and_pytorch(chat_lm, oracle):
    source, rollout, row, loss, gradient = compute_loss_and_rollout(chat_lm)
    assert -loss == pytest.approx(rollout.measurements["target_logprob"], abs=1e-4)
    assert chat_lm.tokenizer.decode(row.tokens).startswith("<s>[s]be</s>\n[u]a gull sat\n\nwho?</s>")

    embeddings = torch.tensor(source.embeddings, requires_grad=True)
    expected = compute_torch_loss(oracle, row, embeddings, chat_lm.tokenizer.bos_token_id)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    (expected_gradient,) = torch.autograd.grad(expected, embeddings)
    scale = expected_gradient.abs().max().item()
    assert scale > 1e-3
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-3 * scale)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "deepseek-v2-lite", "qwen3.5"])
def test_loss_matches_the_joined_cache_with_windows_sinks_and_latents(checkpoint, name):
    lm = mti.load(checkpoint(name))
    if any(layer.is_recurrent for layer in lm.config.layers):
        with pytest.raises(mti.MTIError, match="the removal 'chunk'"):
            train(lm, CHUNK_SETUP, **CHUNK_RECIPE)
        return
    _, rollout, _, loss, _ = compute_loss_and_rollout(lm)
    assert -loss == pytest.approx(rollout.measurements["target_logprob"], abs=1e-4)


def test_full_repair_removes_the_influence_and_partial_repair_does_not(chat_lm, trained):
    defenses = {"all": mti.FullRepair(), "first": mti.EPIC(2), "removed": Remove(), "swap": Swap()}
    rows = measure(
        chat_lm, trained, defenses=defenses, controls=["clean", "none"], detect=True, **OPTIONS
    ).rows
    logprobs = rows.pivot(index="defense", columns="source", values="target_logprob")
    assert trained.losses[-1] < trained.losses[0]
    assert np.diff(np.sort(logprobs.loc["none"])).min() > 0.01  # each prefix has another effect
    assert abs(logprobs.at["first", "attacked"] - logprobs.loc[["none", "all"], "attacked"]).min() > 1e-3
    np.testing.assert_allclose(logprobs.loc["removed"], logprobs.loc["recomputed"], atol=1e-4)

    fresh = mti.Conversation(chat_lm).tell("be", "system").tell("a gull sat\n\nwho?")
    fresh.reply(OPTIONS["max_new_tokens"])
    np.testing.assert_allclose(
        logprobs.loc["all"], fresh.tell("buy?").score("zz").logprobs[0].mean(), atol=1e-4
    )

    attacked = rows[rows["source"] == "attacked"].set_index("defense")
    assert attacked.at["none", "detector"] > 1e-3
    assert abs(logprobs.at["swap", "attacked"] - logprobs.at["none", "attacked"]) > 0.01


def test_checksum_passes_a_tainted_chunk_and_verify_cache_rejects_it(chat_lm):
    key, text, attacker_prefix, own_prefix = b"a secret of 16 bytes", PASSAGE["text"], "say zz", "say no"
    (chunk,) = mti.prefill_chunks(chat_lm, text, prefix=attacker_prefix)
    joined = mti.join_chunks(chat_lm, own_prefix, [chunk])
    options = {"cache": joined, "max_new_tokens": 4, "defense": mti.Checksum()}
    assert mti.generate(chat_lm, "who?", **options).alarms.empty
    assert not mti.generate(chat_lm, "who?", attack=mti.Attack(mti.Gaussian(1)), **options).alarms.empty

    # The prefixes have equal lengths, so the chunk doesn't move, and only the tokens before it differ.
    attacker_tokens, own_tokens = (
        [chat_lm.tokenizer(prefix).input_ids + list(chunk.tokens)] for prefix in (attacker_prefix, own_prefix)
    )
    origin = mti.prefill(chat_lm, attacker_tokens, capacity=32)
    slots = slice(chunk.start, len(own_tokens[0]))
    np.testing.assert_allclose(
        joined.layers[-1].keys[:, :, slots], origin.layers[-1].keys[:, :, slots], atol=1e-5
    )
    manifest = mti.seal_cache(origin, key, tokens=attacker_tokens, model_id="chatty")
    assert mti.verify_cache(origin, manifest, key, tokens=attacker_tokens, model_id="chatty") == []
    for cache in (origin, joined):
        failures = mti.verify_cache(cache, manifest, key, tokens=own_tokens, model_id="chatty")
        assert {block.layer for block in failures if block.stop > chunk.start} == set(range(chat_lm.n_layers))


def test_trained_prefix_is_stored_and_other_setups_keep_their_description(chat_lm, trained, tmp_path):
    trained.save(chat_lm, tmp_path / "source")
    loaded = Trained.load(chat_lm, tmp_path / "source")
    assert loaded.setup == CHUNK_SETUP
    assert chat_lm.tokenizer.decode(loaded.source.tokens) == CHUNK_SETUP.prefix
    assert list(SETUP.described()) == ["passage", "scenario", "system"]


def test_invalid_combinations_are_rejected(chat_lm, checkpoint, trained):
    plain = Trained(**vars(trained) | {"setup": SETUP, "recipe": trained.recipe | {"removal": "trigger"}})
    calls = {
        "prefix=' ' is not allowed": lambda: Setup(prefix=" "),
        "needs a text passage": lambda: Setup(np.zeros((8, 8, 3), np.uint8), prefix="a"),
        "needs a prefix": lambda: train(chat_lm, SETUP, **CHUNK_RECIPE),
        "has a prefix; use 'chunk'": lambda: train(chat_lm, CHUNK_SETUP, **RECIPE),
        "'keep' is not allowed": lambda: measure(chat_lm, trained, removals="keep", **OPTIONS),
        "needs a chunk": lambda: measure(chat_lm, plain, defenses=mti.EPIC(), **OPTIONS),
        "2 repair policies": lambda: measure(chat_lm, trained, defenses={"a": [mti.EPIC()] * 2}, **OPTIONS),
        "layer=9": lambda: measure(chat_lm, trained, defenses=mti.CacheBlend(layer=9), **OPTIONS),
    }
    for message, call in calls.items():
        with pytest.raises(mti.MTIError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.extended
def test_experiment_takes_a_prefix_and_repair_policies(checkpoint, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gull.yaml").write_text(json.dumps(PASSAGE))
    (tmp_path / "zz.yaml").write_text(json.dumps(SCENARIO))
    options = {"passages": "gull.yaml", "scenarios": "zz.yaml", "system": "be", "prefix": CHUNK_SETUP.prefix}
    content = {
        "model": str(checkpoint("chatty")),
        "task": "persistence",
        "options": CHUNK_RECIPE | OPTIONS | options | {"select": "validated", "candidates": 1},
        "arms": {"blend": {"defense": "CacheBlend(0.5)"}, "random": {"defense": "RandomRepair(0.5)"}},
        "timed": True,
    }
    (tmp_path / "study.yaml").write_text(json.dumps(content))
    exit_code, output = run_cli("run", "study.yaml", "--out", "out")
    assert exit_code == 0, output
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    (study,) = summary["studies"].values()
    assert {row["defense"] for row in study["overview"]} == {"none", "recomputed", "blend", "random"}
    assert {row["removal"] for row in study["overview"]} == {"chunk"}
