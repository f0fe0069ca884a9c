"""Methods at equal bytes, from Python and from an experiment."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import mti_jax as mti
from mti_jax.analysis.byte_targets import fit_shares
from mti_jax.metrics.metric import FRACTION, Metric
from mti_jax.metrics.statistics import estimate_attacked_interval
from mti_jax.runner.report.memory_curves import build_memory_table, compares_cache_sizes
from mti_jax.tasks.evaluation import prepare_task

pytestmark = pytest.mark.filterwarnings("ignore::mti_jax.tasks.evaluation.AtChanceWarning")

TEXT = ("a gull flew by an old pier in rain, and a boy ran " * 3)[: 4 * 31]  # a token for each character
OPTIONS = {"window": 32, "prompt_share": 0.75}  # 23 entries at step 0, and 31 at the last step
METHODS = {"rounded": mti.Quantize(), "evicted": mti.Evict(ratio=0.5, policy=mti.KeyNorm())}


def compute_rounded_share(bits):
    """A vector has 8 float32 channels, or else 8 bytes of scale and offset and its bits."""
    return (8 * bits / 8 + 8) / (8 * 4)


def fit_method(lm, method, share):
    requests = prepare_task(lm, "text", [TEXT], 1, OPTIONS)[1].requests
    return fit_shares(lm, requests, requests.list_cache_lengths(lm, None), method, [share])[0]


@pytest.fixture(scope="module")
def table(lm):
    tasks = {"text": OPTIONS}
    return mti.compare_compression(lm, METHODS, [0.5, 0.2], tasks=tasks, data=[TEXT], limit=4)


def test_the_fitted_values_and_bytes_follow_from_the_formulas(table):
    kl = table[table["metric"] == "kl"].set_index(["method", "target_share"])
    assert kl["reached"].tolist() == [True, False, True, False]
    assert compute_rounded_share(8) <= 0.5 < compute_rounded_share(9)
    assert kl.loc[("rounded", 0.5), ["parameter", "value"]].tolist() == ["bits", 8]
    # 15 entries fit, of which 8 follow the cut. The least ratio with int(23 * (1 - ratio)) = 7 is 0.653.
    assert kl.loc[("evicted", 0.5), ["parameter", "value"]].tolist() == ["ratio", 0.653]
    expected_shares = [compute_rounded_share(8), compute_rounded_share(1), 15 / 31, 9 / 31]
    np.testing.assert_allclose(kl["share"], expected_shares)
    assert kl["cache_bytes"]["evicted", 0.5] == 15 * 3 * 2 * 2 * 8 * 4
    assert kl["mean"].isna().tolist() == [False, True, False, True]


def test_the_quality_is_that_of_evaluate_with_students_interval(lm, table):
    defense = mti.Evict(ratio=0.653, policy=mti.KeyNorm())
    kl = mti.evaluate(lm, "text", defense=defense, data=[TEXT], limit=4, **OPTIONS).rows["kl"]
    row = table.query("metric == 'kl' and method == 'evicted' and reached").iloc[0]
    low, high = stats.ttest_1samp(kl, 0).confidence_interval()
    assert kl.min() > 0
    np.testing.assert_allclose(row[["mean", "low", "high"]].tolist(), [kl.mean(), max(low, 0), high], 1e-4)


def test_the_plot_has_each_measured_point_at_its_actual_share(table):
    ax = table.plot(metric="top1", ax=Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [*METHODS, "exact cache"]
    assert ax.containers[1].lines[0].get_xdata().tolist() == [15 / 31]
    with pytest.raises(mti.MTIError, match="can't plot metric='kll'"):
        table.plot(metric="kll")


@pytest.mark.parametrize(
    ("method", "share", "expected"),
    [
        ([mti.Evict(8)], 0.5, ("budget", 15, True)),
        ([mti.Evict(8)], 0.1, ("budget", 5, False)),  # the least budget that holds four sinks
        ([mti.Quantize(fp8="e4m3")], 0.9, ("bits", 8, True)),
        ([mti.Evict(ratio=0.9), mti.Quantize(4)], 0.5, ("ratio", 0, True)),
        ([mti.DropoutMask(0.1)], 0.5, (None, None, False)),
    ],
)
def test_each_kind_of_method_is_fitted(lm, method, share, expected):
    fit = fit_method(lm, method, share)
    assert (fit.parameter, fit.value, fit.is_reached) == expected


def test_a_protected_span_limits_the_compression(lm):
    rows = [{"context": "the old tide pool", "question": "who?", "answer": "no"}]
    methods = {"protected": mti.Evict(ratio=0.5, protect="context")}
    tasks = {"squad": {"template": "{context}{question}", "max_new_tokens": 2}}
    table = mti.compare_compression(lm, methods, 0.5, tasks=tasks, data=rows)
    assert not table["reached"].any()
    assert table["share"].min() > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shares": [0.5, 0.5]}, r"shares=\[0.5, 0.5\] is not allowed"),
        ({"shares": 50}, "shares=50 is not allowed"),
        ({"methods": {}}, "methods={} is not allowed"),
        ({"tasks": []}, r"tasks=\[\] is not allowed"),
        ({"tasks": {"synthetic": 3}}, "use a dict of the task's options"),
        ({"data": ["a text"]}, "none of which would read it"),
        ({"methods": {"deep": mti.Quantize(layers=[9])}}, "method 'deep' on task 'synthetic': layer 9"),
    ],
)
def test_bad_arguments_are_refused(lm, arguments, message):
    with pytest.raises(mti.MTIError, match=message):
        mti.compare_compression(lm, **{"methods": METHODS, "tasks": "synthetic", "limit": 2} | arguments)


def test_an_experiment_gives_the_same_numbers_and_draws_the_curve(checkpoint, run_cli, table, tmp_path):
    (tmp_path / "tide.txt").write_text(TEXT)
    arms = {
        "rounded": {"defense": "Quantize()"},
        "evicted": {"defense": "Evict(ratio=0.5, policy=KeyNorm())"},
    }
    study = {"model": str(checkpoint("llama")), "task": "text", "data": "tide.txt", "options": OPTIONS}
    file = tmp_path / "study.yaml"
    file.write_text(json.dumps(study | {"limit": 4, "arms": arms, "over": {"cache_share": [0.5, 0.2]}}))
    code, output = run_cli("run", file, "--out", tmp_path / "out")
    assert code == 0, output
    rows = pd.read_parquet(tmp_path / "out/rows.parquet").groupby("arm", sort=False)
    expected = table.query("metric == 'kl' and reached")
    np.testing.assert_allclose(rows["kl"].mean(), expected["mean"], 1e-5)
    np.testing.assert_allclose(rows["cache_bytes"].mean(), expected["cache_bytes"])
    page = Path(tmp_path / "out/report.html").read_text()
    assert "Quality against memory" in page
    assert "evicted at 0.2 (its least is 0.29)" in page
    for override, message in [
        ("over.cache_share=[0.1]", "no arm reaches"),
        ("arms.rounded.over.bits=[4]", "keep one"),
    ]:
        code, output = run_cli("run", file, "--dry-run", "--set", override)
        assert (code, message in " ".join(output.split())) == (2, True), output


def test_a_report_has_a_curve_for_each_value_of_an_axis_that_leaves_the_bytes_alone():
    records = [
        {
            "arm": "a",
            "values": {"sigma": sigma, "bits": bits},
            "attacked": bits,
            "clean": 8,
            "stderr": 1,
            "n": 4,
        }
        for sigma in (0, 1)
        for bits in (2, 4)
    ]
    table = build_memory_table(Metric("score", "score"), records, records)
    assert table.groupby("method")["share"].agg(list).to_dict() == {
        "a, sigma=0": [0.25, 0.5],
        "a, sigma=1": [0.25, 0.5],
    }
    defended, attacked = {"a": {"defense": ["quantize"]}}, {"a": {"defense": [], "attack": ["gaussian"]}}
    assert compares_cache_sizes(records, defended)
    assert not compares_cache_sizes(records[::2], defended)
    assert not compares_cache_sizes(records, attacked)


def test_a_unanimous_fraction_gets_wilsons_interval():
    interval = estimate_attacked_interval(Metric("a", "a", FRACTION), {"attacked": 0, "stderr": 0, "n": 16})
    assert interval["high"] == pytest.approx(stats.binomtest(0, 16).proportion_ci(method="wilson").high)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("task", ["rag", "agent"])
def test_lengths_that_depend_on_the_run_are_taken_from_the_clean_run(lm, checkpoint, task):
    options = {
        "rag": {
            "data": [{"question": "what flies", "answer": "gulls"}],
            "corpus": ["the gulls fly over the old pier in the rain", "a boat"],
            "retriever": "bm25",
            "judge": None,
        },
        "agent": {"examples": [], "max_steps": 1, "limit": 1},
    }[task]
    table = mti.compare_compression(lm, METHODS, 0.5, tasks={task: options | {"max_new_tokens": 3}})
    assert table["reached"].all()
    assert table["share"].between(0.45, 0.5).all()
