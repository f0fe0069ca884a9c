"""What results draw, and how they show in a notebook."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import mti_jax as mti

TEXTS = ["the tide came in", "and went out"]
NOISE = mti.Attack(mti.Gaussian(3), layers=[1])
MARKUP_TEXT = "<script>$\\frac$"


def render_plot(result, *arguments, **options):
    ax = Figure().subplots()
    assert result.plot(*arguments, ax=ax, **options) is ax
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    ax.figure.draw_without_rendering()  # fails on text that is taken for a formula
    return ax


@pytest.fixture(scope="module")
def results(lm):
    return mti.sweep(lm, TEXTS, NOISE, over={"sigma": [2, 0.5], "layer": [0, 1, 2]})


def test_two_axes_make_a_heat_map_of_means(results):
    ax = render_plot(results)
    np.testing.assert_allclose(ax.images[0].get_array(), results["kl"].mean(["seed", "example"]))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("layer", "sigma")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["2", "0.5"]


def test_curves_have_the_summarys_intervals(results):
    expected = mti.summarize(results.sel(layer=2), "kl").sort_values("sigma")
    for ax in (render_plot(results[["kl"]].sel(layer=2)), render_plot(results, along="sigma")):
        line, _, (bars,) = ax.containers[-1]
        np.testing.assert_allclose(line.get_xydata(), expected[["sigma", "mean"]])
        np.testing.assert_allclose(np.array(bars.get_segments())[..., 1], expected[["low", "high"]])


def test_a_nonfinite_setting_is_marked_and_names_stay_text(results):
    diverged = results.assign(kl=results["kl"].where(results["layer"] != 1, np.inf)).assign_coords(
        sigma=[MARKUP_TEXT, "b"]
    )
    assert render_plot(diverged).collections[0].get_offsets().tolist() == [[1, 0], [1, 1]]
    assert render_plot(diverged, along="layer").lines[-1].get_xdata().tolist() == [1, 1]
    assert render_plot(diverged.sel(layer=0)).get_xticklabels()[0].get_text() == MARKUP_TEXT


def test_a_sweep_that_was_stored_is_summarized_and_drawn(results, tmp_path):
    results.to_netcdf(tmp_path / "sweep.nc")
    again = xr.load_dataset(tmp_path / "sweep.nc")
    np.testing.assert_allclose(mti.summarize(again)["mean"], mti.summarize(results)["mean"])
    assert mti.Sweep.plot(again, ax=Figure().subplots()).get_xlabel() == "layer"


def test_scores_are_drawn_by_token(lm):
    scores = mti.score(lm, TEXTS, NOISE)
    ax = render_plot(scores, "logprobs", example=1)
    np.testing.assert_array_equal(
        [line.get_ydata() for line in ax.lines], [scores.clean_logprobs[1], scores.logprobs[1]]
    )
    assert "".join(label.get_text() for label in ax.get_xticklabels()) == TEXTS[1]
    assert f"<td>{scores.kl[1].mean():.4g}</td>" in scores._repr_html_()
    with pytest.raises(mti.MTIError, match="did you mean 'entropy'"):
        scores.plot("entropie")


def test_a_generation_shows_its_divergence_and_escapes_its_text():
    first = mti.Generation([MARKUP_TEXT, "long " * 40], [[1, 2, 3], [4, 5]], ["length", "eos"])
    ax = render_plot(first, against=replace(first, tokens=[[1, 7, 7], [4, 5]]))
    assert [[bar.get_width() for bar in bars] for bars in ax.containers] == [[1, 2], [2, 0]]
    page = first._repr_html_()
    assert all(part in page for part in ("&lt;script&gt;", "mathjax_ignore", ("long " * 40).strip()))
    assert "<script" not in page


def test_a_classification_is_drawn_by_its_clean_prediction():
    result = mti.Classification(("no", MARKUP_TEXT), np.log([[0.7, 0.3]]), np.log([[0.1, 0.9]]))
    np.testing.assert_allclose(render_plot(result).lines[0].get_xydata(), [[0.9, 0.3]])
    assert "<script" not in result._repr_html_()


@pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning")
def test_an_evaluation_plots_clean_and_attacked_bars(lm):
    result = mti.evaluate(lm, "text", NOISE, data=[{"text": " ".join(TEXTS)}], window=12)
    heights = [bar.get_height() for bar in render_plot(result, "perplexity").patches]
    assert heights == [result.clean["perplexity"], result.attacked["perplexity"]]
    assert "perplexity" in result._repr_html_()


def test_tables_draw_their_own_columns(lm, calibration):
    table = mti.grid(lm, TEXTS, {MARKUP_TEXT: NOISE}, timings=0)
    np.testing.assert_allclose(render_plot(table).images[0].get_array(), table[["kl"]])
    curve = mti.roc(lm, TEXTS, mti.Detector(calibration), {MARKUP_TEXT: NOISE})
    np.testing.assert_allclose(
        render_plot(curve).lines[0].get_xydata(), curve[["false_alarm_rate", "detection_rate"]]
    )
    assert type(curve[["auc"]]) is pd.DataFrame
    bounds = mti.Bounds({"quantity": ["scores", "head_output"], "bound": [2, 4], "observed": [1, 3]})
    assert render_plot(bounds, "scores").lines[0].get_xydata().tolist() == [[2, 1]]


def test_an_audit_is_drawn_by_channel():
    influence = pd.DataFrame(
        {"question": MARKUP_TEXT, "channel": ["visible", "cache"] * 2, "kl": [4, 1, 2, 0]}
    )
    audit = mti.persistence.Audit("found", "none", influence, [])
    assert [bar.get_height() for bar in render_plot(audit).patches] == [3, 0.5]
    assert "<script" not in audit._repr_html_()


def test_a_conversation_shows_what_is_hidden_and_never_what_is_removed(chat_lm):
    chat = (
        mti.Conversation(chat_lm)
        .tell("secret", name="gone")
        .append(" note", "note")
        .tell("ok", "assistant")
        .close()
    )
    page = "".join(chat.remove("gone").hide("note")._repr_html_().split())
    assert "secret" not in page
    assert all(part in page for part in ("note&lt;/s&gt;", "<td>5</td><td>6</td>"))

    difference = chat.diff(chat.fork().recompute())
    np.testing.assert_allclose(render_plot(difference, "keys").images[0].get_array(), difference["keys"][0])
    assert render_plot(difference.sel(layer=1)).images[0].get_array().shape[0] == 1
    scores = chat.tell("so?").score("yes")
    np.testing.assert_array_equal(render_plot(scores).lines[0].get_ydata(), scores.logprobs[0])


def test_a_cache_shows_its_visible_entries(lm):
    cache = mti.prefill(lm, [[5, 6, 7, 8]], capacity=16).hidden(0, 1)
    norm = np.linalg.norm(cache.layers[2].keys[0, :, 1:4], axis=-1).mean()
    assert f"<th>2</th><td>3</td><td>{norm:.4g}</td>" in "".join(cache._repr_html_().split())
    assert repr(cache) == "Cache(3 layers, keys of shape (1, 2, 16, 8), length=[4])"


def test_a_replys_alarms_are_drawn_by_row_and_from_its_start(chat_lm):
    attack = mti.Attack(mti.Gaussian(1), layers=[2], schedule=mti.Once(4))
    chat = mti.Conversation(replace(chat_lm, eos_ids=()), attack, defense=mti.Checksum(), capacity=16)
    chat = chat.append("the sea").fork([0, 0])
    assert chat.reply(3).stopped_by == ["length"] * 2
    assert render_plot(chat.reply(3)).lines[0].get_xydata().tolist() == [[1.5, 0], [1.5, 1]]
