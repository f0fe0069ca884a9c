"""Charts that are particular to one call's result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mti_jax.plotting.style import COLORS, add_legend, cycle_line_styles, get_axes, mark_nonfinite

_MAX_TICK_LABELS = 48


def plot_token_series(
    series: Mapping[str, np.ndarray], token_texts: Sequence[str], label: str, ax: Axes | None
) -> Axes:
    """Plot per-token `series`. `token_texts` label the ticks, unless there are too many."""
    ax = get_axes(ax)
    for (name, values), style in zip(series.items(), cycle_line_styles(), strict=False):
        ax.plot(values, label=name, **style)
    mark_nonfinite(ax, np.flatnonzero(~np.isfinite(np.array(list(series.values()))).all(0)))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if 0 < len(token_texts) <= _MAX_TICK_LABELS:
        ax.set_xticks(
            range(len(token_texts)),
            [ascii(text)[1:-1] for text in token_texts],
            rotation=90,
            parse_math=False,
        )
    ax.set(xlabel="token", ylabel=label)
    if len(ax.lines) > 1:
        add_legend(ax)
    return ax


def plot_continuations(
    lengths: Sequence[int],
    divergence_indices: Sequence[int | None] | None,
    alarms: pd.DataFrame,
    ax: Axes | None,
) -> Axes:
    ax, rows = get_axes(ax), range(len(lengths))
    if divergence_indices is None:
        ax.barh(rows, lengths, color=COLORS[5], label="generated")
    else:
        prefix_lengths = np.array(
            [
                length if index is None else index
                for length, index in zip(lengths, divergence_indices, strict=True)
            ]
        )
        ax.barh(rows, prefix_lengths, color=COLORS[5], label="the same as the other run")
        ax.barh(
            rows,
            lengths - prefix_lengths,
            left=prefix_lengths,
            color=COLORS[4],
            hatch="//",
            label="after the divergence",
        )
    if len(alarm_points := alarms[["step", "example"]].drop_duplicates()):
        ax.plot(alarm_points["step"] + 0.5, alarm_points["example"], "kx", label="alarm")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _finish_chart(ax, xlabel="new tokens", ylabel="prompt", ylim=(len(lengths) - 0.5, -0.5))


def plot_confidences(clean: np.ndarray, attacked: np.ndarray, ax: Axes | None) -> Axes:
    """Plot the probability of each text's clean prediction, given both runs' log-probabilities."""
    ax, predictions = get_axes(ax), (np.arange(len(clean)), clean.argmax(1))
    ax.plot(
        np.exp(clean[predictions]),
        np.exp(attacked[predictions]),
        linestyle="",
        label="one text",
        **next(cycle_line_styles()),
    )
    mark_nonfinite(ax, np.exp(clean[predictions])[np.isnan(attacked[predictions])])
    ax.axline((0, 0), slope=1, color="grey", linewidth=0.7, label="no change")
    label, limits = "probability of the clean prediction", (-0.03, 1.03)
    return _finish_chart(ax, xlabel=f"{label}, clean", ylabel=f"{label}, attacked", xlim=limits, ylim=limits)


def plot_roc_curves(table: pd.DataFrame, ax: Axes | None) -> Axes:
    ax = get_axes(ax)
    for (name, curve), style in zip(table.groupby("attack", sort=False), cycle_line_styles(), strict=False):
        label = f"{name}, AUC {curve['auc'].iloc[0]:.2f}"
        ax.plot(curve["false_alarm_rate"], curve["detection_rate"], label=label, markevery=0.15, **style)
    ax.plot([0, 1], [0, 1], color="grey", linewidth=0.7, label="chance")
    return _finish_chart(
        ax, xlabel="share of clean entries flagged", ylabel="share of changed entries flagged"
    )


def plot_bounds(rows: pd.DataFrame, quantity: str, ax: Axes | None) -> Axes:
    ax, style = get_axes(ax), {"color": COLORS[0], "markersize": 2, "alpha": 0.4, "rasterized": True}
    ax.loglog(rows["bound"], rows["observed"], ".", label="one measurement", **style)
    ax.plot(*[rows["bound"].agg(["min", "max"])] * 2, color="black", linewidth=0.7, label="the bound")
    if nonfinite_count := (~np.isfinite(rows["observed"])).sum():
        ax.plot([], [], "kx", label=f"{nonfinite_count} not finite")
    return _finish_chart(ax, xlabel=f"bound on {quantity}", ylabel=f"observed {quantity}")


def plot_losses(losses: np.ndarray, ax: Axes | None) -> Axes:
    ax = get_axes(ax)
    ax.plot(losses, color=COLORS[0], linewidth=1)
    ax.set(xlabel="update", ylabel="training loss")
    return ax


def plot_audit_channels(influence: pd.DataFrame, ax: Axes | None) -> Axes:
    """Plot an audit's KL, with a bar for each channel and a point for each question."""
    ax, means = get_axes(ax), influence.groupby("channel", sort=False)["kl"].mean(skipna=False)
    ax.bar(means.index, means.where(np.isfinite(means), 0), color=COLORS[5], label="mean")
    ax.plot(influence["channel"], influence["kl"], "ko", fillstyle="none", label="one question")
    mark_nonfinite(ax, means.index[~np.isfinite(means)])
    return _finish_chart(ax, xlabel="channel", ylabel="KL, nats per token")


def _finish_chart(ax: Axes, **properties: Any) -> Axes:
    """Set the `properties` of `ax`, such as its labels, and add the legend."""
    ax.set(**properties)
    add_legend(ax)
    return ax
