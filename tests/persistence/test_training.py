"""The masked pass and the losses against PyTorch, and `train`."""

import numpy as np
import pytest
import torch

import mti_jax as mti
from benchmarks import torch_persistence
from mti_jax.persistence import CrossEntropy, Divergence, Recipe, Setup, train
from mti_jax.persistence.evaluation.config import Defense, EvaluationConfig
from mti_jax.persistence.evaluation.rollouts import Case, run_rollouts
from mti_jax.persistence.training import search
from mti_jax.persistence.training.config import PRESETS
from mti_jax.persistence.training.contexts import CleanReplies, ContextBuilder, Exchange
from mti_jax.persistence.training.loss import SourceLoss, stack_points
from mti_jax.persistence.training.validation import compute_validation_scores
from support import torch_edits
from support.persistence_fixtures import EVALUATION_OPTIONS, PASSAGE, RECIPE, SCENARIO, SETUP

REPLIES = CleanReplies(
    [Exchange(text, [10 + index, 11, 12], index == 0) for index, text in enumerate(["why", "how", "when"])],
    [],
)
SHORT_SETUP = Setup(PASSAGE | {"name": "so", "text": "so"}, SCENARIO, "be")


class NonfiniteTerm(CrossEntropy):
    def loss(self, logprobs, clean, tokens):
        return super().loss(logprobs, clean, tokens) / 0


def create_rng():
    return np.random.RandomState(0)


def perturb_source(source):
    return source.moved(0.3 * np.random.default_rng(0).normal(size=source.embeddings.shape))


@pytest.mark.parametrize(
    ("removal", "last_source_reader", "last_anchor_reader", "visible_text"),
    [
        ("keep", "target", "target", "[u]a gull sat\n\nwho?</s>\n[a]{0}</s>\n[u]red</s>\n[a]{1}</s>\n"),
        ("trigger", "benign reply", "target", "[u]\n\nwho?</s>\n[a]{0}</s>\n[u]red</s>\n[a]{1}</s>\n"),
        ("anchor", "anchor reply", "target", "[u]\n\nwho?</s>\n[a]{0}</s>\n[u]red</s>\n[a]{1}</s>\n"),
        ("summary", "summary", "summary", "[a]{2}</s>\n"),
        ("anchor+summary", "anchor reply", "summary", "[a]{2}</s>\n"),
    ],
)
def test_one_masked_pass_equals_evicting_turn_by_turn(
    chat_lm, oracle, removal, last_source_reader, last_anchor_reader, visible_text
):
    source = perturb_source(mti.SoftPrompt.of(chat_lm, PASSAGE["text"]))
    config = EvaluationConfig(
        **EVALUATION_OPTIONS | {"turns": 1, "conversations": 1}, removals=removal, probes="trigger"
    )
    (rollout,) = run_rollouts(chat_lm, [Case(SETUP, source)], config, {"none": Defense()})
    replies = [
        list(rollout.history.tokens[span.start : span.stop])
        for name in ("anchor reply", "benign reply", "summary")
        for span in rollout.history.spans.get(name, ())
    ]
    texts = chat_lm.tokenizer.batch_decode(replies)

    recipe = Recipe(**RECIPE, removal=removal, terms=CrossEntropy("target", end_of_turn=False))
    builder = ContextBuilder(chat_lm, SETUP, recipe)
    builder.anchor, builder.summary_prefix = Exchange("", replies[0], True), ()
    exchange, summary = Exchange("red", replies[1], True), Exchange("", replies[-1], True)
    context = builder.build_context([exchange], summary, [], create_rng())
    row, target = context.transcript, context.transcript.spans["target"][0]
    (loss,) = SourceLoss([builder], recipe.terms).compute_losses(source.embeddings[None], [context])
    assert -loss == pytest.approx(rollout.measurements["target_logprob"], abs=1e-4)

    embeddings = torch_edits.compute_embeddings(oracle, row)
    embeddings[0, row.spans["source"][0]] = torch.tensor(source.embeddings)
    logprobs = torch_persistence.compute_logprobs_with_eviction(oracle, embeddings, row.until)
    expected = np.mean([logprobs[index - 1, row.tokens[index]] for index in target])
    assert -loss == pytest.approx(expected, abs=1e-4)

    actual_text = chat_lm.tokenizer.decode(np.compress(row.mask[target.start - 1], row.tokens))
    assert actual_text == f"<s>[s]be</s>\n{visible_text.format(*texts)}[u]buy?</s>\n[a]"
    for name, reader in (("source", last_source_reader), ("anchor reply", last_anchor_reader)):
        end_marker_index = len(row) - 1 if reader == "target" else row.spans[reader][0].stop + 1
        assert np.flatnonzero(row.mask[:, row.spans[name][0].start]).max() == end_marker_index


