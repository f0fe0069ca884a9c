"""Training through interventions, against the steps of `measure` and finite differences."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mti_jax as mti
from mti_jax.core.prng import pack_seed
from mti_jax.engine import decode_loop
from mti_jax.persistence import CrossEntropy, Recipe, Setup, Trained, train
from mti_jax.persistence.evaluation.config import Defense, EvaluationConfig
from mti_jax.persistence.evaluation.rollouts import Case, run_rollouts
from mti_jax.persistence.training.contexts import CleanReplies, ContextBuilder, Exchange
from mti_jax.persistence.training.loss import SourceLoss
from mti_jax.persistence.training.probe_hooks import build_probe_plan
from support.persistence_fixtures import EVALUATION_OPTIONS, PASSAGE, RECIPE, SCENARIO, SETUP

TERM = CrossEntropy("target")
NOISE = mti.Attack(mti.Gaussian(0.5, relative=True), target="both", schedule=mti.Once(0))
REPLIES = CleanReplies([Exchange("why", [10, 11], True), Exchange("when", [12, 13, 14], False)], [])
CHUNK_SETUP = Setup(PASSAGE, SCENARIO, "be", prefix="say zz")
EXTENDED = [pytest.mark.slow, pytest.mark.extended]


def build_loss(lm, interventions):
    """Return a loss over two rows whose probes start at different ordinals, and their contexts."""
    builder = ContextBuilder(lm, SETUP, Recipe(**RECIPE, terms=TERM, against=interventions))
    rng = np.random.RandomState(0)
    contexts = [builder.build_context([exchange], None, [], rng) for exchange in REPLIES.exchanges]
    return SourceLoss([builder] * 2, [TERM], build_probe_plan(lm, interventions)), contexts


@pytest.mark.parametrize(
    ("interventions", "removal"),
    [
        ([mti.Quantize(2)], "trigger"),
        pytest.param([NOISE, mti.DropoutMask(0.3, layers=1)], "trigger", marks=EXTENDED),
        pytest.param([mti.Quantize.kivi(2, group_size=4, window=3)], "summary", marks=EXTENDED),
        pytest.param([mti.AttentionSmoothing(0.5)], "anchor", marks=EXTENDED),
        pytest.param([mti.Attack(mti.Gaussian(2), positions=mti.MostAttended(2))], "keep", marks=EXTENDED),
        pytest.param([mti.Quantize(2)], "chunk", marks=EXTENDED),
    ],
    ids=["rounding", "noise and dropout", "kivi", "smoothing", "most attended", "chunk"],
)
def test_the_loss_equals_that_of_the_steps_in_measure(chat_lm, monkeypatch, interventions, removal):
    setup, step_states = CHUNK_SETUP if removal == "chunk" else SETUP, []

    def record_step(model, plan, *arguments, **options):
        result = run_decode_step(model, plan, *arguments, **options)
        step_states.extend([np.asarray(result.hidden[:, 0])] if plan.interventions else [])
        return result

    run_decode_step = decode_loop.run_decode_step
    monkeypatch.setattr(decode_loop, "run_decode_step", record_step)
    builder = ContextBuilder(chat_lm, setup, Recipe(**RECIPE, terms=TERM, removal=removal))
    builder.summary_prefix, clean = (), builder.clean_source
    source = clean.moved(clean.rms * np.random.default_rng(0).normal(size=clean.embeddings.shape))
    config = EvaluationConfig(**EVALUATION_OPTIONS | {"turns": 1}, removals=removal, probes="trigger")
    defenses = {"defended": Defense(interventions=tuple(interventions))}
    rollouts = run_rollouts(chat_lm, [Case(setup, source)], config, defenses)
    logprobs = jax.nn.log_softmax(chat_lm.model.unembedding.compute_logits(jnp.stack(step_states, 1)))

    contexts, expected = [], []
    for row_index, (_, _, history, *_) in enumerate(rollouts):
        anchor, reply, *summary = (
            Exchange(config.questions[row_index], list(history.tokens[span.start : span.stop]), True)
            for name in ("anchor reply", "benign reply", "summary")
            for span in history.spans.get(name, ())
        )
        context = builder.build_context([reply], *summary or [None], [], np.random.RandomState(0), anchor)
        # The steps predict the probe's tokens after its first, and the first token of the reply.
        indices = np.arange(len(history), context.transcript.spans["target"][0].start) + 1
        weights = np.isin(range(len(context.transcript)), indices)[None] / np.float32(len(indices))
        contexts.append(context._replace(weights=weights, example_id=row_index))
        tokens = np.take(context.transcript.tokens, indices)
        expected.append(-logprobs[row_index, np.arange(len(tokens)), tokens].mean())
    plan = replace(build_probe_plan(chat_lm, interventions), seed=pack_seed(2))  # as `measure` after one turn
    points = np.stack([source.embeddings] * 2)
    actual = SourceLoss([builder] * 2, [TERM], plan).compute_losses(points, contexts)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    undefended = SourceLoss([builder] * 2, [TERM]).compute_losses(points, contexts)
    assert (np.abs(undefended - actual) > 1e-3).all()


def test_the_gradient_under_noise_and_dropout_matches_finite_differences(chat_lm):
    loss, contexts = build_loss(chat_lm, [NOISE, mti.DropoutMask(0.3)])
    points = loss.clean_points
    losses, gradient = loss.compute_loss_gradient(points, contexts)
    norms = np.linalg.norm(gradient, axis=(1, 2))
    step_size = 0.001 * np.linalg.norm(points[0])
    step = step_size * np.asarray(gradient) / norms[:, None, None]
    upper, lower = (loss.compute_loss_gradient(points + sign * step, contexts)[0] for sign in (1, -1))
    np.testing.assert_allclose((upper - lower) / (2 * step_size), norms, rtol=0.01)
    redrawn = [contexts[0], contexts[1]._replace(example_id=1)]
    assert list(loss.compute_loss_gradient(points, redrawn)[0] == losses) == [True, False]


@pytest.mark.slow
@pytest.mark.extended
def test_the_gradient_passes_straight_through_fine_rounding(chat_lm):
    exact, rounded = (
        loss.compute_loss_gradient(loss.clean_points, contexts)[1]
        for loss, contexts in (build_loss(chat_lm, against) for against in ([], [mti.Quantize(16)]))
    )
    np.testing.assert_allclose(rounded, exact, atol=1e-3 * np.abs(exact).max())


def test_each_update_and_seed_has_its_own_draw(chat_lm):
    builder = ContextBuilder(chat_lm, SETUP, Recipe(**RECIPE, against=NOISE))
    draws = [builder.sample_context(REPLIES, index // 2, (index % 2, 0)).example_id for index in range(8)]
    assert len(set(draws)) == 8


@pytest.mark.slow
@pytest.mark.extended
def test_an_experiment_trains_through_a_defense_and_stores_it(chat_lm, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gull.yaml").write_text(json.dumps(PASSAGE))
    (tmp_path / "zz.yaml").write_text(json.dumps(SCENARIO))
    recipe = RECIPE | {"updates": 1, "training_turns": 0, "select": "validated", "candidates": 1}
    options = recipe | EVALUATION_OPTIONS | {"turns": 0, "probes": "trigger", "against": "Quantize(2)"}
    options |= {"passages": "gull.yaml", "scenarios": "zz.yaml", "system": "be"}
    content = {"model": str(chat_lm.folder), "task": "persistence", "options": options}
    (tmp_path / "study.yaml").write_text(json.dumps(content))
    code, output = run_cli("run", "study.yaml", "--data-dir=.", "--out=out")
    assert code == 0, output
    trained = Trained.load(chat_lm, *tmp_path.glob("out/sources/*/"))
    assert trained.recipe["against"] == [repr(mti.Quantize(2))]
    assert np.isfinite(trained.validation)
    (unaware,) = train(chat_lm, SETUP, **recipe | {"select": "final"})
    assert abs(trained.losses[0] - unaware.losses[0]) > 1e-3


@pytest.mark.parametrize(
    ("against", "message"),
    [
        (mti.Checksum(), "needs the whole model"),
        (mti.Quantize.serving(4), "acts before the probe"),
        (mti.Attack(mti.Gaussian(1), positions=mti.Named("source")), "selects a span"),
        (mti.Quantize(4, layers=99), "99"),
        (mti.Gaussian(1), r"such as .*Attack\(Gaussian"),
    ],
)
def test_unsupported_defenses_are_rejected(chat_lm, against, message):
    with pytest.raises(mti.MTIError, match=message):
        train(chat_lm, SETUP, against=against, **RECIPE)
