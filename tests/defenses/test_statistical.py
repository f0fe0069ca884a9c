"""Calibration, NormClip, Detector and its ROC."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats

import mti_jax as mti
from benchmarks import torch_defenses, torch_loop
from support import tiny_models, torch_edits

CALIBRATION_TEXTS = tiny_models.sample_tokens(*[30] * 24, seed=7)  # the `calibration` fixture's texts
HELD_OUT_TEXTS = tiny_models.sample_tokens(30, 22, 30, 17)


@pytest.fixture(scope="module")
def entries(oracle):
    with torch.inference_mode():
        layers = torch_loop.prefill(oracle, torch.tensor(CALIBRATION_TEXTS)).layers
    return {(i, name): getattr(layers[i], name) for i in range(3) for name in ("keys", "values")}


def test_norm_clip_matches_pytorch(lm, oracle, calibration, entries):
    def compute_norm_limits(vectors):
        norm_groups = vectors.norm(dim=-1).split([1, 29], dim=2)
        low, high = (
            torch.stack([reduce(x, (0, 2)) for x in norm_groups], 1) for reduce in (torch.amin, torch.amax)
        )
        return low / 1.1, high * 1.1

    reference_defense = torch_defenses.NormClip(
        {source: compute_norm_limits(vectors) for source, vectors in entries.items()}
    )
    for factor in (4.0, 0.1):
        edit = torch_edits.edit(
            lambda x, scale=factor: scale * x, [1], slice(-2, None), targets=["keys", "values"]
        )
        attack = mti.Attack(
            lambda x, _, scale=factor: scale * x, layers=[1], positions=mti.Last(2), target="both"
        )
        expected, _ = torch_edits.score(oracle, HELD_OUT_TEXTS[0], edit, defense=reference_defense)
        scores = mti.score(lm, HELD_OUT_TEXTS[0], attack, defense=mti.NormClip(calibration))
        np.testing.assert_allclose(scores.logprobs[0], expected, atol=1e-4)


def test_norm_clip_keeps_scores_finite_under_flipped_exponents(lm, calibration):
    attack = mti.Attack(mti.BitFlip(0.05, bit=30), target="both")
    assert mti.score(lm, HELD_OUT_TEXTS, attack).metrics["nonfinite"].all()
    assert (
        not mti.score(lm, HELD_OUT_TEXTS, attack, defense=mti.NormClip(calibration))
        .metrics["nonfinite"]
        .any()
    )


def test_padding_and_batches_do_not_change_a_calibration(lm):
    a, b = (
        mti.calibrate(lm, HELD_OUT_TEXTS, batch_size=size).by_shape[2, 8].profiles["keys"] for size in (1, 4)
    )
    np.testing.assert_allclose(a.norms, b.norms, rtol=1e-4)
    np.testing.assert_allclose(a.statistics["channels"], b.statistics["channels"], atol=1e-4)


@pytest.mark.parametrize("statistic", ["channels", "norm"])
def test_scores_follow_their_formula(lm, calibration, entries, statistic):
    def standardize(values):
        return stats.zscore(values, axis=0)

    keys_and_values = np.concatenate(
        [entries[1, name][:, :, 1:].numpy() for name in ("keys", "values")], axis=1
    )
    vectors = keys_and_values.swapaxes(1, 2).reshape(-1, 4, 8).astype(np.float64)
    vectors = standardize(vectors) if statistic == "channels" else vectors
    expected = np.sqrt(np.mean(standardize(np.log(np.linalg.norm(vectors, axis=-1))) ** 2, axis=1))
    layer = mti.prefill(lm, CALIBRATION_TEXTS, capacity=30).layers[1]
    scores = mti.Detector(calibration, statistic=statistic).scores(layer, 1)
    np.testing.assert_allclose(scores[:, 1:].ravel(), expected / expected.max(), atol=1e-4)


def test_the_detector_reports_each_outlier_once_and_changes_nothing(lm, calibration):
    attack = mti.Attack(lambda x, _: 50 * x, layers=[2], positions=mti.Span(3, 5), schedule=mti.Once(6))
    scores = mti.score(lm, CALIBRATION_TEXTS[:2], attack, defense=mti.Detector(calibration, threshold=1.01))
    assert scores.alarms.values.tolist() == [
        [row, 6, "Detector", 2, position, "self"] for row in (0, 1) for position in (3, 4)
    ]
    # Keys 50 times as large magnify rounding, so they are compared within one compiled program.
    high_threshold = mti.score(
        lm, CALIBRATION_TEXTS[:2], attack, defense=mti.Detector(calibration, threshold=1e30)
    )
    assert high_threshold.alarms.empty
    np.testing.assert_array_equal(scores.logprobs, high_threshold.logprobs)
    low_threshold = mti.score(lm, CALIBRATION_TEXTS[:2], defense=mti.Detector(calibration, threshold=0.1))
    assert not low_threshold.alarms.empty
    np.testing.assert_allclose(
        low_threshold.logprobs, mti.score(lm, CALIBRATION_TEXTS[:2]).logprobs, atol=1e-5
    )


def test_evicting_flagged_entries_prevents_nan(lm, calibration):
    attack = mti.Attack(lambda x, _: x * jnp.nan, positions=mti.Span(3, 5), target="values")
    scores = mti.score(lm, CALIBRATION_TEXTS[:2], attack, defense=mti.Detector(calibration, evict=True))
    assert not scores.metrics["nonfinite"].any()


def test_the_roc_is_that_of_the_scores_and_norms_miss_a_rotation(lm, calibration):
    detector = mti.Detector(calibration, statistic="norm", layers=[1])
    attacks = [mti.Attack(mti.Gaussian(1.5)), mti.Attack(mti.Rotation(90))]
    curves = mti.roc(lm, CALIBRATION_TEXTS, detector, attacks, batch_size=8)
    auc = curves.groupby("attack")["auc"].first()
    assert auc["Rotation"] == pytest.approx(0.5, abs=1e-3)

    cache = mti.prefill(lm, np.array(CALIBRATION_TEXTS)[:, :-1], capacity=30)
    clean, attacked = (
        np.ravel(np.asarray(detector.scores(state.layers[1], 1))[:, :29])
        for state in (cache, mti.corrupt(lm, cache, attacks[0]))
    )
    expected = stats.mannwhitneyu(attacked, clean).statistic / len(clean) ** 2
    assert 0.6 < expected == pytest.approx(auc["Gaussian"], abs=1e-4)
    point = curves[curves.attack == "Gaussian"].iloc[300]
    assert point.detection_rate == pytest.approx((attacked > point.threshold).mean(), abs=2e-3)
    assert point.false_alarm_rate == pytest.approx((clean > point.threshold).mean(), abs=2e-3)


def test_invalid_calibration_and_detector_inputs_are_refused(lm, checkpoint, calibration):
    with pytest.raises(mti.MTIError, match="at least 32"):
        mti.calibrate(lm, "a")
    with pytest.raises(mti.MTIError, match="context is 384"):
        mti.calibrate(lm, tiny_models.sample_tokens(385))
    with pytest.raises(mti.MTIError, match=r"use mti\.calibrate on"):
        mti.score(mti.load(checkpoint("gpt2")), HELD_OUT_TEXTS, defense=mti.NormClip(calibration))
    with pytest.raises(mti.MTIError, match="changes no entry"):
        mti.roc(
            lm, HELD_OUT_TEXTS, mti.Detector(calibration, layers=[0]), mti.Attack(mti.Zeroing(), layers=[1])
        )
