"""Render a table from a run's `summary.json`, and write it between its markers in a page."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from mti_models.errors import MTIError

TEMPLATE_SUFFIX = ".md.jinja"

Record = dict[str, Any]


def select_records(
    summary: Record, study: str | None, table: str = "figures", **conditions: Any
) -> list[Record]:
    """Return the records of a study's `table` whose fields, axis values and group equal `conditions`.

    A record of one group matches only if `conditions` names the group. `study` is None for the only study.
    """
    studies = summary["studies"]
    name = next(iter(studies)) if study is None and len(studies) == 1 else study
    if name not in studies:
        raise MTIError(f"study={study!r} is not allowed; use one of {list(studies)}")
    return [
        record
        for record in studies[name][table]
        if record.get("group", {}).keys() <= conditions.keys()
        and conditions.items() <= (record | record.get("values", {}) | record.get("group", {})).items()
    ]


def find_record(summary: Record, study: str | None, table: str = "figures", **conditions: Any) -> Record:
    """Return the only record that `select_records` selects."""
    records = select_records(summary, study, table, **conditions)
    if len(records) != 1:
        raise MTIError(f"{conditions} matches {len(records)} records of {table} in {study=}; expected 1")
    return records[0]


def format_number(value: float | None, digits: int = 2, scale: float = 1, signed: bool = False) -> str:
    """Format `value * scale` with `digits` decimals. A number that rounds to zero has no sign."""
    if value is None:
        return "n/a"
    rounded = round(value * scale, digits)
    sign = "\N{MINUS SIGN}" if rounded < 0 else "+" if signed and rounded > 0 else ""
    return f"{sign}{abs(rounded):,.{digits}f}"


def format_interval(record: Record, digits: int = 2, scale: float = 1, signed: bool = False) -> str:
    low, high = (format_number(record[key], digits, scale, signed) for key in ("low", "high"))
    return f"[{low}, {high}]"


def format_estimate(key: str, record: Record, digits: int = 2, scale: float = 1, *, signed: bool) -> str:
    """Format `record[key]` and the interval of the change from the clean run."""
    value = format_number(record[key], digits, scale, signed and key == "change")
    return f"{value} {format_interval(record, digits, scale, signed)}"


def render_template(path: Path, summary: Record) -> str:
    """Render the template at `path`, with the functions `find` and `select` bound to `summary`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(path.parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        summary=summary, find=partial(find_record, summary), select=partial(select_records, summary)
    )
    environment.filters.update(
        number=format_number,
        signed=partial(format_number, signed=True),
        interval=format_interval,
        signed_interval=partial(format_interval, signed=True),
        attacked=partial(format_estimate, "attacked", signed=True),
        change=partial(format_estimate, "change", signed=True),
        divergence=partial(format_estimate, "attacked", signed=False),
    )
    try:
        return environment.get_template(path.name).render().strip()
    except (jinja2.TemplateError, MTIError) as error:
        raise MTIError(f"can't render {path.name}: {error}") from error


def write_block(pages: Sequence[Path], name: str, text: str) -> None:
    """Replace the content of the block `name` with `text`, in each of `pages` that has the block."""
    start, end = f"<!-- reproduce: {name} -->", "<!-- /reproduce -->"
    # The content can't contain a start marker, so a missing end marker never deletes the following prose.
    pattern = re.compile(rf"^{re.escape(start)}$(?:(?!<!-- reproduce:).)*?^{end}$", re.DOTALL | re.MULTILINE)
    block_count = 0
    for page in pages:
        content, count = pattern.subn(lambda _: f"{start}\n\n{text}\n\n{end}", page.read_text("utf-8"))
        if count:
            page.write_text(content, "utf-8")
        block_count += count
    if not block_count:
        raise MTIError(f"no page has the line {start} followed by the line {end}; add both")
