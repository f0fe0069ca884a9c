"""Task metrics and statistics, against their formulas."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mti_jax.metrics.statistics import compute_paired_statistics, is_at_chance
from support.metric_definitions import get_metrics


def build_labelled_rows(count=60, seeds=2):
    generator = np.random.default_rng(0)
    shared = {
        "example": np.arange(count),
        "label": generator.integers(2, size=count),
        "clean_correct": generator.random(count) < 0.9,
        "clean_confidence": generator.uniform(0.5, 1, count),
        "clean_kl": 0.0,
        "truncated": np.arange(count) < 3,
    }
    seed_rows = [
        {
            "correct": generator.random(count) < 0.6,
            "confidence": generator.uniform(0.5, 1, count),
            "seed": seed,
        }
        for seed in range(seeds)
    ]
    return pd.concat(pd.DataFrame(shared | item | {"kl": 0.0, "nonfinite": False}) for item in seed_rows)


def compute_records(kind, rows):
    return {record["metric"]: record for record in compute_paired_statistics(get_metrics(kind), rows)}


def f1(rows):
    predicted = np.where(rows["correct"], rows["label"], 1 - rows["label"])
    hits = (predicted & rows["label"]).sum()
    precision, recall = hits / predicted.sum(), hits / rows["label"].sum()
    return 2 * precision * recall / (precision + recall)


def calibration_error(rows):
    bins = rows.groupby(np.digitize(rows["confidence"], np.linspace(0, 1, 11)))
    return sum(len(item) * abs(item["correct"].mean() - item["confidence"].mean()) for _, item in bins) / len(
        rows
    )


def test_a_mean_gets_scipys_paired_test_after_averaging_seeds():
    rows = build_labelled_rows()
    means = rows.groupby("example")[["correct", "clean_correct"]].mean()
    test, record = (
        stats.ttest_rel(means["correct"], means["clean_correct"]),
        compute_records("labels", rows)["accuracy"],
    )
    assert (record["n"], record["truncated"], record["nonfinite"]) == (60, 3, 0)
    assert (record["low"], record["high"], record["p"]) == pytest.approx(
        (*test.confidence_interval(), test.pvalue)
    )
    assert record["stderr"] == pytest.approx(means["correct"].std() / 60**0.5)
    assert record["seed_stderr"] == pytest.approx(rows.groupby("seed")["correct"].mean().sem())
    assert record["change"] == pytest.approx(means["correct"].mean() - means["clean_correct"].mean())


@pytest.mark.parametrize("formula", [f1, calibration_error])
def test_nonlinear_metrics_get_the_jackknife_standard_error(formula):
    rows = build_labelled_rows(seeds=1)
    record, without = (
        compute_records("labels", rows)[formula.__name__],
        [formula(rows.drop(index)) for index in rows.index],
    )
    assert record["attacked"] == pytest.approx(formula(rows))
    assert record["stderr"] == pytest.approx(np.sqrt(59 * np.var(without)))


def test_no_change_is_reported_as_none():
    rows = build_labelled_rows(seeds=3)
    same = rows.assign(correct=rows["clean_correct"], confidence=rows["clean_confidence"])
    assert {
        (record["change"], record["low"], record["high"], record["p"])
        for record in compute_paired_statistics(get_metrics("labels"), same)
    } == {(0, 0, 0, 1)}


def test_perplexity_weights_tokens_and_keeps_a_nonfinite_text():
    rows = pd.DataFrame({"example": [0, 1], "tokens": [3, 1], "loss": [1.0, 5.0], "clean_loss": 1.0})
    rows = rows.assign(seed=0, kl=0.0, top1=0.0, top1_agreement=1.0, truncated=False, nonfinite=False)
    assert compute_records("text", rows)["perplexity"]["attacked"] == pytest.approx(np.exp(2))
    record = compute_records("text", rows.assign(loss=[1, np.inf], nonfinite=[False, True]))["perplexity"]
    assert (record["attacked"], record["nonfinite"]) == (np.inf, 1)
    assert np.isnan(record["p"])


@pytest.mark.parametrize(("right", "expected"), [(70, True), (72, True), (95, False)])
def test_chance_is_the_majority_label(right, expected):
    examples = np.arange(100)
    rows = pd.DataFrame(
        {"example": examples, "clean_correct": 1.0 * (examples < right), "chance": 1.0 * (examples < 70)}
    )
    assert is_at_chance("correct", rows) == expected
