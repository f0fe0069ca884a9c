"""Norms are averaged over what an attack hit, and summaries count the other examples."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import mti_jax as mti
from mti_jax.cli.display import pivot_summary
from mti_jax.metrics.statistics import compute_paired_statistics
from support import tiny_models
from support.metric_definitions import get_metrics

TEXTS = tiny_models.sample_tokens(14, 9, 12)
ROTATION = mti.Attack(mti.Rotation(60), layers=[1], schedule=mti.Once(10))  # a relative norm of 2 sin 30° = 1


@pytest.fixture
def results():
    """By step, seed and example. A norm of 0 with a hit is a draw that changed nothing."""
    dims = ("step", "seed", "example")
    hits = np.array([[[1, 1, 1, 1], [1, 1, 1, 1]], [[1, 1, 1, 0], [1, 0, 1, 0]], [[0] * 4] * 2])
    norm = hits * np.array([[1.0, 2, 3, 4], [2, 7, 0, 9], [0, 0, 0, 0]])[:, None]
    variables = {"norm": norm, "kl": norm, "hits": hits, "nonfinite": 0 * hits}
    return xr.Dataset({name: (dims, values) for name, values in variables.items()}, {"step": [0, 1, 2]})


def test_a_short_text_does_not_lower_the_norm(lm):
    summary = mti.summarize(mti.sweep(lm, TEXTS, ROTATION), "relative_norm").iloc[0]
    assert summary[["mean", "low", "high"]].tolist() == pytest.approx([1, 1, 1], rel=1e-5)
    assert (summary.examples, summary.unreached) == (3, 1)
    table = mti.grid(lm, TEXTS, ROTATION, timings=0)
    assert table.relative_norm.tolist() == pytest.approx([0, 1], rel=1e-5)
    assert table.unreached.tolist() == [0, 1]
    assert mti.summarize(mti.sweep(lm, TEXTS), "kl").unreached.tolist() == [0]


def test_only_norms_exclude_seeds_and_examples_without_hits(results):
    summary = mti.summarize(results, ["norm", "kl"]).set_index("metric")
    np.testing.assert_allclose(summary["mean"]["norm"], [2.5, 3, np.nan])
    np.testing.assert_allclose(summary["mean"]["kl"], [2.5, 5.5 / 4, 0])
    assert summary.unreached["kl"].tolist() == [0, 1, 4]
    expected = mti.summarize(results.isel(step=1, seed=0, example=[0, 1, 2]), "kl")
    assert summary.loc["norm"].iloc[1][["low", "high"]].tolist() == [expected.low[0], expected.high[0]]


@pytest.mark.parametrize(("baseline", "expected"), [(0, [0, 1, np.nan]), (1, [-1, 0, np.nan])])
def test_paired_norms_need_a_hit_in_both_settings(results, baseline, expected):
    summary = mti.summarize(results, "norm", baseline={"step": baseline})
    np.testing.assert_allclose(summary["mean"], expected)
    assert summary.unreached.tolist() == [baseline, 1, 4]


def test_norms_without_hit_counts_are_refused(results):
    with pytest.raises(mti.MTIError, match="keep the variable 'hits'"):
        mti.summarize(results.drop_vars("hits"), "norm")


def test_heat_map_and_terminal_table_follow_the_summary(results):
    ax = mti.Sweep.plot(results.expand_dims(layer=[0]), "norm", ax=Figure().subplots())
    assert ax.images[0].get_array().tolist() == [[2.5, 3, None]]
    rows = pivot_summary(mti.summarize(results, ["norm", "kl"]))
    assert [row["unreached"] for row in rows] == [0, 1, 4]
    assert list(rows[0]) == ["step", "norm", "kl", "non-finite", "unreached"]


def test_bounds_task_averages_key_change_over_hit_examples():
    rows = pd.DataFrame(
        {metric.name: 0.0 for metric in get_metrics("bounds")} | {"key_change": [2.0, 4, 0, 0]}
    )
    rows = rows.assign(example=range(4), seed=0, truncated=False, nonfinite=False, clean_key_change=0.0)
    with_hits, without_hits = (
        {line["metric"]: line for line in compute_paired_statistics(get_metrics("bounds"), table)}[
            "key_change"
        ]
        for table in (rows.assign(hits=[1, 1, 1, 0]), rows)
    )
    assert (with_hits["clean"], with_hits["attacked"], with_hits["unreached"]) == pytest.approx((0, 2, 1))
    assert without_hits["attacked"] == pytest.approx(3)
