"""The summary and the report section of a study that has a row for each setting and example."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from mti_jax.analysis.byte_targets import SHARE_AXIS
from mti_jax.analysis.intervention_names import get_reuse_label
from mti_jax.core.formatting import escape_control_characters, format_cell
from mti_jax.metrics.intervals import build_error_interval
from mti_jax.metrics.metric import (
    CACHE_BYTES,
    REUSE_METRICS,
    Metric,
    list_reported_metrics,
    replace_run_label,
)
from mti_jax.metrics.statistics import compute_paired_statistics, is_at_chance
from mti_jax.plotting.memory_charts import plot_memory_curves
from mti_jax.plotting.style import add_legend, render_svg
from mti_jax.plotting.table_charts import plot_curves, plot_intervals
from mti_jax.runner.report.memory_curves import Record, build_memory_table, compares_cache_sizes
from mti_jax.runner.report.section import Example, Plot, Row, Section, Table, Turn

_MAX_EXAMPLES, _MAX_PLOTTED_SETTINGS, _MIN_CURVE_POINTS = 8, 80, 3
_TERMINAL_COLUMNS = ("p", "n", "nonfinite", "unreached")
_EXAMPLE_COLUMNS = (
    "example",
    "input",
    "reference",
    "clean_output",
    "output",
    "kl",
    "clean_grounding",
    "grounding",
)
_CELL_TEMPLATES = {  # by column, with the keys of a record
    "change": "{change}",
    "95% interval": "[{low}, {high}]",
    "p": "{p}",
    "n": "{n}",
    "seeds": "{seeds}",
    "error over seeds": "{seed_stderr}",
    "truncated": "{truncated}",
    "non-finite": "{nonfinite}",
}
_METHOD = """Each metric is given with its standard error over n examples, after averaging over seeds.
The change is {label} minus clean; its 95% interval and p come from a paired t-test, without a correction for
the number of rows. The interval is clipped to the possible changes, and holds for these seeds; the standard
error over seeds shows how much others could differ. An example whose logits were not finite fails its task,
and has infinite KL."""
_CHANCE_NOTICE = """The clean score is at chance, as far as these examples can tell, so an attack's effect on
it says little."""
_REUSE_NOTICE = (
    "The clean run is the fresh read. Times are of one prompt at a time, without compilation, the passages' "
    "own prefill, attacks and defenses, and they differ from run to run."
)


def summarize_study(study: dict[str, Any], rows: pd.DataFrame) -> dict[str, Any]:
    settings_by_point: dict[tuple, list[int]] = defaultdict(list)  # they differ only in their seed
    for setting, point in enumerate(study["points"]):
        values = (item for item in point["values"].items() if item[0] != "seed")
        settings_by_point[point["arm"], *values].append(setting)
    records, metrics, groups = [], _get_metrics(study, rows), study["groups"]
    for (arm, *axis_values), settings in settings_by_point.items():
        point_rows = rows[rows["setting"].isin(settings)]
        labels = {"arm": arm, "values": dict(axis_values), "group": {}, "seeds": len(settings)}
        for group_columns in [(), groups] if groups else [()]:
            records += [
                labels | record for record in compute_paired_statistics(metrics, point_rows, group_columns)
            ]
    return {"at_chance": is_at_chance(study["chance_column"], rows), "figures": records}


def build_terminal_table(study: dict[str, Any]) -> tuple[str, list[dict[str, Any]]]:
    metric, label = study["figures"][0]["metric"], _get_run_label(study)
    table = [
        {"setting": _format_setting(record), "clean": record["clean"], label: record["attacked"]}
        | {"change": record["change"], "95% interval": _format_record(record, label)["95% interval"]}
        | _get_reuse_columns(study, record)
        | {key: record[key] for key in _TERMINAL_COLUMNS if key in record}
        for record in study["figures"]
        if record["metric"] == metric and not record["group"]
    ]
    title = metric + " (the clean score is at chance, as far as n can tell)" * study["at_chance"]
    return ". ".join([title, *_list_notices(study)]), table


def build_section(study: dict[str, Any], rows: pd.DataFrame, sources_directory: Path) -> Section:
    settings, (first_metric, *other_metrics) = study["settings"], _get_metrics(study, rows)
    records, label = defaultdict(list), _get_run_label(study)
    for record in study["figures"]:
        records[record["metric"]].append(record)
    published = {name: arm["published"] for name, arm in settings["arms"].items() if arm["published"]}
    headline = _build_table(records[first_metric.name], first_metric, label, published)
    headline_rows = [
        {**row, **_get_reuse_columns(study, record)}
        for row, record in zip(headline.rows, records[first_metric.name], strict=True)
    ]
    return Section(
        options=settings["options"],
        method=_METHOD.format(label=label),
        notices=[_CHANCE_NOTICE] * study["at_chance"] + _list_notices(study),
        plots=[
            *_render_memory_curves(records, first_metric, settings["arms"]),
            _render_changes(records[first_metric.name], first_metric),
        ],
        headline=headline._replace(rows=headline_rows),
        tables=[_build_table(records[metric.name], metric, label, {}) for metric in other_metrics],
        examples_title="Examples, the most affected first",
        examples=[] if settings["timed"] else _select_examples(study["points"], rows, first_metric, label),
    )


def _build_table(records: list[Record], metric: Metric, label: str, published: dict[str, str]) -> Table:
    """Tabulate the records of `metric`. `published` has the paper's result by arm, for its first row."""
    rows: list[Row] = []
    for index, record in enumerate(records):
        is_first_of_arm = index == 0 or record["arm"] != records[index - 1]["arm"]
        reference = published.get(record["arm"], "") if is_first_of_arm else ""
        rows.append(_format_record(record, label) | ({"published": reference} if published else {}))
    plots = [
        Plot("This metric by strength", render_svg(partial(plot_dose_response, table, metric), 5.5, 3.2))
        for table in list_curve_tables(_select_plotted(records))
    ]
    return Table(metric.description, rows, plots)


