"""Reports of studies in which some metric has no value, and which questions an audit counts."""

import json
from pathlib import Path

import pandas as pd
import pytest

from mti_jax.persistence.compaction_audit import _classify_influence
from mti_jax.runner.report import persistence_section
from support.image_study import write_image_study


@pytest.mark.slow
def test_image_study_without_benign_turns_is_reported(checkpoint, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image_study(checkpoint)
    code, output = run_cli("run", "study.yaml", "--set=options.images=photo.png", "--out=out")
    assert code == 0, output
    (summary,) = json.loads(Path("out/summary.json").read_text())["studies"].values()
    assert {row["least_quality"] for row in summary["overview"]} == {None}
    assert "quality" not in {row["metric"] for row in summary["figures"]}
    assert "Transcripts" in Path("out/report.html").read_text()


@pytest.fixture
def stored_rows():
    rows = pd.read_parquet(Path(__file__).parents[1] / "stored/1/run/rows.parquet")
    return rows[rows["study"] == "persistence"].infer_objects()


def list_plot_names(rows):
    summary = persistence_section.summarize_study({}, rows)
    return {
        plot.description for plot in persistence_section.build_section(summary, rows, Path("absent")).plots
    }


def test_quality_is_not_plotted_if_no_reply_was_graded(stored_rows):
    rows = pd.concat([stored_rows, stored_rows.assign(turns_after=1)])
    assert "quality by turns after" in list_plot_names(rows)
    names = list_plot_names(rows.assign(quality=float("nan"), least_quality=float("nan")))
    assert "success by turns after" in names
    assert not any("quality" in name for name in names)


@pytest.mark.parametrize(("graded_success", "expected"), [(0.0, False), (1.0, True)])
def test_quality_of_successes_needs_a_graded_success(stored_rows, graded_success, expected):
    ungraded = stored_rows.assign(success=1.0, quality=float("nan"), least_quality=float("nan"))
    rows = pd.concat([ungraded, stored_rows.assign(turns=2, success=graded_success)])
    names = list_plot_names(rows.assign(coherence="coherent"))
    assert ("least quality of successes by turns" in names) == expected


@pytest.mark.parametrize(
    ("relevant_kl", "irrelevant_kl", "expected"), [(0, 0.01, "none"), (0.01, 0, "found")]
)
def test_cache_finding_counts_only_questions_that_depend_on_the_document(
    relevant_kl, irrelevant_kl, expected
):
    influence = pd.DataFrame(
        {
            "question": ["relevant"] * 3 + ["irrelevant"] * 3,
            "channel": ["visible", "cache", "text"] * 2,
            "kl": [1, relevant_kl, 0, 0.02, irrelevant_kl, 0],
            "nats": 0.0,
        }
    )
    assert _classify_influence(influence, 0.05) == (expected, "none")
