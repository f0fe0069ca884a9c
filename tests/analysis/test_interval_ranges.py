"""Intervals stay within their metric's range, and are unchanged inside it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import mti_jax as mti
from mti_jax.metrics.metric import PERPLEXITY
from mti_jax.metrics.statistics import compute_paired_statistics
from mti_jax.runner.report.task_section import list_curve_tables, plot_dose_response
from support.metric_definitions import get_metrics

TEXT_COLUMNS = {"tokens": 1, "loss": 1.0, "clean_loss": 1.0, "kl": 0.0, "clean_kl": 0.0, "top1": 0.0}
TEXT_COLUMNS |= {"clean_top1": 0.0, "top1_agreement": 1.0, "clean_top1_agreement": 1.0}
SKEWED_LOSSES = [1.0, 1.0, 1.0, 20.0]


def build_rows(**columns):
    rows = pd.DataFrame(TEXT_COLUMNS | columns)
    return rows.assign(example=rows.index, seed=0, truncated=False, nonfinite=False)


def compute_record(metric, rows):
    return next(
        record
        for record in compute_paired_statistics(get_metrics("text"), rows)
        if record["metric"] == metric
    )


def build_sweep(metric, values, value_range):
    dims = ("sigma", "example")
    variables = {metric: (dims, values, {"value_range": value_range})}
    return xr.Dataset(variables | {"nonfinite": (dims, np.zeros_like(values))}, {"sigma": range(len(values))})


@pytest.mark.parametrize(
    ("metric", "clean", "attacked", "expected_low", "expected_high"),
    [
        ("kl", [0.0] * 3, [0.1, 0.1, 5], 0, None),
        ("top1", [1.0] * 23 + [0], [0.0] * 24, -1, None),
        ("top1", [0.0] * 3, [1.0, 1, 0], None, 1),
        ("top1", [0.5, 0.6, 0.7], [0.4, 0.45, 0.6], None, None),
        ("top1_agreement", [1.0] * 3, [0.0, 1, 0.5], -1, 0),
    ],
)
def test_paired_interval_is_scipys_within_the_range(metric, clean, attacked, expected_low, expected_high):
    record = compute_record(metric, build_rows(**{metric: attacked, f"clean_{metric}": clean}))
    test = stats.ttest_rel(attacked, clean)
    low, high = test.confidence_interval()
    expected = low if expected_low is None else expected_low, high if expected_high is None else expected_high
    assert (record["low"], record["high"], record["p"]) == pytest.approx((*expected, test.pvalue))


def test_perplexity_cannot_fall_below_one():
    record = compute_record("perplexity", build_rows(loss=SKEWED_LOSSES))
    assert record["clean"] + record["low"] == pytest.approx(1)
    assert record["high"] > record["change"] > 0


def test_bootstrap_of_pseudo_values_is_clipped():
    perplexities = get_metrics("text")[1].compute_example_values(build_rows(loss=[1, 1, 1, 1, 1, 1, 9, 30.0]))
    results = build_sweep("perplexity", [np.full(8, 3.0), perplexities], [1, np.inf])
    assert mti.summarize(results, "perplexity").low.tolist() == [3, 1]
    assert mti.summarize(results, "perplexity", baseline={"sigma": 0}).low.tolist() == [0, -2]

    results = build_sweep("clean_f1", [[1.5, 1.5, -0.3], [-0.5, -0.5, 1.3]], [0, 1])
    assert mti.summarize(results, "clean_f1")[["low", "high"]].values.tolist() == [[0, 1], [0, 1]]
    assert mti.summarize(results, "clean_f1", baseline={"sigma": 0}).iloc[1][["low", "high"]].tolist() == [
        -1,
        1,
    ]


def test_an_event_named_like_a_metric_is_not_clipped():
    summary = mti.summarize(build_sweep("recall", [[-2.0, 3.0]], [-np.inf, np.inf]), "recall")
    assert (summary.low[0], summary.high[0]) == (-2, 3)


def test_report_error_bars_stay_within_the_range():
    record = compute_record("perplexity", build_rows(loss=[0.0, 0.1, 8.0]))
    assert record["attacked"] - record["stderr"] < 0
    records = [record | {"arm": "noise", "values": {"sigma": sigma}} for sigma in (1, 2, 3)]
    (table,) = list_curve_tables(records)
    _, _, (bars,) = plot_dose_response(table, PERPLEXITY, Figure().subplots()).containers[0]
    np.testing.assert_allclose(bars.get_segments()[0][:, 1], [1, record["attacked"] + record["stderr"]])
