"""The tables that analyses return: xarray's and pandas' own, each with a plot."""

from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from mti_jax.metrics.metric import KL
from mti_models.errors import MTIError, suggest_alternatives

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Sweep(xr.Dataset):
    """An `xarray.Dataset` with a variable for each metric, and a dimension per axis, seed and example."""

    __slots__ = ()

    def plot(self, metric: str = "kl", *, along: str | None = None, ax: "Axes | None" = None) -> "Axes":  # type: ignore[override]
        """Plot the mean of `metric`: over one axis a curve with 95% intervals, and over two a heat map.

        Args:
            metric: The name of a variable.
            along: Draw curves along this axis, one for each value of the other.
            ax: The axes to draw on; by default, new ones.
        """
        from mti_jax.analysis.summary import compute_means, summarize
        from mti_jax.plotting.table_charts import plot_curves, plot_heat_map

        means, label = compute_means(self, metric), self[metric].attrs.get("long_name", metric)
        check_plottable(means.dims)
        if along is None and means.ndim == 2:
            return plot_heat_map(means.to_pandas(), label, ax)
        names = list(map(str, means.dims))
        if (along := along or names[0]) not in names:
            raise MTIError(f"this sweep has no axis {along!r}; {suggest_alternatives(along, names)}")
        series = next((name for name in names if name != along), None)
        table = summarize(self.assign(nonfinite=~np.isfinite(self[metric])), metric)
        return plot_curves(table, along, series, f"{label}, with its 95% interval", ax, legend_title=series)


class Grid(pd.DataFrame):
    """A `pandas.DataFrame` with a row for each attack and defense, and these columns.

    - `kl`, `kl_low`, `kl_high`: The mean over texts of the KL from the clean, undefended run, and its 95%
      bootstrap interval.
    - `kl_p99`: The 99th percentile over all tokens.
    - `damage_left`: `kl` divided by that of the same attack without a defense.
    - `clean_harm`: `kl` of the same defense without an attack.
    - `perplexity_change`, `relative_norm`, `cache_bytes`: Means over texts.
    - `alarms`, `zero_gradients`, `nonfinite`: Sums over texts.
    - `unreached`: The number of texts in which the attack hit no vector. `relative_norm` excludes them.
    - `seconds`, `slowdown`: The median time to generate as many tokens as the longest text has, and its ratio
      to the time without a defense. NaN if that generation is non-finite or the attack doesn't reach it.
    """

    def plot(self, metric: str = "kl", *, ax: "Axes | None" = None) -> "Axes":
        """Plot the column `metric` as a heat map."""
        from mti_jax.plotting.table_charts import plot_heat_map

        if metric not in self.columns:
            raise MTIError(f"can't plot metric={metric!r}; {suggest_alternatives(metric, self.columns)}")
        label = KL.description if metric == KL.name else metric
        return plot_heat_map(self[metric].unstack(sort=False), label, ax)


class Roc(pd.DataFrame):
    """A `pandas.DataFrame` with a row for each attack and threshold."""

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Plot each attack's ROC curve."""
        from mti_jax.plotting.charts import plot_roc_curves

        return plot_roc_curves(self, ax)


class Bounds(pd.DataFrame):
    """A `pandas.DataFrame` with a row for each example, step, layer, query head and quantity."""

    def plot(self, quantity: str = "attention_distance", *, ax: "Axes | None" = None) -> "Axes":
        """Plot the observed values of `quantity` against their bounds."""
        from mti_jax.plotting.charts import plot_bounds

        if quantity not in (known := list(self["quantity"].unique())):
            raise MTIError(f"can't plot quantity={quantity!r}; {suggest_alternatives(quantity, known)}")
        return plot_bounds(self[(self["quantity"] == quantity) & (self["observed"] != 0)], quantity, ax)


def check_plottable(dims: Collection[Hashable]) -> None:
    if len(dims) not in (1, 2):
        raise MTIError(f"a plot shows one or two sweep axes, not {len(dims)}; select or average the rest")
