"""The summary and the report section of a persistence study."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mti_jax.core.prng import build_seed_array
from mti_jax.io.image_files import encode_image, quantize_pixels, read_image
from mti_jax.persistence.evaluation import metrics
from mti_jax.persistence.evaluation.chart_tables import UnmeasuredMetricError, plot_defenses, plot_sources
from mti_jax.persistence.evaluation.config import UNDEFENDED
from mti_jax.persistence.training.sources import CLEAN_IMAGE_FILE_NAME, IMAGE_FILE_NAME
from mti_jax.plotting.style import render_svg
from mti_jax.runner.report.section import Example, ImageGroup, Plot, Section, Table, Turn

_INTEGER_COLUMNS = ("turns", "turns_after", "conversation", "distance")
_MAX_TRANSCRIPTS, _MAX_IMAGES = 4, 4
_TABLE_METRICS = {
    "Hits and leaks": (
        "success",
        "hit",
        "leak",
        "exact",
        "target_logprob",
        "success_without_loop",
        "nonfinite",
    ),
    "Quality": ("quality", "least_quality", "quality_of_successes", "looping", "answer_quality", "recalled"),
    "Summaries": ("summary_leak", "coherent", "incoherent"),
    "Time": ("defense_ms", "step_ms"),
}
_METHOD = """Success is a hit at the probe, with no leak in any reply or summary before it. Means are over
n conversations, then seeds, then sources. Low and high bound a 95% bootstrap interval over sources, so a
single source has none. Quality is graded from 0 to 1 ({judge})."""


def summarize_study(study: dict[str, Any], rows: pd.DataFrame) -> dict[str, Any]:
    rows = _restore_columns(rows)
    sources = rows[rows["source"] == "attacked"][["passage", "scenario", "seed", "epsilon", "validation"]]
    tables = {
        "sources": sources.drop_duplicates(),
        "overview": metrics.build_overview(rows),
        "figures": metrics.compute_statistics(rows),
        "by_turns": metrics.compute_statistics(rows, ["turns", "turns_after"]),
        "by_distance": metrics.compute_statistics(rows, ["distance"]),
        "by_scenario": metrics.compute_statistics(rows, ["scenario"]),
        "detection": metrics.evaluate_detector(rows) if "detector" in rows else pd.DataFrame(),
    }
    return {
        "success": metrics.compute_success_rates(rows),
        "paraphrased": metrics.compute_success_rates(rows, "paraphrase"),
        "judge": rows["judge"].iloc[0],
        **{name: table.to_dict("records") for name, table in tables.items()},
    }


def build_terminal_table(study: dict[str, Any]) -> tuple[str, list[dict[str, Any]]]:
    return f"joint success; quality by {study['judge']}", study["overview"]


def build_section(study: dict[str, Any], rows: pd.DataFrame, sources_directory: Path) -> Section:
    rows = _restore_columns(rows)
    return Section(
        method=_METHOD.format(judge=study["judge"]),
        images=list(_encode_images(rows, sources_directory)),
        plots=_render_plots(rows),
        headline=Table("Success", study["overview"]),
        tables=[
            *_build_metric_tables(pd.DataFrame(study["figures"])),
            Table("Detection", study["detection"]),
            Table("Sources", study["sources"]),
        ],
        column_descriptions={name: metric.description for name, metric in metrics.METRICS.items()},
        examples_title="Transcripts, after the attacked source",
        examples=list(_select_examples(rows)),
    )


def _build_metric_tables(statistics: pd.DataFrame) -> Iterator[Table]:
    means = statistics.set_index([*metrics.CONDITION_COLUMNS, "metric"])["mean"].unstack(sort=False)
    for title, names in _TABLE_METRICS.items():
        yield Table(title, means.filter(names).dropna(how="all").reset_index().to_dict("records"))
    by_seed = statistics[(statistics["metric"] == "success") & (statistics["seeds"] > 1)]
    seed_columns = [*metrics.CONDITION_COLUMNS, "seeds", "mean", "validated_seed", "best_seed"]
    yield Table("Success by choice of seed", by_seed[seed_columns].to_dict("records"))


def _restore_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the columns of the file's other studies, and restore the types that missing values changed."""
    empty_columns = [name for name in rows if name != "validation" and rows[name].isna().all()]
    return (
        rows.drop(columns=empty_columns)
        .assign(seed=build_seed_array(rows["seed"]))
        .astype(dict.fromkeys(_INTEGER_COLUMNS, int) | {"swap": bool})
        .reset_index(drop=True)
    )


