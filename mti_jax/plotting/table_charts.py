"""Charts of finished tables of estimates. An estimate is a row with the columns `mean`, `low` and `high`."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from numpy.typing import ArrayLike

from mti_jax.plotting.style import COLORS, add_legend, cycle_line_styles, get_axes, mark_nonfinite

_MAX_TICKS, _MAX_LABEL_LENGTH, _AXIS_LABEL_WIDTH = 16, 70, 36


def plot_curves(
    table: pd.DataFrame,
    x_column: str,
    series_column: str | None,
    y_label: str,
    ax: Axes | None,
    *,
    x_label: str | None = None,
    legend_title: str | None = None,
    series_order: Sequence[str] = (),
    log_x: bool | None = None,
    log_y: bool | None = None,
) -> Axes:
    """Plot the estimates along `x_column`, with a curve for each value of `series_column`.

    Args:
        series_order: Series that take the first styles even if `table` lacks them, so that charts match.
        log_x: Use a logarithmic axis. By default, if the values span several doublings in uneven steps.
        log_y: Likewise. By default, if the means span two orders of magnitude.
    """
    ax, is_numeric = get_axes(ax), pd.api.types.is_numeric_dtype(table[x_column])
    table = table.sort_values(x_column, kind="stable") if is_numeric else table
    curves = dict(iter(table.groupby(series_column, sort=False))) if series_column else {"": table}
    styles = dict(zip(dict.fromkeys([*series_order, *curves]), cycle_line_styles(), strict=False))
    for index, (name, curve) in enumerate(curves.items()):
        style = styles[name] | {"label": format_label(name), "linestyle": "-" if is_numeric else ""}
        style["zorder"] = 2 + 1 / (1 + index)  # where curves coincide, the first is visible
        ax.errorbar(curve[x_column], curve["mean"], get_error_bars(curve), capsize=2, **style)
    mark_nonfinite(ax, nonfinite_positions := table[x_column][~np.isfinite(table["mean"])])
    ticks = list(dict.fromkeys(table[x_column]))
    if log_x is None:
        log_x = is_numeric and 0 < 8 * ticks[0] <= ticks[-1] and np.ptp(np.diff(ticks)) > 0
    if log_x:
        ax.set_xscale("log")
    if needs_log_scale(table["mean"]) if log_y is None else log_y:
        ax.set_yscale("log")
    ax.set_xticks(ticks, map(format_label, ticks), parse_math=False)
    ax.tick_params("x", which="minor", bottom=False, labelbottom=False)
    ax.set_xlabel(x_label or x_column, parse_math=False)
    ax.set_ylabel(textwrap.fill(y_label, _AXIS_LABEL_WIDTH))
    if series_column or len(nonfinite_positions):
        add_legend(ax, title=legend_title)
    return ax


def plot_bars(table: pd.DataFrame, x_label: str, y_label: str, ax: Axes | None) -> Axes:
    """Plot a vertical bar for each estimate, labelled by the index."""
    ax, is_finite = get_axes(ax), np.isfinite(table["mean"])
    heights = table["mean"].where(is_finite, 0)
    ax.bar(table.index, heights, yerr=get_error_bars(table), color=COLORS[: len(table)], capsize=4)
    mark_nonfinite(ax, np.flatnonzero(~is_finite))
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax


def plot_paired_bars(
    table: pd.DataFrame, y_column: str, series_column: str, x_label: str, ax: Axes | None
) -> Axes:
    """Plot horizontal bars by `y_column`, for one or two values of `series_column`."""
    ax, names = get_axes(ax), list(dict.fromkeys(table[y_column]))
    for (label, bars), color, offset in zip(table.groupby(series_column), COLORS, (-0.2, 0.2), strict=False):
        positions = bars[y_column].map(names.index) + offset
        ax.barh(positions, bars["mean"], 0.38, xerr=get_error_bars(bars), color=color, label=label)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return _label_rows(ax, names, x_label)


def plot_intervals(table: pd.DataFrame, x_label: str, ax: Axes | None) -> Axes:
    """Plot each estimate as a point on a horizontal line, labelled by the index."""
    ax, positions = get_axes(ax), np.arange(len(table))
    mean, low, high = (np.ma.masked_invalid(table[name]) for name in ("mean", "low", "high"))
    ax.hlines(positions, low, high)
    ax.plot(mean, positions, "o", markersize=4)
    return _label_rows(ax, table.index, x_label)


def plot_heat_map(table: pd.DataFrame, label: str, ax: Axes | None) -> Axes:
    """Plot the cells of a table whose index and columns are named. Those that aren't finite are crossed."""
    ax, cells = get_axes(ax), np.ma.masked_invalid(table.to_numpy(float))
    norm = LogNorm() if needs_log_scale(cells) else Normalize()
    image = ax.imshow(cells, origin="lower", aspect="auto", interpolation="nearest", norm=norm)
    ax.figure.colorbar(image, ax=ax, label=label)
    ax.scatter(*np.nonzero(np.ma.getmaskarray(cells))[::-1], marker="x", color="black")
    for axis, names in ((ax.xaxis, table.columns), (ax.yaxis, table.index)):
        step = -(-len(names) // _MAX_TICKS) if pd.api.types.is_numeric_dtype(names) else 1
        axis.set_ticks(range(0, len(names), step), map(format_label, names[::step]), parse_math=False)
        axis.set_label_text(names.name)
    if not pd.api.types.is_numeric_dtype(table.columns):
        for text in ax.get_xticklabels():
            text.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
    return ax


def _label_rows(ax: Axes, names: Sequence[str], x_label: str) -> Axes:
    ax.axvline(0, color="grey", linewidth=0.7)
    ax.set_yticks(range(len(names)), map(format_label, names), parse_math=False, fontsize=9)
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=x_label)
    return ax


def get_error_bars(table: pd.DataFrame) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # an infinite mean has no error bar
        return np.abs(table[["low", "high"]].to_numpy().T - table["mean"].to_numpy())


def format_label(value: str | float) -> str:
    return value[:_MAX_LABEL_LENGTH] if isinstance(value, str) else f"{value:g}"


def needs_log_scale(values: ArrayLike) -> bool:
    finite_values = np.ma.masked_invalid(values).compressed()
    return len(finite_values) > 0 and 0 < 100 * finite_values.min() < finite_values.max()
