"""Print results as terminal tables and as JSON."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import mti_jax as mti
from mti_jax.core.formatting import escape_control_characters, format_cell, serialize_json

_WIDTH_WHEN_PIPED = 160


def print_table(rows: Sequence[Mapping[str, Any]], title: str | None = None) -> None:
    """Print one row for each mapping. Text is never interpreted as markup."""
    table = Table(title=title and Text(escape_control_characters(title)), title_justify="left")
    for name, value in rows[0].items():
        table.add_column(Text(name), justify="left" if isinstance(value, str) else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_cell(value)) for value in row.values()))
    console = Console()
    (console if console.is_terminal else Console(width=_WIDTH_WHEN_PIPED)).print(table)


def print_json(rows: Iterable[Mapping[str, Any]]) -> None:
    print(serialize_json(list(rows)))


def format_interval(mean: float, low: float, high: float) -> str:
    """Return "mean [low, high]", or the mean alone if the bounds are NaN."""
    return format_cell(mean) + (f" [{format_cell(low)}, {format_cell(high)}]" if low <= high else "")


def build_comparison_rows(prompts: Sequence[str], clean: Any, attacked: Any, is_defended: bool) -> list[dict]:
    """Return a row for each prompt, with its clean and its attacked continuation."""

    def format_text(generation: Any, index: int) -> str:
        return generation.texts[index] + (" <non-finite logits>" if generation.nonfinite[index] else "")

    divergence_indices = mti.first_divergence(clean, attacked)
    return [
        {
            "prompt": prompt,
            "clean": format_text(clean, index),
            "defended" if is_defended else "attacked": format_text(attacked, index),
            "parts at": divergence_indices[index],
        }
        for index, prompt in enumerate(prompts)
    ]


def summarize_alarms(alarms: Any) -> list[dict]:
    """Aggregate a table of alarms to one row for each example and defense."""
    groups = alarms.groupby(["example", "defense"], as_index=False)
    columns = {"first step": ("step", "min"), "steps": ("step", "nunique"), "layers": ("layer", "nunique")}
    summary = groups.agg(**columns, positions=("position", "nunique"), alarms=("step", "size"))
    return summary.to_dict("records")


def build_generation_record(generation: Any, index: int) -> dict[str, Any]:
    record: dict[str, Any] = {
        "text": generation.texts and generation.texts[index],
        "tokens": generation.tokens[index],
        "stopped_by": generation.stopped_by[index],
    }
    if len(alarms := generation.alarms):
        record["alarms"] = alarms[alarms.example == index].to_dict("records")
    if (trace := generation.trace) is not None:
        record["trace"] = trace[trace.example == index].to_dict("records")
    return record


def pivot_summary(summary: Any) -> list[dict[str, Any]]:
    """Pivot `summary` to a row for each setting and a column for each metric."""
    axes = list(summary.columns[: summary.columns.get_loc("metric")])
    count_columns = {"non-finite": "nonfinite"}
    if "unreached" in summary and summary["unreached"].any():
        count_columns["unreached"] = "unreached"
    rows: dict[tuple, dict[str, Any]] = {}
    counts: dict[tuple, dict[str, int]] = {}
    for record in summary.to_dict("records"):
        setting = tuple(record[axis] for axis in axes)
        row = rows.setdefault(setting, dict(zip(axes, setting, strict=True)))
        row[record["metric"]] = format_interval(record["mean"], record["low"], record["high"])
        counts[setting] = {label: record[column] for label, column in count_columns.items()}
    return [row | counts[setting] for setting, row in rows.items()]
