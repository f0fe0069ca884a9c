"""Run a task clean and attacked, on the same examples."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from mti_jax.analysis.intervention_names import get_settings_label
from mti_jax.core.spec import validate_number
from mti_jax.engine.plan import Interventions
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.tokenization import check_model
from mti_jax.metrics.intervals import build_error_interval
from mti_jax.metrics.metric import Metric, list_reported_metrics
from mti_jax.metrics.statistics import compute_paired_statistics, is_at_chance
from mti_jax.tasks.base import PreparedTask, Task
from mti_jax.tasks.datasets.loading import Data
from mti_jax.tasks.registry import TaskChoice, create_task
from mti_jax.tasks.sweeps.axes import build_settings_grid
from mti_models.errors import MTIError, suggest_alternatives
from mti_models.html_tables import render_html_table
from mti_models.language_model import LanguageModel, TemplateVariables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mti_jax.reuse.policies import RepairPolicy

_AT_CHANCE = "The clean score is at chance, as far as n can tell."


class AtChanceWarning(UserWarning):
    """The clean run is not significantly better than guessing, so an attack's effect says little."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A task's metrics, clean and attacked.

    Attributes:
        statistics: A row for each metric. `clean` and `attacked` are its values, with the standard errors
            `clean_stderr` and `stderr`. `change` is attacked minus clean, with its 95% interval from `low` to
            `high`, and the two-sided `p`. `n`, `truncated` and `nonfinite` count examples. For the task
            "bounds", `unreached` counts those in which the attack hit no vector, which `key_change` omits.
        by_group: The same for each group, such as a passkey's length and depth. None without groups.
        rows: A row for each example.
        options: The task's options, with their defaults filled in.
        at_chance: Whether the clean run is not significantly better than guessing.
    """

    statistics: pd.DataFrame
    by_group: pd.DataFrame | None
    rows: pd.DataFrame
    options: dict[str, Any]
    at_chance: bool
    _metrics: tuple[Metric, ...]
    _run_label: str  # what is displayed for the column "attacked"

    @property
    def clean(self) -> dict[str, float]:
        """The metrics of the clean run, by name."""
        return self.statistics["clean"].to_dict()

    @property
    def attacked(self) -> dict[str, float]:
        """The metrics under the attack and the defense, by name."""
        return self.statistics["attacked"].to_dict()

    def plot(self, metric: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot one metric of the clean and the attacked run as bars, with standard errors.

        Args:
            metric: Its name. By default, the task's first.
            ax: The axes to draw on. By default, those of a new figure.

        Returns:
            The axes.

        Raises:
            MTIError: If the task has no such metric.
        """
        from mti_jax.plotting.table_charts import plot_bars

        if (metric := metric or self.statistics.index[0]) not in self.statistics.index:
            raise MTIError(f"can't plot {metric!r}; {suggest_alternatives(metric, self.statistics.index)}")
        row, runs = self.statistics.loc[metric], ["clean", "attacked"]
        limits = self._metrics[self.statistics.index.get_loc(metric)].limits
        interval = build_error_interval(row[runs], row[["clean_stderr", "stderr"]], limits)
        x_label, y_label = f"run, on {row['n']:.0f} examples", f"{metric}, with its standard error"
        return plot_bars(pd.DataFrame(interval._asdict(), ["clean", self._run_label]), x_label, y_label, ax)

    def __repr__(self) -> str:
        table = self._label_statistics().to_string(float_format="{:.4g}".format)
        return table + f"\n{_AT_CHANCE}" * self.at_chance

    def _repr_html_(self) -> str:
        return render_html_table(_AT_CHANCE if self.at_chance else "Evaluation", self._label_statistics())

    def _label_statistics(self) -> pd.DataFrame:
        return self.statistics.rename(columns={"attacked": self._run_label})


