"""Compare compression methods at equal bytes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mti_jax.analysis.byte_targets import ByteFit, fit_shares, validate_shares
from mti_jax.analysis.intervention_names import InterventionsByName, name_interventions
from mti_jax.analysis.measurement import Setting
from mti_jax.compression.eviction import Evict
from mti_jax.compression.eviction_policy import EvictionPolicy
from mti_jax.core.arguments import ensure_list
from mti_jax.core.prng import validate_seed
from mti_jax.engine.plan import Interventions
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.tokenization import check_model
from mti_jax.metrics.metric import CACHE_BYTES, replace_run_label
from mti_jax.metrics.statistics import compute_paired_statistics, estimate_attacked_interval
from mti_jax.tasks.base import PreparedTask
from mti_jax.tasks.datasets.loading import Data
from mti_jax.tasks.evaluation import prepare_task, warn_if_at_chance
from mti_jax.tasks.registry import TaskChoice, create_task
from mti_jax.tasks.study_plan import prefix_errors
from mti_models.errors import MTIError, suggest_alternatives
from mti_models.language_model import LanguageModel, TemplateVariables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TaskChoices = TaskChoice | Sequence[TaskChoice] | Mapping[Any, Mapping[str, Any]]
Method = Interventions | EvictionPolicy
NamedFits = list[tuple[str, ByteFit]]  # with each method's name

# With these, a single cut at step 0 sees the context, and nothing that depends on it.
_DEFAULT_OPTIONS: dict[Any, dict[str, Any]] = {
    **{name: {"prompt_share": 0.875} for name in ("text", "wikitext", "ptb", "imdb", "synthetic")},
    **{
        name: {"before_question": True}
        for name in ("ruler", "passkey", "squad", "hotpotqa", "instruction_following")
    },
}
_COLUMNS = (
    *("task", "metric", "method", "target_share", "reached", "parameter", "value", "share", "cache_bytes"),
    *("exact", "mean", "low", "high", "change", "change_low", "change_high", "n", "nonfinite", "description"),
)


class CompressionComparison(pd.DataFrame):
    """A `pandas.DataFrame` with a row for each task, metric, method and target share.

    | Column | Meaning |
    |---|---|
    | `parameter`, `value` | What was fitted. Ratios have steps of 0.001. |
    | `share`, `cache_bytes` | The actual bytes. Whole bits can leave `share` well below `target_share`. |
    | `reached` | Whether `share` is at most `target_share` |
    | `exact`, `mean` | The metric with the exact cache, and with this method |
    | `low`, `high` | Student's 95% interval over `n` examples, or Wilson's for a fraction that all agree on |
    | `change`, `change_low`, `change_high` | The paired difference from the exact cache |
    """

    def plot(self, task: str | None = None, metric: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot `metric` on `task` against the actual share of bytes. By default, each is the first."""
        from mti_jax.plotting.memory_charts import plot_memory_curves

        table = self
        for column, name in (("task", task), ("metric", metric)):
            names = list(table[column].unique())
            if name is not None and name not in names:
                raise MTIError(f"can't plot {column}={name!r}; {suggest_alternatives(name, names)}")
            table = table[table[column] == (name or names[0])]
        if (measured := table[table["n"] > 0]).empty:
            raise MTIError(f"can't plot task={table['task'].iloc[0]!r}, where no method reached a share")
        ax = plot_memory_curves(measured, measured["description"].iloc[0], ax)
        ax.set_title(measured["task"].iloc[0], loc="left", parse_math=False)
        return ax


