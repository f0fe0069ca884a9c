"""The charts of one persistence study use the same style for the same condition."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from mti_jax.persistence.evaluation.chart_tables import plot_sources


def get_curve_colors(rows, by, metric):
    ax = plot_sources(rows, by, metric, Figure().subplots())
    return {curve.get_label(): curve.lines[0].get_color() for curve in ax.containers}


def test_a_condition_keeps_its_color_when_other_curves_are_split_or_absent():
    stored = pd.read_parquet(Path(__file__).parents[1] / "stored/1/run/rows.parquet")
    stored = stored[stored["study"] == "persistence"].infer_objects()
    rows = pd.concat([stored.assign(turns=turns, removal="summary") for turns in (1, 2)], ignore_index=True)
    rows["success"] = (rows["source"] == "attacked") & (rows["defense"] == "none")

    by_turns = get_curve_colors(rows, "turns", "success")
    split = get_curve_colors(rows, "turns_after", "success")
    assert len(set(split.values())) == len(split) == 4
    assert (split["clean"], split["recomputed"]) == (by_turns["clean"], by_turns["recomputed"])
    assert get_curve_colors(rows, "turns_after", "quality_of_successes") == {
        name: split[name] for name in ("attacked, 1 before", "attacked, 2 before")
    }
