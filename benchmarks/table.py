"""Format the results as one Markdown table."""

from benchmarks import floor
from benchmarks.machine import Rates
from benchmarks.scheduler import RowResult
from benchmarks.timing import Measurement

_COLUMNS = ["Eager s", "Compiled s", "Ours s", "Ratio", "Floor s", "Our first call s"]
_MEMORY_COLUMNS = ["Eager MB", "Ours MB"]
_FORM_LABELS = {"pytorch": "eager", "compiled": "compiled", "ours": "ours"}


def format_header(with_memory: bool) -> str:
    columns = _COLUMNS + _MEMORY_COLUMNS * with_memory
    return f"| Model | Work | {' | '.join(columns)} | Notes |\n|---|---|{'--:|' * len(columns)}---|"


def format_row(result: RowResult, rates: Rates | None, with_memory: bool) -> str:
    row, outcomes = result.row, result.outcomes
    measurements = {form: outcome for form, outcome in outcomes.items() if isinstance(outcome, Measurement)}
    ours = measurements.get("ours")
    row_floor = rates and result.shape and floor.compute_floor(row.case, result.shape, rates)
    cells = [
        row.model.rpartition("/")[2],
        str(row.case),
        *(_format_outcome(outcomes.get(form)) for form in _FORM_LABELS),
        _format_ratio(measurements),
        _format_seconds(row_floor.seconds) if row_floor else "",
        _format_seconds(ours.first_call_seconds) if ours else "",
    ]
    if with_memory:
        memory_measurements = (measurements.get("pytorch"), ours)
        cells += [f"{value.peak_megabytes:.0f}" if value else "" for value in memory_measurements]
    notes = [row.note, *_list_failures(result)]
    if any(measurement.is_lower_bound for measurement in measurements.values()):
        notes.append(f"eager interrupted at {row.max_eager_ratio:g} times ours")
    if ours and row_floor and row.with_bandwidth:
        bytes_per_second = row_floor.decode_bytes / ours.seconds
        notes.append(
            f"{row.case.batch_size * row.case.new_tokens / ours.seconds:.0f} tokens/s, "
            f"{bytes_per_second / 1e9:.0f} GB/s, "
            f"{bytes_per_second / rates.bytes_per_second:.0%} of the measured bandwidth"
        )
    if ours and ours.overhead is not None:
        interventions = " with ".join(filter(None, [row.case.positions, row.case.defense]))
        notes.append(f"{interventions} adds {ours.overhead:.1%}")
    cells.append("; ".join(filter(None, notes)))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _list_failures(result: RowResult) -> list[str]:
    """Return one note for each distinct cause, with the forms that it affected."""
    labels_by_cause: dict[str, list[str]] = {}
    for form, label in _FORM_LABELS.items():
        if isinstance(outcome := result.outcomes.get(form), Exception):
            labels_by_cause.setdefault(str(outcome), []).append(label)
    return [f"{', '.join(labels)}: {cause}" for cause, labels in labels_by_cause.items()]


def _format_ratio(measurements: dict[str, Measurement]) -> str:
    baselines = [measurement for form, measurement in measurements.items() if form != "ours"]
    if not baselines or "ours" not in measurements:
        return ""
    fastest = min(baselines, key=lambda measurement: measurement.seconds)
    return f"{'> ' * fastest.is_lower_bound}{fastest.seconds / measurements['ours'].seconds:.2f}"


def _format_outcome(outcome: Measurement | Exception | None) -> str:
    if isinstance(outcome, Measurement):
        return "> " * outcome.is_lower_bound + _format_seconds(outcome.seconds)
    return "" if outcome is None else "failed"


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.{3 if seconds < 1 else 2}f}"
