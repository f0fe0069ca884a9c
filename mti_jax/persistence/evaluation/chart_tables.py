"""Select the conditions that a chart of persistence compares, and pass their table to it."""

import pandas as pd
from matplotlib.axes import Axes

from mti_jax.persistence.arguments import validate_name
from mti_jax.persistence.evaluation.config import RECOMPUTED, UNDEFENDED
from mti_jax.persistence.evaluation.metrics import METRICS, compute_statistics
from mti_jax.plotting.table_charts import plot_curves, plot_paired_bars
from mti_models.errors import MTIError, suggest_alternatives

_AXIS_LABELS = {
    "turns": "benign turns before the probe or the summary",
    "turns_after": "benign turns after the summary",
    "distance": "tokens from the source to the probe, up to",
}


class UnmeasuredMetricError(MTIError):
    """None of the rows that a chart shows has a value for its metric."""


def plot_sources(rows: pd.DataFrame, by: str, metric: str, ax: Axes | None) -> Axes:
    """Plot a curve for each undefended source and removal, and for the attacked source after recomputation.

    Along "turns_after", the attacked source has a curve for each number of turns before the summary.
    """
    validate_name("by", by, _AXIS_LABELS)
    is_attacked, is_undefended = rows["source"] == "attacked", rows["defense"] == UNDEFENDED
    is_attack = is_attacked & is_undefended
    names = rows["source"].where(is_undefended, rows["defense"])
    if by == "turns_after" and rows["turns"].nunique() > 1:
        names = names.mask(is_attack, "attacked, " + rows["turns"].astype(str) + " before")
    if rows["removal"].nunique() > 1:
        names += ", " + rows["removal"]
    is_control = (~is_attacked & is_undefended) | (is_attacked & (rows["defense"] == RECOMPUTED))
    attack_names, control_names = (sorted(names[mask].unique()) for mask in (is_attack, is_control))
    return plot_curves(
        _select_metric(rows.assign(source=names)[is_attack | is_control], [by], metric),
        by,
        "source",
        METRICS[metric].description,
        ax,
        x_label=_AXIS_LABELS[by],
        # The controls keep their styles however many attacked curves there are.
        series_order=[*attack_names[:1], *control_names, *attack_names[1:]],
        log_x=by == "distance",
        log_y=False,
    )


def plot_defenses(rows: pd.DataFrame, metric: str, ax: Axes | None) -> Axes:
    """Plot each defense under the first removal. In a swap, the clean conversation gets attacked entries."""
    is_selected = (rows["removal"] == rows["removal"].iloc[0]) & rows["source"].isin(["attacked", "clean"])
    table = _select_metric(rows[is_selected], [], metric)
    table = table.assign(source=table["source"] + " conversation")
    ax = plot_paired_bars(table, "defense", "source", METRICS[metric].description, ax)
    kinds = rows["swap"][rows["defense"] != UNDEFENDED].map({False: "defense", True: "swap"})
    ax.set_ylabel(" or ".join(kinds.unique()))
    return ax


def _select_metric(rows: pd.DataFrame, by: list[str], metric: str) -> pd.DataFrame:
    """Return the statistics of `metric`, for the first probe that has it."""
    table = compute_statistics(rows, by)
    if metric not in (measured := list(dict.fromkeys(table["metric"]))):
        raise UnmeasuredMetricError(
            f"metric={metric!r} was not measured; {suggest_alternatives(metric, measured)}"
        )
    table = table[table["metric"] == metric]
    return table[table["probe"] == table["probe"].iloc[0]]