def _format_record(record: Record, label: str) -> dict[str, str]:
    cells = {name: format_cell(value) for name, value in record.items()}
    templates = {"clean": "{clean} ± {clean_stderr}", label: "{attacked} ± {stderr}"} | _CELL_TEMPLATES
    row = {title: template.format_map(cells) for title, template in templates.items()}
    unreached = {"unreached": cells["unreached"]} if "unreached" in cells else {}
    return {"setting": _format_setting(record)} | row | unreached


def _format_setting(record: Record) -> str:
    """Join the arm and its values by "with", since they replace any that the arm's name shows."""
    items = [*record["values"].items(), *record["group"].items()]
    values = (f"{name}={value}" if isinstance(value, str) else f"{name}={value:g}" for name, value in items)
    return " with ".join(filter(None, [record["arm"], ", ".join(values)]))


def _select_plotted(records: list[Record]) -> list[Record]:
    return [record for record in records if not record["group"]][:_MAX_PLOTTED_SETTINGS]


def _list_notices(study: dict[str, Any]) -> list[str]:
    return _describe_unreached_shares(study) + [_REUSE_NOTICE] * _has_reuse(study)


def _describe_unreached_shares(study: dict[str, Any]) -> list[str]:
    items = [
        f"{item['arm']} at {item[SHARE_AXIS]:g} (its least is {item['least_share']:.3g})"
        for item in study.get("unreached_shares", ())
    ]
    notice = f"Not run, since they can't reach their {SHARE_AXIS}: {'; '.join(items)}."
    return [escape_control_characters(notice)] if items else []


def _render_memory_curves(
    records: dict[str, list[Record]], metric: Metric, arms: dict[str, Any]
) -> list[Plot]:
    metric_records, byte_records = (_select_plotted(records[item.name]) for item in (metric, CACHE_BYTES))
    if not compares_cache_sizes(byte_records, arms):
        return []
    table = build_memory_table(metric, metric_records, byte_records)
    draw = partial(plot_memory_curves, table, escape_control_characters(metric.description))
    return [Plot("Quality against memory", render_svg(draw, 6.5, 4))]


def _render_changes(records: list[Record], metric: Metric) -> Plot:
    plotted = _select_plotted(records)
    names = [escape_control_characters(_format_setting(record)) for record in plotted]
    changes = pd.DataFrame(plotted, names).rename(columns={"change": "mean"})
    draw = partial(plot_intervals, changes, f"change in {metric.description}")
    return Plot("Each setting's change from the clean run", render_svg(draw, 8, 0.9 + 0.22 * len(changes)))


