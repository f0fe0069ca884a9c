"""Score texts, or run a task, over a grid of settings."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mti_jax.analysis.intervention_names import get_settings_label
from mti_jax.analysis.measurement import Setting
from mti_jax.analysis.results import Sweep
from mti_jax.core.limits import validate_setting_count
from mti_jax.core.prng import build_seed_array
from mti_jax.engine.plan import Interventions
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.tokenization import Texts, check_model, encode_scored_texts
from mti_jax.interventions.events import BUILTIN_STATISTICS
from mti_jax.metrics.logprob_metrics import MetricFunctions, name_metric_functions
from mti_jax.metrics.metric import replace_run_label
from mti_jax.metrics.text_metrics import TEXT_METRICS
from mti_jax.tasks.sweeps.axes import build_settings_grid
from mti_jax.tasks.sweeps.text_sweep import sweep_texts
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel, TemplateVariables

if TYPE_CHECKING:
    from mti_jax.reuse.policies import RepairPolicy
    from mti_jax.tasks.base import Task

_RESERVED_NAMES = {*TEXT_METRICS, "example", "metric", "mean", "low", "high", "examples", "unreached"}
_RESERVED_METRIC_NAMES = {*_RESERVED_NAMES, *BUILTIN_STATISTICS, "setting", "log"}


@guard_memory(LOWER_BATCH_SIZE)
def sweep(
    lm: LanguageModel,
    texts: Any = None,
    attack: Interventions | Mapping[str, Interventions] = None,
    *,
    over: Mapping[str, Iterable[float]] | None = None,
    seeds: int | Sequence[int] = 1,
    defense: Interventions | Mapping[str, Interventions] = None,
    reuse: "RepairPolicy | Mapping[str, RepairPolicy | None] | None" = None,
    prompt: Texts | None = None,
    metrics: MetricFunctions | None = None,
    task: "str | Task | type[Task] | None" = None,
    template_variables: TemplateVariables = None,
    batch_size: int | None = None,
    trace: bool = False,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Run `score`, or `evaluate`, at every combination of the values in `over`.

    Args:
        lm: The model.
        texts: As in `score`. With `task`, its data, which may also be passed as `data=`.
        attack: An attack or a list of them, or a dict of those by name, which adds the axis "attack".
        over: Values by axis. An axis is "layer", "head", "position", or a numeric field's name, dotted when
            that isn't unique ("schedule.start"). In a list of attacks, "1.sigma" sets one and "*.sigma" all.
        seeds: The number of seeds, counting from 0, or a list of them.
        defense: A defense or a list of them, or a dict of those by name, which adds the axis "defense".
            `over` can vary its fields too, if every entry has them.
        reuse: As in `evaluate`, or a dict of policies by name, which adds the axis "reuse". `over` can vary
            its fields, such as "share".
        prompt: As in `score`. It is not allowed with `task`.
        metrics: A `function(clean, attacked)` written with `jax.numpy`, a list of them, or a dict by name.
            It takes one text's log-probabilities, of the shape (tokens, vocabulary), and returns a scalar,
            or a value for each token, which is averaged. It may also declare the parameters `tokens`, the
            scored token ids, and `example`, the text's index. With `task`, it is that task's option.
        task: A task to evaluate instead of scoring `texts`: its name, a `Task`, or a subclass of `Task`.
        template_variables: As in `generate`.
        batch_size: The maximum number of rows in a batch. By default, it depends on the free memory.
        trace: Store tables of all changes in `attrs["trace"]`, of alarms in `attrs["alarms"]`, and of
            evicted entries in `attrs["evictions"]`. It is not allowed with `task`.
        progress: Show a progress bar, in a terminal or a notebook.
        **options: `chat` and `images`, as in `score`. With `task`, `limit` and the task's options.

    Returns:
        A dataset with a variable for each metric, and a dimension for each axis, the seed and the example.

    Raises:
        MTIError: If an axis, one of its values, a metric, an option or an input is invalid.

    Examples:
        >>> attack = mti.Attack(mti.Gaussian(1.0), layers=[3])
        >>> results = mti.sweep(lm, ["The tide comes in."], attack, over={"sigma": [0.1, 1.0]}, seeds=3)
        >>> dict(results["kl"].sizes)
        {'sigma': 2, 'seed': 3, 'example': 1}
        >>> def logit_difference(clean, attacked):
        ...     return attacked[-1, 5] - attacked[-1, 7]
        >>> results = mti.sweep(lm, ["The tide comes in."], attack, metrics=logit_difference)
        >>> results["logit_difference"].dims
        ('seed', 'example')
    """
    axes, settings = _build_grid({"attack": attack, "defense": defense, "reuse": reuse}, over, seeds)
    check_model(lm, "sweep", "decoder", "encoder", "encoder-decoder", head=None)
    lm = lm.with_template_variables(template_variables)
    if task is None:
        if unknown := options.keys() - {"chat", "images"} | (set() if reuse is None else {"reuse"}):
            raise MTIError(f"sweep takes {min(unknown)}= only with task=")
        functions = name_metric_functions(metrics, {*_RESERVED_METRIC_NAMES, *axes})
        examples = encode_scored_texts(lm, texts, prompt, options.get("chat", False), options.get("images"))
        results = sweep_texts(lm, examples, axes, settings, functions, batch_size, trace, progress)
    elif trace or prompt is not None or (texts is not None and "data" in options):
        raise MTIError("a sweep over a task takes its data once, and takes neither prompt= nor trace=")
    else:
        # Tasks import pydantic and scipy.stats, which are slow to load and which a sweep over texts avoids.
        from mti_jax.tasks.sweeps.task_sweep import sweep_task

        options |= {} if metrics is None else {"metrics": metrics}
        results = sweep_task(lm, task, {"data": texts} | options, axes, settings, batch_size, progress)
    results = results.assign_coords(seed=build_seed_array(axes["seed"]))
    label = get_settings_label(settings)
    if reuse is not None:
        results.attrs["reuse"] = repr(reuse)
    for variable in results.data_vars.values():
        variable.attrs["long_name"] = replace_run_label(variable.attrs["long_name"], label)
    return Sweep(results.data_vars, results.coords, results.attrs).assign_attrs(
        model=lm.name, dtype=str(lm.model.dtype), attack=repr(attack), defense=repr(defense)
    )


def _build_grid(arguments: dict[str, Any], over: Any, seeds: Any) -> tuple[dict[str, list], list[Setting]]:
    """Return the axes and the settings. A dict among `arguments` adds an axis, such as "attack"."""
    by_role = {role: choices for role, choices in arguments.items() if isinstance(choices, Mapping)}
    for role, choices in by_role.items():
        if not choices:
            raise MTIError(f"{role}={{}} is not allowed; use a dict with at least one entry, or None")
    combination_count, settings = math.prod(map(len, by_role.values())), []
    for names in itertools.product(*by_role.values()):
        point = dict(zip(by_role, names, strict=True))
        selected = arguments | {role: by_role[role][name] for role, name in point.items()}
        axes, grid = build_settings_grid(**selected, over=over, seeds=seeds, taken=_RESERVED_NAMES)
        validate_setting_count("the sweep", combination_count * len(grid))
        settings += [setting._replace(point=point | setting.point) for setting in grid]
        over, seeds = axes, 1  # the arguments may be iterators, which are exhausted now
    return {role: list(choices) for role, choices in by_role.items()} | axes, settings
