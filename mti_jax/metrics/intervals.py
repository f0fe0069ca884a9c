"""Confidence intervals of means, restricted to a metric's range."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import stats

Limits = tuple[ArrayLike, ArrayLike]
Samples = Float[np.ndarray, "*estimates samples"]

UNBOUNDED = (-np.inf, np.inf)
CONFIDENCE, RESAMPLE_COUNT = 0.95, 2000
_MAX_RESAMPLED_VALUES = 10_000_000  # in memory at once


class Interval(NamedTuple):
    mean: Float[np.ndarray, "*estimates"]
    low: Float[np.ndarray, "*estimates"]
    high: Float[np.ndarray, "*estimates"]


def estimate_interval(
    samples: Samples,
    method: Literal["bootstrap", "t"] = "bootstrap",
    *,
    included: Bool[np.ndarray, "*estimates samples"] | None = None,
    limits: Limits = UNBOUNDED,
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> Interval:
    """Return the mean over the last axis, with an interval that is NaN without two samples, all finite.

    Args:
        method: A percentile bootstrap, or Student's t. Estimates with the same samples share their resamples.
        included: Which samples each estimate uses; by default, all.
        limits: The range that the interval is clipped to.
    """
    rows = samples.reshape(-1, samples.shape[-1])
    masks = np.ones(rows.shape, bool) if included is None else included.reshape(rows.shape)
    mean, low, high = np.full((3, len(rows)), np.nan)
    for mask in filter(np.any, np.unique(masks, axis=0)):
        has_mask = (masks == mask).all(1)
        with np.errstate(invalid="ignore"):  # infinities of both signs
            mean[has_mask] = rows[has_mask][:, mask].mean(1)
        selected = has_mask & np.isfinite(rows[:, mask]).all(1)
        if mask.sum() < 2 or not selected.any():
            continue
        values = rows[selected][:, mask]
        if method == "t":
            errors = np.where(np.ptp(values, axis=1), values.std(1, ddof=1) / np.sqrt(mask.sum()), 0)
            margin = stats.t.isf((1 - confidence) / 2, mask.sum() - 1) * errors
            low[selected], high[selected] = mean[selected] - margin, mean[selected] + margin
        else:
            low[selected], high[selected] = stats.bootstrap(
                (values,),
                np.mean,
                axis=-1,
                method="percentile",
                confidence_level=confidence,
                n_resamples=resamples,
                batch=max(1, _MAX_RESAMPLED_VALUES // values.size),
                rng=np.random.default_rng(seed),
            ).confidence_interval
    return clip_interval(
        Interval(*(array.reshape(samples.shape[:-1]) for array in (mean, low, high))), limits
    )


def estimate_rate_interval(samples: Samples, confidence: float = CONFIDENCE) -> Interval:
    """Return the mean of samples from 0 to 1 with Wilson's interval, which has a width at a rate of 0 or 1.

    It is conservative for fractional samples, which `scipy.stats.binomtest` doesn't accept.
    """
    mean, ratio = samples.mean(-1), stats.norm.isf((1 - confidence) / 2) ** 2 / samples.shape[-1]
    center, margin = mean + ratio / 2, np.sqrt(ratio * (mean * (1 - mean) + ratio / 4))
    low, high = np.clip([center - margin, center + margin] / (1 + ratio), 0, 1)
    return Interval(mean, np.minimum(low, mean), np.maximum(high, mean))


def clip_interval(interval: Interval, limits: Limits) -> Interval:
    """Restrict `interval` to `limits`. Rounding never moves an end past the mean."""
    mean, low, high = interval
    return Interval(mean, *np.clip([low, high], np.fmin(limits[0], mean), np.fmax(limits[1], mean)))


def compute_change_limits(limits: Limits, baseline_high: ArrayLike) -> Limits:
    """Return the range of a metric's difference from a baseline.

    The baseline is itself an estimate, so a fraction's change spans -1 to 1. For a metric without a maximum,
    `baseline_high`, the upper end of the baseline's interval, limits the decrease.
    """
    minimum, maximum = np.asarray(limits[0]), np.asarray(limits[1])
    baseline_maximum = np.where(np.isfinite(maximum), maximum, np.fmin(np.asarray(baseline_high), maximum))
    return minimum - baseline_maximum, maximum - minimum


def build_error_interval(means: ArrayLike, standard_errors: ArrayLike, limits: Limits) -> Interval:
    """Return the interval of one standard error around each mean."""
    centers, errors = np.asarray(means, float), np.asarray(standard_errors, float)
    with np.errstate(invalid="ignore"):  # an infinite mean has no interval
        return clip_interval(Interval(centers, centers - errors, centers + errors), limits)
