"""The content of one study's part of a report. All text is plain, and the template escapes it."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from mti_jax.core.formatting import MISSING_CELL, format_cell

Row = Mapping[str, Any]  # a value for each column


class Plot(NamedTuple):
    description: str
    svg: str  # in base64


class Table(NamedTuple):
    title: str
    rows: Sequence[Row]
    plots: Sequence[Plot] = ()  # shown above the rows

    @property
    def columns(self) -> list[str]:
        """The columns that have a value in some row."""
        names = dict.fromkeys(chain.from_iterable(self.rows))
        return [
            name for name in names if any(format_cell(row.get(name)) != MISSING_CELL for row in self.rows)
        ]


class ImageGroup(NamedTuple):
    caption: str
    panels: Mapping[str, str]  # PNG files in base64, by label


class Turn(NamedTuple):
    """A question and its reply, or an agent's action and its result."""

    label: str
    request_lines: Sequence[str]
    response: str
    is_highlighted: bool = False


class Example(NamedTuple):
    row: Row
    transcripts: Mapping[str, Sequence[Turn]]  # by title, shown side by side


class Section(NamedTuple):
    """What the template shows for a study, besides its settings and hashes."""

    method: str  # how to read the statistics; consecutive sections show an equal text once
    plots: Sequence[Plot]
    headline: Table
    tables: Sequence[Table]  # collapsed at first, and omitted if empty
    examples_title: str
    examples: Sequence[Example]
    options: Mapping[str, Any] = {}  # shown after the task's name
    notices: Sequence[str] = ()
    images: Sequence[ImageGroup] = ()
    column_descriptions: Mapping[str, str] = {}  # tooltips
