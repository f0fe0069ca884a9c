"""The points of a report's chart of quality against memory."""

from typing import Any

import pandas as pd

from mti_jax.analysis.byte_targets import SHARE_AXIS
from mti_jax.core.formatting import escape_control_characters
from mti_jax.core.spec_parser import get_run_label
from mti_jax.metrics.metric import Metric
from mti_jax.metrics.statistics import estimate_attacked_interval

Record = dict[str, Any]  # one metric's statistics for one setting


def compares_cache_sizes(byte_records: list[Record], arms: dict[str, Any]) -> bool:
    """Return whether the settings differ in `cache_bytes` through compression or a defense.

    An attack alone changes the bytes only through the length of an output or of retrieved passages.
    """
    resized_arms = [arms[record["arm"]] for record in byte_records if record["attacked"] != record["clean"]]
    return len({record["attacked"] for record in byte_records}) > 1 and any(
        arm["defense"] or get_run_label(arm["attack"], []) != "attacked" for arm in resized_arms
    )


def build_memory_table(metric: Metric, records: list[Record], byte_records: list[Record]) -> pd.DataFrame:
    """Return the table that `plot_memory_curves` takes.

    `records` and `byte_records` are for the same settings, of `metric` and of `cache_bytes`.
    """
    series_axes = _find_series_axes(byte_records)
    rows = []
    for record, byte_record in zip(records, byte_records, strict=True):
        arm, values = record["arm"], record["values"]
        labels = [f"{axis}={value:g}" for axis, value in values.items() if (arm, axis) in series_axes]
        rows.append(
            estimate_attacked_interval(metric, record)
            | {"method": escape_control_characters(", ".join([arm, *labels])), "exact": record["clean"]}
            | {"share": byte_record["attacked"] / byte_record["clean"]}
        )
    return pd.DataFrame(rows)


def _find_series_axes(byte_records: list[Record]) -> set[tuple[str, str]]:
    """Return each arm and axis that takes several values at equal bytes, such as an attack's strength."""
    first_values: dict[tuple, Any] = {}
    return {
        (record["arm"], axis)
        for record in byte_records
        for axis, value in record["values"].items()
        if axis != SHARE_AXIS
        and first_values.setdefault((record["arm"], axis, record["attacked"]), value) != value
    }