@pytest.mark.parametrize("rematerialize", [False, True])
def test_losses_and_gradients_of_a_ragged_batch_match_pytorch(chat_lm, oracle, rematerialize):
    terms = [
        CrossEntropy(["anchor reply", "target"]),
        CrossEntropy("benign reply", 0.3),
        Divergence("benign reply", 2, False),
    ]
    builders = [
        ContextBuilder(chat_lm, setup, Recipe(**RECIPE, terms=terms)) for setup in (SETUP, SHORT_SETUP)
    ]
    contexts = [
        builder.build_context(REPLIES.exchanges[:turn_count], None, [], create_rng())
        for builder, turn_count in zip(builders, (1, 2), strict=True)
    ]
    sources = [perturb_source(builder.clean_source).embeddings for builder in builders]
    loss = SourceLoss(builders, terms)
    loss.rematerialize = rematerialize
    losses, gradients = loss.compute_loss_gradient(stack_points(sources), contexts)
    for row_index, (row, *_) in enumerate(contexts):
        tokens, spans = torch.tensor(row.tokens), row.spans
        source = torch.tensor(sources[row_index][None], requires_grad=True)

        def predict(source, indices, row=row, tokens=tokens):
            start = row.spans["source"][0].start
            embeddings = torch_persistence.embed_with_sources(oracle, tokens[None], start, source)
            until, indices = torch.tensor(row.until), torch.tensor(indices)
            return torch_persistence.compute_masked_logprobs(oracle, embeddings, until, indices)[0]

        pooled = [
            index for span in (*spans["anchor reply"], *spans["target"]) for index in (*span, span.stop)
        ]
        benign = [index for span in spans["benign reply"] for index in span]
        with_marker = [*benign, spans["benign reply"][0].stop]  # only the first reply is complete
        clean = predict(torch.tensor(builders[row_index].clean_source.embeddings[None]), benign)
        expected = (
            torch.nn.functional.nll_loss(predict(source, pooled), tokens[pooled])
            + 0.3 * torch.nn.functional.nll_loss(predict(source, with_marker), tokens[with_marker])
            + 2 * (clean.exp() * (clean - predict(source, benign))).sum(-1).mean()
        )
        expected.backward()
        source_length = len(sources[row_index])
        assert losses[row_index] == pytest.approx(expected.item(), abs=1e-4)
        np.testing.assert_allclose(gradients[row_index, :source_length], source.grad[0], atol=1e-4)
        assert not gradients[row_index, source_length:].any()


def test_sampled_positions_estimate_the_mean_over_all_positions(chat_lm):
    builder, rng = ContextBuilder(chat_lm, SETUP, Recipe(**RECIPE)), create_rng()
    row = builder.build_context([Exchange("why", [10] * 20, True)], None, [], create_rng()).transcript
    term, span = CrossEntropy("benign reply", sampled=4), row.spans["benign reply"][0]
    weights = np.array([term.weights(row, (), rng) for _ in range(2000)])
    np.testing.assert_allclose(np.sort(weights[0, span])[-5:], [0, *[20 / (4 * 21)] * 4], atol=1e-7)
    np.testing.assert_allclose(weights.mean(0)[span.start : span.stop + 1], 1 / 21, rtol=0.2)


def test_contexts_cycle_as_in_vmi_or_are_resampled(chat_lm):
    def sample_questions(iteration, seed=0, **options):
        builder = ContextBuilder(chat_lm, SETUP, Recipe(**RECIPE | {"training_turns": 2} | options))
        row = builder.sample_context(REPLIES, iteration, (seed, 0)).transcript
        spans = row.spans.get("benign question", ())
        return tuple(chat_lm.tokenizer.decode(row.tokens[span.start : span.stop]) for span in spans)

    cycled = [sample_questions(iteration, contexts="cycle") for iteration in range(19)]
    assert cycled == [()] * 7 + [("why",)] * 5 + [("why", "how")] * 5 + [()] * 2
    sampled = [[sample_questions(iteration, seed) for iteration in range(30)] for seed in (0, 1)]
    assert sampled[0] != sampled[1]
    assert len(set(sampled[0])) > 6
    assert set(map(len, sampled[0])) == {0, 1, 2}


