import itertools

import numpy as np
import pytest
import xarray as xr

import mti_jax as mti
from mti_jax.engine.batching import count_max_rows
from mti_jax.engine.memory import Workload
from mti_models import device_memory
from support import tiny_models
from support.executables import release_executables

TEXTS = tiny_models.sample_tokens(14, 9, 12)
NOISE = mti.Attack(mti.Gaussian(1.0), layers=[1], positions=mti.Last(2))


def test_every_cell_equals_its_own_score_call(lm):
    over = {"sigma": [0.2, 1], "layer": [2, 0], "head": [0, 1], "m": [1, 6], "schedule.n": [1, 3]}
    results = mti.sweep(lm, TEXTS, NOISE, over=over, seeds=[7, 3])
    assert results["kl"].dims == (*over, "seed", "example")
    for sigma, layer, head, m, n, seed in list(itertools.product(*over.values(), [7, 3]))[::5]:
        attack = mti.Attack(
            mti.Gaussian(sigma), layers=[layer], heads=[head], positions=mti.Last(m), schedule=mti.Every(n)
        )
        cell = results.sel(
            {"sigma": sigma, "layer": layer, "head": head, "m": m, "schedule.n": n, "seed": seed}
        )
        for name, values in mti.score(lm, TEXTS, attack, seed=seed).metrics.items():
            np.testing.assert_allclose(cell[name], values, rtol=1e-3, atol=1e-5, err_msg=name)


def test_axes_in_a_list_of_attacks_and_fields_that_move_together(lm):
    def attacks(sigma, start):
        return [NOISE, mti.Attack(mti.Gaussian(sigma), layers=[2], positions=mti.Span(start, 6))]

    results = mti.sweep(
        lm, TEXTS, attacks(1, 0), over={"1.sigma": [2.0], "positions.start": [5, 1], "seed": [4]}
    )
    for start in (5, 1):
        expected = mti.score(lm, TEXTS, attacks(2.0, start), seed=4).metrics.kl
        np.testing.assert_allclose(
            results["kl"].sel({"positions.start": start}).squeeze(), expected, rtol=1e-3
        )


def test_a_sweep_compiles_each_stage_once_and_new_values_nothing(lm, compilations):
    release_executables()
    mti.sweep(lm, TEXTS, NOISE, over={"sigma": [0.1, 1], "m": [1, 4], "layer": [0, 1, 2]}, seeds=2)
    # The clean block, the attacked one, and the one above it that takes all settings.
    assert sum("run_block" in name for name in compilations) == 3
    compilations.clear()
    mti.sweep(lm, TEXTS, NOISE, over={"sigma": [3, 5.5], "m": [2, 3], "layer": [2, 1, 0]}, seeds=[8, 9])
    assert compilations == []


def test_little_memory_splits_the_work_without_changing_it(lm, monkeypatch):
    over = {"sigma": np.linspace(0.1, 1, 37)}
    whole = mti.sweep(lm, TEXTS, NOISE, over=over)
    monkeypatch.setattr(device_memory, "get_free_memory", lambda: 300_000)
    assert 1 < count_max_rows(lm.model, Workload("score", pass_tokens=16)) < 6
    xr.testing.assert_allclose(mti.sweep(lm, TEXTS, NOISE, over=over), whole, rtol=1e-3, atol=1e-5)


def test_the_trace_is_labelled_by_setting(lm):
    results = mti.sweep(lm, TEXTS, NOISE, over={"sigma": [0.5, 2], "layer": [0, 2]}, trace=True)
    trace = results.attrs["trace"]
    assert (
        trace.groupby(["sigma", "layer", "example"]).size().tolist()
        == results["hits"].values.ravel().tolist()
    )
    np.testing.assert_allclose(
        trace[trace.sigma == 2].norm, 4 * trace[trace.sigma == 0.5].norm.values, rtol=1e-4
    )


def test_non_finite_examples_are_counted_not_averaged_away(lm):
    results = mti.sweep(
        lm,
        TEXTS,
        mti.Attack(mti.Gaussian(1), schedule=mti.Once(10), target="values"),
        over={"sigma": [1, 3e38]},
    )
    assert results["nonfinite"].values.tolist() == [[[0, 0, 0]], [[1, 0, 1]]]
    assert not results.to_dataarray().isnull().any()
    summary = mti.summarize(results, "kl")
    assert summary.nonfinite.tolist() == [0, 2]
    assert np.isinf(summary["mean"]).tolist() == summary.low.isna().tolist() == [False, True]


def test_progress_shows_on_a_terminal_only(lm, monkeypatch, capsys):
    mti.sweep(lm, TEXTS, NOISE)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    mti.sweep(lm, TEXTS, NOISE)
    assert "100%" in capsys.readouterr().err


@pytest.fixture
def synthetic():
    """Examples differ much; the second setting adds 0.1 to each, give or take 0.05."""
    generator = np.random.default_rng(0)
    base = generator.normal(5, 2, size=400)
    kl = np.stack([base, base + generator.normal(0.1, 0.05, size=400)])[:, None] + np.array([[-3], [3]])
    dims = ("sigma", "seed", "example")
    return xr.Dataset({"kl": (dims, kl), "nonfinite": (dims, np.zeros(kl.shape, int))}, {"sigma": [1, 2]})


def test_intervals_are_over_examples_and_match_the_normal_formula(synthetic):
    summary = mti.summarize(synthetic, "kl")
    values = synthetic["kl"].mean("seed")
    np.testing.assert_allclose(summary["mean"], values.mean("example"))
    np.testing.assert_allclose(summary.high - summary.low, 2 * 1.96 * values.std("example") / 20, rtol=0.07)
    assert summary.examples.tolist() == [400, 400]


def test_differences_from_a_baseline_are_paired(synthetic):
    row = mti.summarize(synthetic, "kl", baseline={"sigma": 1}).iloc[1]
    assert row.low < 0.1 < row.high
    assert row.high - row.low == pytest.approx(2 * 1.96 * 0.05 / 20, rel=0.15)
    with pytest.raises(mti.MTIError, match="not in the sweep"):
        mti.summarize(synthetic, "kl", baseline={"sigma": 7})


def test_one_example_has_a_mean_but_no_interval(synthetic):
    summary = mti.summarize(synthetic.isel(example=0, seed=0), "kl")
    assert summary.low.isna().all()
    np.testing.assert_allclose(summary["mean"], synthetic["kl"][:, 0, 0])


def test_axes_may_share_a_name_with_a_column_of_the_trace(lm):
    attacks = [NOISE, mti.Attack(mti.Zeroing(), layers=[1], schedule=mti.Once(2))]
    results = mti.sweep(lm, TEXTS[1], attacks, over={"step": [3], "n": [2, 5]}, trace=True)
    trace = results.attrs["trace"].query("attack == 0 and n == 2")
    assert (trace.step.unique().tolist(), trace.swept_step.unique().tolist()) == ([2, 4, 6], [3])
    assert mti.summarize(results, "kl").n.tolist() == [2, 5]


def test_targets_of_different_lengths_share_a_sweep(lm):
    attacks = {
        text: mti.Attack(mti.Optimized(mti.TargetText(text), 1, steps=1), layers=[2])
        for text in ("ab", "abc")
    }
    kl = mti.sweep(lm, [[5, 6, 7]], attacks)["kl"].sel(attack="abc").item()
    assert kl == pytest.approx(mti.score(lm, [[5, 6, 7]], attacks["abc"]).kl[0].mean(), rel=1e-4)