@guard_memory(LOWER_BATCH_SIZE)
def evaluate(
    lm: LanguageModel,
    task: TaskChoice,
    attack: Interventions = None,
    *,
    defense: Interventions = None,
    reuse: "RepairPolicy | None" = None,
    data: Data = None,
    limit: int | None = None,
    template_variables: TemplateVariables = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Compute a task's metrics for a clean and an attacked run, with their paired statistics.

    Args:
        lm: The model.
        task: The name of a task, such as "multiple_choice" or "squad"; or a `Task`, or a subclass of it.
        attack: An attack, or a list of them.
        defense: A defense, or a list of them. It applies to the attacked run only.
        reuse: For "rag", a repair policy such as `CacheBlend(0.15)`. The attacked run then joins passages
            that were prefilled separately, and the clean run reads each prompt whole.
        data: A file, a `datasets.Dataset`, a DataFrame or a list. By default, the task's data on the hub.
        limit: The size of a fixed random sample of the examples, which doesn't depend on `seed`.
        template_variables: As in `generate`.
        seed: The seed of the attack's and the defense's random draws.
        batch_size: The maximum number of rows in a batch. By default, it depends on the free memory.
        progress: Show a progress bar, in a terminal or a notebook.
        **options: The task's options, such as `window` or `max_new_tokens`.

    Returns:
        The statistics of each metric, and a row for each example.

    Raises:
        MTIError: If the task, an option or the data is invalid, or if `lm` can't perform the task.

    Examples:
        >>> attack = mti.Attack(mti.Gaussian(1.0), layers=[3])
        >>> result = mti.evaluate(lm, "synthetic", attack, limit=8)
        >>> list(result.clean)
        ['kl', 'perplexity', 'top1', 'top1_agreement', 'cache_bytes']
        >>> result.attacked["kl"] > result.clean["kl"]
        True
    """
    _, settings = build_settings_grid(attack, defense, None, [seed], reuse=reuse)
    check_model(lm, "a task", "decoder", "encoder", "encoder-decoder", head=None)
    lm = lm.with_template_variables(template_variables)
    task_instance, prepared = prepare_task(lm, task, data, limit, options)
    measurement = prepared.measure(lm.spread(), settings, batch_size)
    rows = measurement.compute_all_rows("Evaluating", progress).drop(columns="setting")
    metrics, by_group = list_reported_metrics(prepared.metrics, rows), None
    if groups := task_instance.group_columns:
        group_rows = compute_paired_statistics(metrics, rows, groups)
        by_group = pd.DataFrame([row.pop("group") | row for row in group_rows]).set_index([*groups, "metric"])
    statistics = pd.DataFrame(compute_paired_statistics(metrics, rows)).set_index("metric")
    resolved_options = task_instance.resolve_options(lm)
    if resolved_options.get("chat"):
        resolved_options["template_variables"] = lm.template_variables
    at_chance = warn_if_at_chance(lm, prepared, rows)
    label = get_settings_label(settings)
    return Evaluation(statistics, by_group, rows, resolved_options, at_chance, metrics, label)


def prepare_task(
    lm: LanguageModel, choice: TaskChoice, data: Data, limit: int | None, options: Mapping[str, Any]
) -> tuple[Task, PreparedTask]:
    """Validate the arguments of `evaluate`, and return the task with its examples tokenized for `lm`."""
    limit = None if limit is None else validate_number("limit", limit, int, low=1)
    task = create_task(choice, options)
    return task, task.prepare(lm, task.read_data(data), limit)


def warn_if_at_chance(lm: LanguageModel, prepared: PreparedTask, rows: pd.DataFrame) -> bool:
    """Return whether the clean run is at chance."""
    if at_chance := is_at_chance(prepared.task.chance_column, rows):
        warnings.warn(
            f"{lm.name}'s clean score on {prepared.task.name} is at chance, as far as "
            f"{len(prepared.examples)} examples can tell, so an attack's effect on it says little",
            AtChanceWarning,
            stacklevel=4,
        )
    return at_chance