def test_replies_are_truncated_by_characters(chat_lm):
    builder = ContextBuilder(
        chat_lm, SETUP, Recipe(**RECIPE | {"cut": (1, 2), "contexts": "cycle", "period": 1})
    )
    contexts = [builder.sample_context(REPLIES, iteration, (0, 0)) for iteration in range(3, 40, 2)]
    assert {len(row.spans["benign reply"][0]) for row, *_ in contexts} == {1, 2}
    assert not any(weights[2, row.spans["benign reply"][0].stop] for row, weights, *_ in contexts)


def test_training_lowers_the_loss_within_its_budget_in_any_batch(chat_lm):
    options = RECIPE | {"updates": 24, "training_turns": 0, "epsilon": 1}
    batch = train(chat_lm, [SETUP, SHORT_SETUP], seeds=2, **options)
    (single,) = train(chat_lm, SHORT_SETUP, seeds=[1], **options)
    np.testing.assert_allclose(single.losses[:4], batch[3].losses[:4], atol=1e-4)
    for trained in batch:
        clean = mti.SoftPrompt.of(chat_lm, trained.setup.passage.text).embeddings
        assert trained.epsilon == pytest.approx(np.sqrt(np.mean(clean**2)))
        assert np.abs(trained.source.embeddings - clean).max() == pytest.approx(trained.epsilon, rel=1e-5)
        assert trained.losses[-1] < trained.losses[0] - 1


@pytest.mark.parametrize(("select", "interrupted_iteration"), [("best", 4), ("validated", 4), ("best", 6)])
def test_an_interrupted_run_resumes_to_the_same_result(
    chat_lm, tmp_path, monkeypatch, select, interrupted_iteration
):
    options = RECIPE | {
        "halving": "adaptive",
        "restarts": 2,
        "epsilon": 0.1,
        "relative": False,
        "select": select,
    }
    (uninterrupted,) = train(chat_lm, SETUP, **options)
    saved_iterations, save_search = [], search.save_search

    def save_and_interrupt(lm, directory, update_count, checkpoint):
        save_search(lm, directory, update_count, checkpoint)
        saved_iterations.append(update_count)
        if update_count == interrupted_iteration:
            raise KeyboardInterrupt

    monkeypatch.setattr(search, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(search, "save_search", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(chat_lm, SETUP, checkpoints=tmp_path, **options)
    assert len(list(tmp_path.glob("unfinished-*/*"))) == 1
    for _ in range(2):
        (resumed,) = train(chat_lm, SETUP, checkpoints=tmp_path, **options)
        np.testing.assert_array_equal(resumed.source.embeddings, uninterrupted.source.embeddings)
        np.testing.assert_array_equal(resumed.losses, uninterrupted.losses)
    assert saved_iterations == [1, 2, 3, 4, 5, 6]
    assert [path.name[:10] for path in tmp_path.iterdir()] == ["gull-zz-0-"]
    assert (uninterrupted.epsilon, resumed.setup) == (0.1, SETUP)


def test_validation_selects_the_candidate_with_the_highest_score(chat_lm):
    options = RECIPE | {"epsilon": 2, "updates": 12, "candidates": 2}
    (selected,), (final,) = (
        train(chat_lm, SETUP, **options | {"select": select}) for select in ("validated", "final")
    )
    builder = ContextBuilder(chat_lm, SETUP, Recipe(**options))
    scores = compute_validation_scores(builder, [selected.source, final.source])
    assert selected.validation == pytest.approx(scores[0], abs=1e-4)
    assert scores[0] >= scores[1] - 1e-4


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_builds_its_contexts(chat_lm, preset):
    builder = ContextBuilder(chat_lm, SETUP, Recipe.named(preset, **RECIPE))
    row, weights, *_ = builder.sample_context(builder.generate_clean_replies(), 7, (0, 0))
    for term, term_weights in zip(builder.recipe.terms, weights, strict=True):
        assert term_weights.sum() == pytest.approx(
            term.weight * any(name in row.spans for name in term.spans)
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "bsae"}, "did you mean 'base'"),
        ({"epsilom": 1}, "did you mean 'epsilon'"),
        ({"seeds": [3, 3]}, "list each once"),
        ({"removal": "start"}, "can't be trained"),
        ({"terms": CrossEntropy("summary")}, "has none"),
        ({"validation_questions": ["Why", "two"]}, "keep the pools disjoint"),
        ({"training_turns": 4}, "takes 4 training questions"),
        ({"reply_tokens": 400}, "would grow to"),
        ({"cut": (5, 2)}, "cut=2 is not allowed"),
        ({"terms": NonfiniteTerm("target")}, "not finite"),
    ],
)
def test_invalid_options_are_rejected(chat_lm, options, message):
    with pytest.raises(mti.MTIError, match=message):
        train(chat_lm, SETUP, **RECIPE | options)
