"""Metrics of one text, from its tokens' scores. A positive change or drop always means worse."""

from collections.abc import Mapping

import numpy as np

from mti_jax.interventions.events import BUILTIN_STATISTICS
from mti_jax.metrics.metric import CACHE_BYTES, FRACTION, KL, NONNEGATIVE, PERPLEXITY, TOP1_AGREEMENT, Metric
from mti_jax.metrics.token_metrics import TokenScores

# Only a model with experts has it. A decision is the set of experts of one scored token in one layer.
ROUTING_CHANGE = Metric("routing_change", "share of routing decisions changed", FRACTION)
TEXT_METRICS = {
    metric.name: metric
    for metric in (
        KL,
        Metric("kl_p99", "99th percentile of the tokens' KL", NONNEGATIVE),
        PERPLEXITY,
        Metric("clean_perplexity", "perplexity of the clean run", PERPLEXITY.value_range),
        Metric("perplexity_change", "relative rise in perplexity"),
        Metric("top1_drop", "drop in top-1 accuracy"),
        TOP1_AGREEMENT,
        Metric("probability_shift", "drop in the probability of the text's tokens"),
        Metric("entropy", "entropy, nats per token", NONNEGATIVE),
        Metric("entropy_change", "rise in entropy, nats per token"),
        Metric("nonfinite", "1 if any logit was not finite", FRACTION),
        Metric("hits", "vectors selected, over all firings", NONNEGATIVE),
        Metric(
            "norm", "RMS norm of one firing's change to a vector", NONNEGATIVE, aggregation="mean_over_hits"
        ),
        Metric(
            "total_norm",
            "RMS distance of a hit vector from what was written",
            NONNEGATIVE,
            aggregation="mean_over_hits",
        ),
        Metric(
            "relative_norm",
            "total_norm over the RMS norm of what was written",
            NONNEGATIVE,
            aggregation="mean_over_hits",
        ),
        Metric("alarms", "entries that a defense flagged, over all steps and layers", NONNEGATIVE),
        Metric(
            "zero_gradients", "firings of an optimized attack that had no gradient to follow", NONNEGATIVE
        ),
        ROUTING_CHANGE,
        CACHE_BYTES,
    )
}
COUNTS = ("nonfinite", "hits", "alarms", "zero_gradients")


def compute_p99(kl: np.ndarray) -> float:
    """Return the 99th percentile, without interpolation, which would turn infinities into NaN."""
    return float(np.quantile(kl, 0.99, method="inverted_cdf"))


def compute_text_metrics(
    clean: TokenScores, attacked: TokenScores, statistics: Mapping[str, float]
) -> dict[str, float]:
    """`statistics` are the text's events, reduced over layers and steps, and any `ROUTING_CHANGE`."""
    before, after = (
        TokenScores(*(np.asarray(array, np.float64) for array in scores)) for scores in (clean, attacked)
    )
    hits, norm, total_norm, written_norm, alarms, zero_gradients = (
        np.float64(statistics.get(name, 0)) for name in BUILTIN_STATISTICS
    )
    with np.errstate(over="ignore", invalid="ignore"):  # a diverged run's metrics are meant to be infinite
        metrics = {
            "kl": after.kl.mean(),
            "kl_p99": compute_p99(np.asarray(after.kl)),
            "perplexity": np.exp(-after.logprobs.mean()),
            "clean_perplexity": np.exp(-before.logprobs.mean()),
            "perplexity_change": np.expm1((before.logprobs - after.logprobs).mean()),
            "top1_drop": (before.top1 - after.top1).mean(),
            "top1_agreement": after.agreement.mean(),
            "probability_shift": (np.exp(before.logprobs) - np.exp(after.logprobs)).mean(),
            "entropy": after.entropy.mean(),
            "entropy_change": (after.entropy - before.entropy).mean(),
            "nonfinite": np.isinf(np.asarray(after.kl)).any(),
            "hits": hits,
            "norm": norm / max(hits, 1) ** 0.5,
            "total_norm": total_norm / max(hits, 1) ** 0.5,
            "relative_norm": total_norm / written_norm if written_norm else 0,
            "alarms": alarms,
            "zero_gradients": zero_gradients,
        }
    if ROUTING_CHANGE.name in statistics:
        metrics[ROUTING_CHANGE.name] = statistics[ROUTING_CHANGE.name]
    # xarray and pandas skip NaN in a mean, which would hide a diverged run.
    return {name: np.inf if np.isnan(value) else float(value) for name, value in metrics.items()}