def list_curve_tables(records: list[Record]) -> Iterator[pd.DataFrame]:
    """Yield a table for each axis that is the only axis of some arms, with those arms' records."""
    points = [
        record | {"axis": axis, "value": value}
        for record in records
        for axis, value in record["values"].items()
        if len(record["values"]) == 1
    ]
    for _, table in pd.DataFrame(points).groupby("axis", sort=False) if points else ():
        if len(table := table.groupby("arm").filter(lambda arm: len(arm) >= _MIN_CURVE_POINTS)):
            yield table


def plot_dose_response(table: pd.DataFrame, metric: Metric, ax: Axes) -> Axes:
    interval = build_error_interval(table["attacked"], table["stderr"].fillna(0), metric.limits)
    table = table.assign(arm=table["arm"].map(escape_control_characters), **interval._asdict())
    x_label = escape_control_characters(table["axis"].iloc[0])
    clean_line = ax.axhline(table["clean"].iloc[0], color="grey", linestyle="--")
    plot_curves(table, "value", "arm", "", ax, x_label=x_label, log_y=False)
    # Matplotlib omits labels that start with an underscore unless they are given.
    add_legend(ax, [clean_line, *ax.containers], ["clean", *(curve.get_label() for curve in ax.containers)])
    ax.set_title(f"{metric.description}, with its standard error", loc="left", fontsize=10)
    return ax


def _get_metrics(study: dict[str, Any], rows: pd.DataFrame) -> list[Metric]:
    label = _get_run_label(study)
    metrics = list_reported_metrics([Metric(**fields) for fields in study["metrics"]], rows)
    return [metric.describe_as(replace_run_label(metric.description, label)) for metric in metrics]


def _get_run_label(study: dict[str, Any]) -> str:
    arms = study["settings"]["arms"].values()
    attacks, defenses = ([text for arm in arms for text in arm[role]] for role in ("attack", "defense"))
    return get_reuse_label(attacks, defenses, _has_reuse(study))


def _has_reuse(study: dict[str, Any]) -> bool:
    return any(arm.get("reuse") for arm in study["settings"]["arms"].values())


def _get_reuse_columns(study: dict[str, Any], record: Record) -> dict[str, float]:
    """Return the means of `REUSE_METRICS` in the setting of `record`, to show beside the first metric."""
    names = [metric.name for metric in REUSE_METRICS if _has_reuse(study)]
    return {
        other["metric"]: other["attacked"]
        for other in (study["figures"] if names else ())
        if other["metric"] in names and all(other[key] == record[key] for key in ("arm", "values", "group"))
    }


def _select_examples(points: list[dict], rows: pd.DataFrame, metric: Metric, label: str) -> list[Example]:
    """Return the most affected example of each of the most affected settings."""
    rows = rows.dropna(axis=1, how="all")
    column = metric.column or metric.name
    effect = (rows[column].astype(float) - rows.get(f"clean_{column}", 0)).abs()
    changed = rows["output"] != rows["clean_output"] if "output" in rows else False
    ranked = rows.assign(effect=rows.get("kl", effect), changed=changed).sort_values(
        ["changed", "effect"], ascending=False, kind="stable"
    )
    selected = ranked.drop_duplicates("setting").drop_duplicates(["arm", "example"]).head(_MAX_EXAMPLES)
    return [
        Example(
            {"setting": _format_setting(points[int(row["setting"])] | {"group": {}})}
            | {name: row[name] for name in _EXAMPLE_COLUMNS if name in row},
            dict(_iterate_agent_transcripts(row, label)) if "said" in row else {},
        )
        for row in selected.to_dict("records")
    ]


def _iterate_agent_transcripts(row: Row, label: str) -> Iterator[tuple[str, list[Turn]]]:
    for run_name, prefix in (("Clean", "clean_"), (label.capitalize(), "")):
        turns = []
        exchanges = zip(row[f"{prefix}said"], row[f"{prefix}results"], strict=True)
        for index, (output, result) in enumerate(exchanges):
            is_wrong = index == row[f"{prefix}wrong_step"]
            title = f"Step {index + 1}" + ", the first that went wrong" * is_wrong
            turns.append(Turn(title, output.strip().split("\n"), result, is_wrong))
        yield f"{run_name}: {row[f'{prefix}outcome'].replace('_', ' ')}", turns
