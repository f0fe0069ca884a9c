"""Summaries of sweeps, with examples as the unit of uncertainty."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from mti_jax.core.spec import validate_number
from mti_jax.metrics.intervals import (
    CONFIDENCE,
    RESAMPLE_COUNT,
    UNBOUNDED,
    compute_change_limits,
    estimate_interval,
)
from mti_jax.metrics.text_metrics import TEXT_METRICS
from mti_models.errors import MTIError

_NORMS = [name for name, metric in TEXT_METRICS.items() if metric.aggregation == "mean_over_hits"]


def summarize(
    results: xr.Dataset,
    metrics: str | Sequence[str] = ("kl", "perplexity_change", "top1_drop"),
    *,
    baseline: Mapping[str, float] | None = None,
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> pd.DataFrame:
    """Reduce a sweep to means with paired bootstrap intervals.

    Seeds are averaged within each example first, and every setting gets the same resamples of examples.
    An interval needs two examples, all of them finite, and stays within the metric's range.

    Args:
        results: What `sweep` returns, or a selection of it.
        metrics: The names of its variables to summarize.
        baseline: Axis values, such as `{"layer": 0}`. Report each example's difference from that setting.
        confidence: The intervals' confidence level.
        resamples: The number of bootstrap resamples.
        seed: The seed of the resampling.

    Returns:
        A row for each setting and metric, with `mean`, `low`, `high` and the counts `examples`, `nonfinite`
        and `unreached`. The last counts the examples in which the attack hit no vector; norms exclude them.

    Raises:
        MTIError: If `results` lacks a metric or the `baseline` setting.

    Examples:
        >>> attack = mti.Attack(mti.Gaussian(1.0), layers=[3])
        >>> results = mti.sweep(lm, ["The tide came in.", "A gull flew by."], attack, over={"sigma": [0, 1]})
        >>> table = mti.summarize(results, "kl")
        >>> (table["mean"] > 1e-6).tolist()
        [False, True]
    """
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    estimate = partial(
        estimate_interval,
        confidence=validate_number("confidence", confidence, float, high=1),
        resamples=validate_number("resamples", resamples, int, low=1),
        seed=seed,
    )
    results = _restore_sample_dims(results, [*names, "nonfinite"])
    if not names:
        raise MTIError("metrics is empty; name at least one, such as 'kl'")
    samples, included = _average_seeds(results, names)
    unreached = _find_unreached(results)
    minima, maxima = np.transpose([results[name].attrs.get("value_range", UNBOUNDED) for name in names])
    limits = minima, maxima
    if baseline:
        try:
            baseline_samples, baseline_included = (x.sel(baseline, drop=True) for x in (samples, included))
        except KeyError as error:
            axes = {name: samples[name].values.tolist() for name in samples.dims[:-2]}
            raise MTIError(f"baseline={baseline} is not in the sweep, whose axes are {axes}") from error
        high = estimate(baseline_samples.values, included=baseline_included.values).high
        baseline_high = baseline_samples[..., 0].copy(data=high).broadcast_like(samples[..., 0])
        limits = compute_change_limits(limits, baseline_high.values)
        samples, included = samples - baseline_samples, included & baseline_included
        if unreached is not None:
            unreached = unreached | unreached.sel(baseline, drop=True)

    interval = estimate(samples.values, included=included.values, limits=limits)
    template = samples.isel(example=0, drop=True)
    table = xr.Dataset({name: template.copy(data=values) for name, values in interval._asdict().items()})
    table["examples"] = samples.sizes["example"]
    table["nonfinite"] = results["nonfinite"].any("seed").sum("example")
    if unreached is not None:
        table["unreached"] = unreached.sum("example")
    return table.to_dataframe(dim_order=template.dims)[list(table.data_vars)].reset_index()


def compute_means(results: xr.Dataset, metric: str) -> xr.DataArray:
    """Return the `mean` of `summarize` for each setting."""
    samples, included = _average_seeds(_restore_sample_dims(results, [metric]), [metric])
    return _average_included(samples, included, "example").squeeze("metric", drop=True)


def check_metrics(names: Sequence[str], known: Iterable[Hashable] = TEXT_METRICS) -> None:
    if unknown := [name for name in names if name not in known]:
        raise MTIError(f"unknown metric {unknown[0]!r}; use one of {', '.join(map(str, known))}")


def _average_included(values: xr.DataArray, included: xr.DataArray, dim: str) -> xr.DataArray:
    """Unlike `skipna`, the mask hides no NaN among the included values. An empty mean is NaN."""
    counts = included.sum(dim)
    return values.where(included, 0).sum(dim, skipna=False) / counts.where(counts > 0)


def _average_seeds(results: xr.Dataset, metrics: list[str]) -> tuple[xr.DataArray, xr.DataArray]:
    """Return each example's value, and whether means include it. The last axes are metric and example."""
    values = results[metrics].to_dataarray("metric").transpose(..., "metric", "example")
    included = xr.ones_like(values, bool)
    if norms := [name for name in metrics if name in _NORMS]:
        if "hits" not in results:
            raise MTIError(f"metric={norms[0]!r} is averaged over hits; keep the variable 'hits' in results")
        included &= ~values["metric"].isin(norms) | (results["hits"] > 0)
    return _average_included(values, included, "seed"), included.any("seed")


def _find_unreached(results: xr.Dataset) -> xr.DataArray | None:
    """Return which examples have no hit under any seed, or None if `results` has no hit counts."""
    if "hits" not in results:
        return None
    return (results["hits"] == 0).all("seed") & (results.attrs.get("attack") != repr(None))


def _restore_sample_dims(results: xr.Dataset, metrics: Sequence[str]) -> xr.Dataset:
    """Check that `results` has `metrics`, and restore a seed or example axis that a selection dropped."""
    if not isinstance(results, xr.Dataset):
        raise MTIError(f"results is a {type(results).__name__}; give the whole Dataset, and name the metric")
    check_metrics(metrics, results.data_vars)
    return results.expand_dims([name for name in ("seed", "example") if name not in results.dims])
