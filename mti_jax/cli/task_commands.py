"""The commands `evaluate` and `compare`, which run a task."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import mti_jax as mti
from mti_jax.cli.display import format_interval, print_json, print_table
from mti_jax.cli.options import (
    BatchSize,
    Cache,
    CalibrateOn,
    ContextLength,
    Corruption,
    Defenses,
    DType,
    DuringPrompt,
    Heads,
    Json,
    Layers,
    LongRope,
    Mode,
    Model,
    Positions,
    Revision,
    Schedule,
    SharedDraws,
    Target,
    TemplateVariables,
    TensorParallel,
    check_plot_path,
    load_model,
    parse_attack_options,
    parse_defense_options,
)
from mti_jax.core.formatting import format_cell, serialize_json
from mti_models.errors import MTIError, suggest_alternatives

TaskName = Annotated[str, Argument(help="Such as multiple_choice, generation, text, wikitext or ruler.")]
Data = Annotated[
    Path | None, Option(help="Your own file: CSV, JSON, Parquet or text. By default, the task's data set.")
]
Limit = Annotated[int | None, Option(min=1, help="A seeded sample of this many examples.")]
TaskOptions = Annotated[str | None, Option("--options", help="The task's options, such as '{chat: true}'.")]
Picture = Annotated[Path | None, Option(help="Save a plot of the first metric here.")]


def evaluate(
    context: typer.Context,
    model: Model,
    task: TaskName,
    data: Data = None,
    limit: Limit = None,
    task_options: TaskOptions = None,
    corruption: Corruption = None,
    layers: Layers = None,
    heads: Heads = None,
    positions: Positions = None,
    schedule: Schedule = None,
    target: Target = None,
    mode: Mode = None,
    cache: Cache = None,
    shared_draws: SharedDraws = False,
    during_prompt: DuringPrompt = False,
    defenses: Defenses = None,
    calibrate_on: CalibrateOn = None,
    seed: int = 0,
    picture: Picture = None,
    template_variables: TemplateVariables = None,
    batch_size: BatchSize = None,
    dtype: DType = "float32",
    revision: Revision = None,
    context_length: ContextLength = None,
    long_rope: LongRope = False,
    tensor_parallel: TensorParallel = 1,
    as_json: Json = False,
) -> None:
    """Run a benchmark or your own questions, clean and under attack."""
    from mti_jax.core.spec_parser import get_run_label
    from mti_jax.tasks.registry import create_task

    options, attack = _validate_task_options(context.params), parse_attack_options(context.params)
    build_defenses = parse_defense_options(defenses, calibrate_on)
    lm = load_model(context.params)
    defense = build_defenses(lm)
    arguments = {name: context.params[name] for name in ("limit", "seed", "batch_size")}
    result = mti.evaluate(lm, create_task(task, options), attack, defense=defense, data=data, **arguments)
    statistics = result.statistics.reset_index().to_dict("records")
    by_group = [] if result.by_group is None else result.by_group.reset_index().to_dict("records")
    if as_json:
        tables = {"statistics": statistics, "by_group": by_group, "rows": result.rows.to_dict("records")}
        print(serialize_json(tables | {"at_chance": result.at_chance}))
    else:
        label = get_run_label([attack] if attack else [], defense)
        title = f"{task}, on {statistics[0]['n']} examples (--json lists every one)"
        print_table([_format_statistics(row, ["metric"], label) for row in statistics], title)
        if result.by_group is not None:
            print_table([_format_statistics(row, result.by_group.index.names, label) for row in by_group])
        for column, description in (("truncated", "were truncated"), ("nonfinite", "had non-finite logits")):
            if count := statistics[0][column]:
                print(f"{count} of the examples {description}.")
    if picture:
        from mti_jax.plotting.style import save_plot

        save_plot(result.plot, lm.name, picture)


def compare(
    context: typer.Context,
    model: Model,
    task: TaskName,
    methods: Annotated[
        list[str],
        Option("--method", help="An eviction policy such as SnapKV, or 'Quantize.kivi()', ... Repeatable."),
    ],
    shares: Annotated[str, Option(help="Fractions of the exact cache's bytes, with commas.")] = "0.5,0.25",
    data: Data = None,
    limit: Limit = None,
    task_options: TaskOptions = None,
    metric: Annotated[str | None, Option(help="The metric to show. By default, the task's first.")] = None,
    seed: int = 0,
    picture: Annotated[Path | None, Option(help="Save a plot of the metric here.")] = None,
    template_variables: TemplateVariables = None,
    batch_size: BatchSize = None,
    dtype: DType = "float32",
    revision: Revision = None,
    context_length: ContextLength = None,
    long_rope: LongRope = False,
    tensor_parallel: TensorParallel = 1,
    as_json: Json = False,
) -> None:
    """Compare eviction policies and quantization on a task, at equal bytes."""
    from mti_jax.analysis.byte_targets import validate_shares
    from mti_jax.core.spec_parser import LOSSY_CACHES, POLICIES, parse_numbers, parse_spec
    from mti_jax.tasks.registry import create_task

    options = _validate_task_options(context.params)
    methods_by_name: dict[str, Any] = {text: parse_spec(text, (*POLICIES, *LOSSY_CACHES)) for text in methods}
    target_shares = validate_shares("--shares", parse_numbers(shares, "--shares"))
    lm = load_model(context.params)
    metric_names = [item.name for item in create_task(task, options).get_metrics(lm)]
    if metric is not None and metric not in metric_names:
        raise MTIError(f"unknown --metric {metric!r}; {suggest_alternatives(metric, metric_names)}")
    tasks, metric = {task: options | {"data": data}}, metric or metric_names[0]
    table = mti.compare_compression(
        lm, methods_by_name, target_shares, tasks=tasks, limit=limit, seed=seed, batch_size=batch_size
    )
    if as_json:
        print_json(table.to_dict("records"))
    else:
        rows = table[table["metric"] == metric]
        title = f"{task}: {rows['description'].iloc[0]}"
        if len(measured := rows[rows["n"] > 0]):
            title += f", on {measured['n'].iloc[0]} examples. Exact: {format_cell(measured['exact'].iloc[0])}"
        print_table([_format_fit(row) for row in rows.to_dict("records")], title)
    if picture:
        from mti_jax.plotting.style import save_plot

        save_plot(lambda ax: table.plot(metric=metric, ax=ax), lm.name, picture)


def _validate_task_options(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return `--options`, after checking them, `--data` and `--picture`, so before any weights download."""
    from mti_jax.io.yaml_loader import parse_yaml
    from mti_jax.tasks.registry import create_task

    text = parameters["task_options"]
    if not isinstance(options := {} if text is None else parse_yaml(text, "--options")[0], dict):
        raise MTIError(f"--options {text!r} is not allowed; use a mapping such as '{{chat: true}}'")
    task = create_task(parameters["task"], options)
    if parameters["data"]:
        task.read_data(parameters["data"])
    if parameters["picture"]:
        check_plot_path(Path(parameters["picture"]))
    return options


def _format_statistics(row: dict[str, Any], key_columns: list[str], run_label: str) -> dict[str, Any]:
    clean = {name: row[name] for name in (*key_columns, "clean")}
    if run_label == "unchanged":
        return clean | {"standard error": row["clean_stderr"]}
    change = format_interval(row["change"], row["low"], row["high"])
    return clean | {run_label: row["attacked"], "change [95% interval]": change, "p": row["p"]}


def _format_fit(row: dict[str, Any]) -> dict[str, Any]:
    is_measured, parameter = row["n"] > 0, row["parameter"]
    return {
        "method": row["method"],
        "target": row["target_share"],
        "share": row["share"],
        "fitted": f"{parameter}={row['value']:g}" if is_measured and isinstance(parameter, str) else "-",
        f"{row['metric']} [95% interval]": (
            format_interval(row["mean"], row["low"], row["high"]) if is_measured else "can't reach the target"
        ),
    }
