"""The definition of a metric: plain data that a run can store, so that a report needs no task code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    import pandas as pd

FRACTION, NONNEGATIVE = (0.0, 1.0), (0.0, None)
CALIBRATION_BIN_COUNT, GROUNDING_THRESHOLD = 10, 0.5

Values = Float[np.ndarray, "examples"]
ColumnReader = Callable[[str], Values]


@dataclass(frozen=True)
class Metric:
    """A number that summarizes a table with a row for each example.

    Attributes:
        name: Its name in results.
        description: Its label in plots and reports.
        value_range: Its minimum and maximum, each None if there is none. Intervals stay within them.
        column: The column that it summarizes. By default, `name`.
        aggregation: How it summarizes the column: "mean", or another key of `AGGREGATIONS`.
        is_relative: It compares a run with the clean run, whose own value is therefore exact.
    """

    name: str
    description: str
    value_range: tuple[float | None, float | None] = (None, None)
    column: str | None = None
    aggregation: str = "mean"
    is_relative: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        """`value_range`, with infinities for None."""
        minimum, maximum = self.value_range
        return -np.inf if minimum is None else minimum, np.inf if maximum is None else maximum

    @property
    def uses_pseudo_values(self) -> bool:
        """Whether it is a nonlinear function of means, so that an example has no value of its own."""
        return AGGREGATIONS[self.aggregation].combine_means is not None

    def describe_as(self, description: str) -> Self:
        return replace(self, description=description)

    def compute_example_values(self, rows: "pd.DataFrame", clean: bool = False) -> Values:
        """Return a value for each row, whose mean is the metric. With `clean`, read the `clean_` columns.

        For a nonlinear metric these are jackknife pseudo-values, so F1 or perplexity gets a standard error
        and a paired test just as accuracy does.
        """

        def read_column(name: str) -> Values:
            return rows[f"clean_{name}" if clean and f"clean_{name}" in rows else name].to_numpy(np.float64)

        list_terms, combine_means = AGGREGATIONS[self.aggregation]
        terms = np.array(list_terms(read_column(self.column or self.name), read_column))
        if combine_means is None:
            return terms[0]
        row_count, totals = len(rows), terms.sum(1, keepdims=True)
        with np.errstate(all="ignore"):  # a diverged run's metrics are meant to be infinite
            estimate = combine_means(*totals / row_count)
            if row_count == 1 or not np.isfinite(estimate):
                return np.repeat(estimate, row_count)
            leave_one_out = combine_means(*(totals - terms) / (row_count - 1))
        return estimate + (row_count - 1) * (leave_one_out.mean() - leave_one_out)


class _Aggregation(NamedTuple):
    list_terms: Callable[[Values, ColumnReader], Sequence[Values]]  # from the metric's column, and any other
    combine_means: Callable[..., np.ndarray] | None = None  # of the terms; by default, the only one's


def _list_calibration_gaps(correct: Values, read_column: ColumnReader) -> list[Values]:
    confidence = read_column("confidence")
    bin_indices = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return [(bin_indices == index) * (correct - confidence) for index in range(CALIBRATION_BIN_COUNT)]


def _list_hit_terms(norms: Values, read_column: ColumnReader) -> list[Values]:
    try:
        return [norms, 1.0 * (read_column("hits") > 0)]
    except KeyError:  # rows stored without hit counts
        return [norms, 1.0 * (norms > 0)]


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, 1e-300)


AGGREGATIONS = {
    "mean": _Aggregation(lambda values, _: [values]),
    "mean_over_hits": _Aggregation(_list_hit_terms, _divide_or_zero),
    "below_threshold": _Aggregation(lambda values, _: [1.0 * (values < GROUNDING_THRESHOLD)]),
    "perplexity": _Aggregation(
        lambda loss, read_column: [loss * read_column("tokens"), read_column("tokens")],
        lambda total_loss, token_count: np.exp(total_loss / token_count),
    ),
    "f1": _Aggregation(
        lambda correct, read_column: [2 * correct * read_column("label"), 1 - correct],
        lambda hits, errors: _divide_or_zero(hits, hits + errors),
    ),
    "calibration_error": _Aggregation(_list_calibration_gaps, lambda *gaps: np.abs(gaps).sum(0)),
}

KL = Metric("kl", "KL(clean || attacked), nats per token", NONNEGATIVE, is_relative=True)
TOP1_AGREEMENT = Metric("top1_agreement", "share of top choices unchanged", FRACTION, is_relative=True)
PERPLEXITY = Metric("perplexity", "perplexity", (1.0, None))
CACHE_BYTES = Metric("cache_bytes", "bytes of keys and values held at the last step", NONNEGATIVE)
TIMING_METRICS = (  # these differ from run to run
    Metric(
        "first_token_ms",
        "milliseconds to the first token, without compilation and the passages' own prefill",
        NONNEGATIVE,
    ),
    Metric(
        "time_saved", "share of the fresh read's time to the first token saved", (None, 1.0), is_relative=True
    ),
)
REUSE_METRICS = (
    KL,
    Metric("recomputed_share", "share of the passages' tokens recomputed", FRACTION),
    *TIMING_METRICS,
)


def replace_run_label(description: str, label: str) -> str:
    """Return a metric's `description` with `label` as its word for the run that isn't clean."""
    return description.replace("|| attacked", f"|| {label}")


def list_reported_metrics(task_metrics: Sequence[Metric], rows: "pd.DataFrame") -> tuple[Metric, ...]:
    """Return `task_metrics`, and `REUSE_METRICS` and `CACHE_BYTES` if `rows` have them."""
    metrics = tuple(task_metrics)
    for group in (REUSE_METRICS, (CACHE_BYTES,)):
        if all(metric.name in rows and rows[metric.name].notna().all() for metric in group):
            metrics += group
    return metrics