@guard_memory(LOWER_BATCH_SIZE)
def compare_compression(
    lm: LanguageModel,
    methods: Mapping[str, Method] | Sequence[Method] | Method,
    shares: float | Sequence[float] = (0.5, 0.25),
    *,
    tasks: TaskChoices = ("wikitext", "ruler", "instruction_following"),
    data: Data = None,
    limit: int | None = None,
    template_variables: TemplateVariables = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> CompressionComparison:
    """Run tasks under each method, at the least compression that fits each share of the exact cache's bytes.

    Args:
        lm: The model.
        methods: A list, or a dict by name. Each is an eviction policy such as `SnapKV()`, a defense, or a
            list of them. The first of `ratio`, `budget` and `bits` that a method has is replaced.
            A method without any runs as it is, where it fits.
        shares: The upper limits on `cache_bytes`, as fractions of the exact cache's over a task's examples.
        tasks: A task, a list of them, or a dict from each to its options, `data` and `limit` included.
            Named text tasks default to `prompt_share=0.875`, and those that always have a context to
            `before_question=True`. A `Task` object keeps its own options.
        data: As in `evaluate`, for each task that reads data.
        limit: As in `evaluate`, for each task.
        template_variables: As in `generate`.
        seed: The seed of the methods' random draws.
        batch_size: The maximum number of rows in a batch. By default, it depends on the free memory.
        progress: Show a progress bar, in a terminal or a notebook.

    Returns:
        A table with the fitted `value`, the actual `share` and `cache_bytes`, and each metric's `mean` and
        paired `change` with 95% intervals. If a method can't fit, `reached` is False, `share` is its least,
        and it isn't run.

    Raises:
        MTIError: If a method, a share, a task or an option is invalid.

    Examples:
        >>> methods = {"rounded": mti.Quantize(), "recent": mti.StreamingLLM()}
        >>> table = mti.compare_compression(lm, methods, 0.5, tasks="synthetic", limit=4)
        >>> bool((table["share"] <= 0.5).all())
        True
    """
    check_model(lm, "compare_compression", "decoder", "encoder-decoder", head=None)
    lm = lm.with_template_variables(template_variables).spread()
    target_shares, seed = validate_shares("shares", shares), validate_seed(seed)
    if not (defenses := name_interventions("method", _wrap_policies(methods))):
        raise MTIError(f'methods={methods!r} is not allowed; use a dict such as {{"rounded": Quantize()}}')
    prepared_tasks = _prepare_tasks(lm, tasks, data, limit)
    fits_by_task = [_fit_methods(lm, task, defenses, target_shares, batch_size) for task in prepared_tasks]
    records: list[dict[str, Any]] = []
    for prepared, fits in zip(prepared_tasks, fits_by_task, strict=True):
        # Shares that lead to the same value are run once.
        runs = {(name, fit.value): fit.defense for name, fit in fits if fit.is_reached}
        rows_by_run = {}
        if runs:
            settings = [Setting({"seed": seed}, [], defense) for defense in runs.values()]
            rows = prepared.measure(lm, settings, batch_size).compute_all_rows(prepared.task.name, progress)
            warn_if_at_chance(lm, prepared, rows)
            rows_by_run = dict(zip(runs, (table for _, table in rows.groupby("setting")), strict=True))
        records += _list_records(prepared, fits, rows_by_run)
    return CompressionComparison(records, columns=_COLUMNS)


def _wrap_policies(methods: Any) -> Any:
    """Replace each eviction policy with an `Evict` of it, whose ratio is fitted later."""
    if isinstance(methods, Mapping):
        return {name: _wrap_policies(method) for name, method in methods.items()}
    if isinstance(methods, list | tuple):
        return list(map(_wrap_policies, methods))
    return Evict(ratio=0.0, policy=methods) if isinstance(methods, EvictionPolicy) else methods


def _prepare_tasks(
    lm: LanguageModel, tasks: TaskChoices, data: Data, limit: int | None
) -> list[PreparedTask]:
    pairs = tasks.items() if isinstance(tasks, Mapping) else [(task, {}) for task in ensure_list(tasks)]
    prepared_tasks, is_data_read = [], False
    for choice, options in pairs:
        if not isinstance(options, Mapping):
            raise MTIError(f"tasks[{choice!r}]={options!r} is not allowed; use a dict of the task's options")
        options = (_DEFAULT_OPTIONS.get(choice, {}) if isinstance(choice, str) else {}) | dict(options)
        task_data, task_limit = options.pop("data", None), options.pop("limit", limit)
        task = create_task(choice, options)
        if task_data is None and task.dataset and task.requires_data:
            task_data, is_data_read = data, True
        with prefix_errors(f"task {task.name!r}"):
            prepared_tasks.append(prepare_task(lm, task, task_data, task_limit, {})[1])
    names = [prepared.task.name for prepared in prepared_tasks]
    if not names or len(set(names)) < len(names):
        raise MTIError(f"tasks={names} is not allowed; list at least one task, and each name once")
    if data is not None and not is_data_read:
        raise MTIError(f"data= is not allowed with tasks={names}, none of which would read it")
    return prepared_tasks


def _fit_methods(
    lm: LanguageModel,
    prepared: PreparedTask,
    defenses: InterventionsByName,
    target_shares: list[float],
    batch_size: int | None,
) -> NamedFits:
    lengths, fits = prepared.requests.list_cache_lengths(lm, batch_size), []
    for name, defense in defenses.items():
        with prefix_errors(f"method {name!r} on task {prepared.task.name!r}"):
            fits += [
                (name, fit) for fit in fit_shares(lm, prepared.requests, lengths, defense, target_shares)
            ]
    return fits


def _list_records(
    prepared: PreparedTask, fits: NamedFits, rows_by_run: Mapping[tuple, pd.DataFrame]
) -> Iterator[dict[str, Any]]:
    for metric in prepared.metrics:
        for name, fit in fits:
            record = {
                "task": prepared.task.name,
                "metric": metric.name,
                "description": replace_run_label(metric.description, "compressed"),
                "method": name,
                "target_share": fit.target_share,
                "parameter": fit.parameter,
                "value": np.nan if fit.value is None else fit.value,
            }
            if not fit.is_reached:
                yield record | {"reached": False, "share": fit.share, "n": 0, "nonfinite": 0}
                continue
            rows = rows_by_run[name, fit.value]
            (statistics,) = compute_paired_statistics([metric], rows)
            byte_counts = rows[CACHE_BYTES.name]
            share = byte_counts.sum() / rows[f"clean_{CACHE_BYTES.name}"].sum()
            yield (
                record
                | {name: statistics[name] for name in ("change", "n", "nonfinite")}
                | {f"change_{end}": statistics[end] for end in ("low", "high")}
                | estimate_attacked_interval(metric, statistics)
                | {"exact": statistics["clean"], "share": share, "cache_bytes": byte_counts.mean()}
                # An agent's episode may grow longer than the clean one that it was fitted to.
                | {"reached": bool(share <= fit.target_share or np.isclose(share, fit.share, 1e-12, 0))}
            )
