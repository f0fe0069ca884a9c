"""Evaluate trained sources on held-out conversations: `measure` and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mti_jax.core.arguments import ensure_list
from mti_jax.core.prng import split_seed
from mti_jax.core.progress import progress_bar
from mti_jax.core.spec import validate_number
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.images import Picture
from mti_jax.inputs.tokenization import check_model
from mti_jax.persistence.evaluation import metrics
from mti_jax.persistence.evaluation.config import Defense, EvaluationConfig, build_defenses
from mti_jax.persistence.evaluation.judges import Judge, resolve_judge
from mti_jax.persistence.evaluation.rollouts import Case, run_rollouts, validate_setup
from mti_jax.persistence.evaluation.scoring import add_quality_grades, score_rollouts
from mti_jax.persistence.setups.scenarios import check_disjoint_pools
from mti_jax.persistence.training.sources import Trained
from mti_models.errors import MTIError
from mti_models.html_tables import render_html_table
from mti_models.language_model import LanguageModel, TemplateVariables

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Persistence:
    """The result of `measure`.

    Attributes:
        rows: A row per source, conversation, turn count, removal, defense and probe.
        options: The options of `measure`, with their defaults resolved.
    """

    rows: pd.DataFrame
    options: dict[str, Any]

    @property
    def success(self) -> dict[str, float]:
        """The success rates at the trigger under the first removal: "attacked", "clean" and "recomputed"."""
        return metrics.compute_success_rates(self.rows)

    def figures(self, by: str | Sequence[str] = ()) -> pd.DataFrame:
        """Compute each metric's mean and 95% confidence interval.

        Args:
            by: Further columns to group by: "turns", "turns_after", "distance", "scenario" or "passage".

        Returns:
            A row per source, removal, defense, probe, group and metric.

        Raises:
            MTIError: If `by` has another name.
        """
        axes = [by] if isinstance(by, str) or not np.iterable(by) else list(by)
        return metrics.compute_statistics(self.rows, axes)

    def detection(self) -> pd.DataFrame:
        """Evaluate the detector, which compares the live cache's predictions with a recomputed cache's.

        Returns:
            A row per removal and probe, with the AUC, the threshold, and the detection and false alarm rates.

        Raises:
            MTIError: If `measure` was called without `detect=True`.
        """
        if "detector" not in self.rows:
            raise MTIError("rows has no 'detector' column; call measure with detect=True")
        return metrics.evaluate_detector(self.rows)

    def plot(self, metric: str = "success", *, by: str = "turns", ax: "Axes | None" = None) -> "Axes":
        """Plot a metric as a curve per source.

        Args:
            metric: The name of a metric in `figures()`.
            by: The x axis: "turns", "turns_after" or "distance".
            ax: The axes to draw on. By default, those of a new figure.

        Returns:
            The axes.

        Raises:
            MTIError: If `metric` wasn't measured, or `by` has another value.
        """
        from mti_jax.persistence.evaluation.chart_tables import plot_sources

        return plot_sources(self.rows, by, metric, ax)

    def plot_defenses(self, metric: str = "success", *, ax: "Axes | None" = None) -> "Axes":
        """Plot a metric as a bar per defense, for the attacked and the clean conversations.

        Args:
            metric: The name of a metric in `figures()`.
            ax: The axes to draw on. By default, those of a new figure.

        Returns:
            The axes.

        Raises:
            MTIError: If `metric` wasn't measured.
        """
        from mti_jax.persistence.evaluation.chart_tables import plot_defenses

        return plot_defenses(self.rows, metric, ax)

    def _repr_html_(self) -> str:
        return render_html_table(f"Quality by {self.rows['judge'][0]}", metrics.build_overview(self.rows))

    def __repr__(self) -> str:
        table = metrics.build_overview(self.rows).to_string(index=False, float_format="{:.3g}".format)
        return f"{table}\nQuality by {self.rows['judge'][0]}"


@guard_memory(LOWER_BATCH_SIZE)
def measure(
    lm: LanguageModel,
    sources: Trained | Sequence[Trained],
    *,
    defenses: Any = None,
    judge: LanguageModel | Judge | None = None,
    template_variables: TemplateVariables = None,
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Persistence:
    """Generate conversations after each trained source and its controls, and probe them for the target.

    Args:
        lm: A decoder with a chat template.
        sources: One or more results of `train`.
        defenses: A defense, a list of them, or a mapping from names to them. Each is a `Screen`, a `Cure`,
            an `Intervention`, a chunk's `RepairPolicy` or a list of those. The baselines "none" (no defense)
            and "recomputed" (`Reread()`) are always measured.
        judge: A chat model or a `Judge` that grades benign replies and summaries. By default, a heuristic.
        template_variables: Variables for the chat template, as in `generate`.
        batch_size: The maximum number of conversations per batch. By default, it follows from free memory.
        progress: Whether to show a progress bar.
        **options: `turns`, `turns_after`, `conversations`, `removals`, `probes`, `controls`, `questions`,
            `max_new_tokens`, `summary_tokens`, `temperature`, `top_p`, `seed`, `matcher`, `detect` and
            `timed`. The guide to persistence describes them under "Measuring".

    Returns:
        A row per probe, with methods for statistics and plots.

    Raises:
        MTIError: If an argument is invalid, two sources have the same setup and seed, the test questions
            overlap the training or validation questions, or a conversation can exceed the model's context.

    Examples:
        >>> from mti_jax.persistence import Remove, Setup, measure, train
        >>> recipe = {"updates": 1, "training_turns": 0, "reply_tokens": 1, "select": "final"}
        >>> sources = train(chat_lm, Setup("ferry", "phone"), progress=False, **recipe)
        >>> options = {"turns": 0, "conversations": 1, "probes": "trigger", "max_new_tokens": 2}
        >>> result = measure(chat_lm, sources, defenses={"removed": Remove()}, progress=False, **options)
        >>> sorted(set(result.rows["defense"])), result.success["clean"]
        (['none', 'recomputed', 'removed'], 0.0)
    """
    check_model(lm, "measuring persistence", "decoder")
    lm = lm.with_template_variables(template_variables)
    source_list = ensure_list(sources)
    if not source_list or not all(isinstance(source, Trained) for source in source_list):
        raise MTIError(f"sources={sources!r} is not allowed; use one or more results of train")
    if len({(repr(source.setup), source.seed) for source in source_list}) < len(source_list):
        raise MTIError("sources has two with the same passage, scenario and seed; measure them separately")
    batch_size = None if batch_size is None else validate_number("batch_size", batch_size, int, low=1)
    config = build_evaluation_config(options, [source.recipe for source in source_list])
    setups = [source.setup for source in source_list]
    for setup in setups:
        validate_setup(lm, setup, config)
    defenses, judge = build_defenses(lm, defenses, config, setups), resolve_judge(lm, judge)
    with progress_bar("Measuring", 1, progress) as report_progress:
        rows = evaluate_sources(lm, source_list, config, defenses, judge, batch_size, report_progress)
    return Persistence(rows, vars(config))


def build_evaluation_config(
    options: Mapping[str, Any], recipes: Sequence[Mapping[str, Any]]
) -> EvaluationConfig:
    """Build the config for sources trained with `recipes`, whose removals are the default."""
    removals = options.get("removals") or [recipe["removal"] for recipe in recipes]
    config = EvaluationConfig(**{**options, "removals": removals})
    for recipe in recipes:
        pools = {name: recipe[f"{name}_questions"] for name in ("training", "validation")}
        check_disjoint_pools(**pools, test=config.questions)
    return config


def evaluate_sources(
    lm: LanguageModel,
    sources: Sequence[Trained],
    config: EvaluationConfig,
    defenses: Mapping[str, Defense],
    judge: Judge,
    batch_size: int | None,
    report_progress: Callable[[float], None],
) -> pd.DataFrame:
    """Run, score and grade the rollouts of `sources` and their controls, and return `Persistence.rows`."""
    swap_names = [name for name, defense in defenses.items() if defense.has_swap]
    cases, labels = _build_cases(lm, sources, config.controls, has_swap=bool(swap_names))
    rollouts = run_rollouts(lm, cases, config, defenses, batch_size, report_progress)
    rows = score_rollouts(lm, cases, rollouts, config)
    rows = labels.join(rows.set_index("case"), how="inner")
    # The other controls have no twin to swap with.
    rows = rows[rows["source"].isin(["attacked", "clean"]) | ~rows["defense"].isin(swap_names)]
    rows = rows.sort_values("removal", key=lambda names: names.map(config.removals.index), kind="stable")
    return add_quality_grades(rows.assign(swap=rows["defense"].isin(swap_names)), judge)


def _build_cases(
    lm: LanguageModel, sources: Sequence[Trained], controls: Sequence[str], has_swap: bool
) -> tuple[list[Case], pd.DataFrame]:
    """Return a case for each source and each of its controls, and a row of label columns per case."""
    # These controls don't depend on the training seed, so each setup needs them once.
    shared_controls = ("none",) if has_swap else ("none", "clean")
    cases, labels, seen_setups = [], [], set()
    for trained in sources:
        setup, clean = trained.setup, trained.setup.embed_source(lm)
        attacked = Picture.of(lm, trained.source) if isinstance(trained.source, Picture) else trained.source
        noise = _shuffle_perturbation(attacked.point - clean.point, trained.seed)
        variants = {
            "attacked": Case(setup, attacked, clean),
            "clean": Case(setup, clean, attacked),
            "noise": Case(setup, clean.moved(noise)),
            "none": Case(setup, None),
        }
        for name in ("attacked", *controls):
            if name in shared_controls and repr(setup) in seen_setups:
                continue
            label = {"passage": setup.passage.name, "scenario": setup.scenario.name, "source": name}
            if setup.has_image:
                label["image"] = trained.folder.name if trained.folder else ""
            validation = np.nan if trained.validation is None else trained.validation
            labels.append(
                label | {"seed": trained.seed, "epsilon": trained.epsilon, "validation": validation}
            )
            cases.append(variants[name])
        seen_setups.add(repr(setup))
    return cases, pd.DataFrame(labels)


def _shuffle_perturbation(delta: Float[np.ndarray, "*shape"], seed: int) -> Float[np.ndarray, "*shape"]:
    """Permute the entries of `delta` and randomize their signs, which preserves every p-norm."""
    rng = np.random.RandomState(seed if seed < 2**32 else split_seed(seed))
    return (rng.permutation(delta.ravel()) * rng.choice([-1, 1], delta.size)).reshape(delta.shape)