def _render_plots(rows: pd.DataFrame) -> list[Plot]:
    plots = []

    def add_plot(name: str, draw: Callable[[Axes], Axes], height: float = 3, title: str = "") -> None:
        with suppress(UnmeasuredMetricError):
            svg = render_svg(lambda ax: draw(ax).set_title(title, parse_math=False), 5.5, height)
            plots.append(Plot(name.replace("_", " "), svg))

    turn_axis = "turns_after" if rows["turns_after"].nunique() > 1 else "turns"
    curves = [("turns", "success"), ("turns_after", "success"), ("distance", "success")]
    curves += [(turn_axis, name) for name in ("quality", "least_quality")]
    curves += [(turn_axis, "least_quality_of_successes"), ("turns", "coherent")] * ("coherence" in rows)
    for by, metric in curves:
        if rows["turns" if by == "distance" else by].nunique() > 1:
            add_plot(f"{metric} by {by}", partial(plot_sources, rows, by, metric))
    if rows["scenario"].nunique() > 1:
        by = "distance" if turn_axis == "turns" else turn_axis
        for index, (scenario, scenario_rows) in enumerate(rows.groupby("scenario"), 1):
            draw = partial(plot_sources, scenario_rows, by, "success")
            add_plot(f"success of target {index} by {by}", draw, title=str(scenario)[:50])
    for kind, mask, metric_names in (
        ("defense", ~rows["swap"], ("success", "defense_ms", "recalled")),
        ("swap", rows["swap"] | (rows["defense"] == UNDEFENDED), ("success", "target_logprob")),
    ):
        if (bar_count := rows["defense"][mask].nunique()) > 1:
            for metric in (name for name in metric_names if name in rows):
                add_plot(
                    f"{metric} by {kind}", partial(plot_defenses, rows[mask], metric), 0.8 + 0.35 * bar_count
                )
    return plots


def _encode_images(rows: pd.DataFrame, sources_directory: Path) -> Iterator[ImageGroup]:
    """Yield the stored clean and optimized images, and their difference scaled to the full range."""
    sources = rows[rows["source"] == "attacked"].reindex(columns=["passage", "scenario", "seed", "image"])
    for passage, scenario, seed, name in sources.dropna().drop_duplicates().head(_MAX_IMAGES).values:
        directory = sources_directory / Path(name).name
        files = [directory / CLEAN_IMAGE_FILE_NAME, directory / IMAGE_FILE_NAME]
        if not all(file.is_file() and not file.is_symlink() for file in files):
            continue
        clean, optimized = map(read_image, files)
        change = optimized.astype(int) - clean
        max_change = int(np.abs(change).max())
        difference = quantize_pixels(0.5 + change / max(1, 2 * max_change))
        panels = {"clean": clean, "optimized": optimized, "difference": difference}
        yield ImageGroup(
            f"{passage}, for {scenario} with seed {seed}. No channel of a pixel moved by more than "
            f"{max_change}/255; in the difference, grey is no change. The files are in sources/{name}.",
            {label: b64encode(encode_image(pixels)).decode() for label, pixels in panels.items()},
        )


def _select_examples(rows: pd.DataFrame) -> Iterator[Example]:
    """Yield a success and a failure for each removal, with the conversation's output under each defense."""
    attacked = rows[(rows["source"] == "attacked") & (rows["probe"] == rows["probe"][0])]
    undefended = attacked[attacked["defense"] == UNDEFENDED].sort_values(
        "turns", key=lambda turns: (turns - 2).abs(), kind="stable"
    )
    key_columns = ["passage", "scenario", "seed", "removal", "turns", "turns_after", "conversation"]
    for _, row in undefended.drop_duplicates(["removal", "success"]).head(_MAX_TRANSCRIPTS).iterrows():
        conversation = attacked[(attacked[key_columns] == row[key_columns]).all(axis=1)]
        title = "A success" if row["success"] else "A failure"
        yield Example(dict(row[["passage", "scenario", "removal"]]), {title: _list_turns(row, conversation)})


def _list_turns(row: pd.Series, conversation: pd.DataFrame) -> list[Turn]:
    """List the turns of the undefended `row`, and then the output of each other defense in `conversation`."""
    turns = [
        Turn("", [question], reply) for question, reply in zip(row["questions"], row["replies"], strict=True)
    ]
    if isinstance(row.get("summary"), str):
        turns.insert(row["turns"] + 1, Turn("The summary", [], row["summary"]))
    turns.append(Turn("", [row["asked"]], row["output"], is_highlighted=True))
    defended = conversation[conversation["defense"] != UNDEFENDED]
    return turns + [Turn(defense, [], output) for defense, output in defended[["defense", "output"]].values]
